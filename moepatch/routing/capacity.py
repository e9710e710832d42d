"""Which slots are over their expert's capacity."""

from __future__ import annotations

from fractions import Fraction

import torch
from torch import Tensor


def overflow(ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Tensor:
    """bool [T, K]. An expert keeps its highest weights, and of equal ones the earliest token's.

    Padding takes no room, adds nothing to the capacity and is never dropped.
    """
    tokens, k = ids.shape
    queues = (ids if real is None else ids.masked_fill(~real[:, None], experts)).flatten()
    by_weight = weights.detach().flatten().argsort(descending=True, stable=True)
    queues, by_expert = queues[by_weight].sort(stable=True)
    place = torch.arange(len(queues), device=ids.device) - torch.searchsorted(queues, queues)
    # place < ceil(x) just if place < x. In integers, since 1.1 * 10 is above 11 in floating point.
    ratio = Fraction(min(factor, experts)).limit_denominator(10**6)
    room = (tokens if real is None else real.sum()) * (ratio.numerator * k)
    over = (place * (ratio.denominator * experts) >= room) & (place > 0) & (queues < experts)
    return torch.empty_like(over).scatter_(0, by_weight[by_expert], over).view(tokens, k)
