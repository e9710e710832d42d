"""What the routing tools compute between a router and its experts: given ids, capacity and the router's losses.

`ids` are int64 [T, K], and name an expert at most once in a row. `real` is bool [T], and false for padding; `None`
means that there is none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.ops.router import RouterSpec, in_python_numbers, weights_of
from moepatch.patching.site import Site

Forced = tuple[Tensor, Tensor, Tensor]
"""The weights and the ids; and bool [T], the tokens whose experts were replaced."""
Capped = tuple[Tensor, Tensor]
"""The weights, with 0 in the slots that were dropped; and bool [T, K], those slots."""
Losses = tuple[Tensor, Tensor]
"""The weighted sum; and [2] without a gradient, the balancing loss and the z-loss. All are fp32."""


def force(site: Site, scores: Tensor, spec: RouterSpec, weights: Tensor, ids: Tensor, given: Tensor) -> Forced | None:
    """Replace a router's choice by `given`, int16 [T, K], except in rows of -1. `scores` are what `route` got."""
    return run(_FORCE, site, (scores, weights), scores, in_python_numbers(spec), weights, ids, given)


def forced(weigh: Callable[[Tensor], Tensor], weights: Tensor, ids: Tensor, given: Tensor) -> Forced:
    """Where the router chose the same set, its order and its weights stay, so that no bit changes."""
    given = given.to(ids.dtype)
    differs = (given[:, 0] >= 0) & (given[:, :, None] != ids[:, None, :]).all(2).any(1)
    ids = torch.where(differs[:, None], given, ids)
    return torch.where(differs[:, None], weigh(ids.long()).to(weights.dtype), weights), ids, differs


def overflow(
    site: Site, ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float
) -> Capped | None:
    """Drop the slots beyond their expert's capacity, which is ceil(factor * K * real tokens / experts).

    An expert keeps its highest weights, and of equal ones the earliest token's. Padding takes no room and is never
    dropped.
    """
    return run(_OVERFLOW, site, (weights,), ids, weights, real, experts, factor)


def capped(ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Capped:
    dropped = overflowing(ids, weights, real, experts, factor)
    return weights.masked_fill(dropped, 0), dropped


def overflowing(ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Tensor:
    tokens, k = ids.shape
    queues = (ids if real is None else ids.masked_fill(~real[:, None], experts)).flatten()
    by_weight = weights.detach().flatten().argsort(descending=True, stable=True)
    queues, by_expert = queues[by_weight].sort(stable=True)
    place = torch.arange(len(queues), device=ids.device) - torch.searchsorted(queues, queues)
    numerator, denominator = room_per_token(factor, k, experts)
    room = (tokens if real is None else real.sum()) * numerator
    over = (place * denominator >= room) & (place > 0) & (queues < experts)  # place < ceil(x) just if place < x
    return torch.empty_like(over).scatter_(0, by_weight[by_expert], over).view(tokens, k)


@functools.lru_cache(maxsize=64)
def room_per_token(factor: float, k: int, experts: int) -> tuple[int, int]:
    """factor * k / experts as a ratio of integers, since 1.1 * 10 is above 11 in floating point."""
    ratio = Fraction(min(factor, experts)).limit_denominator(10**6)
    return ratio.numerator * k, ratio.denominator * experts


def router_losses(
    site: Site, logits: Tensor, probabilities: Tensor | None, ids: Tensor, real: Tensor | None, balance: float, z: float
) -> Losses | None:
    """From logits [T, E] and the two coefficients. `probabilities` are fp32 [T, E], or `None` for the softmax."""
    return run(_LOSSES, site, (logits, probabilities), logits, probabilities, ids, real, balance, z)


def losses_of(
    logits: Tensor, probabilities: Tensor | None, ids: Tensor, real: Tensor | None, balance: float, z: float,
    total: Callable[[Tensor], Tensor] | None = None,
) -> Losses:  # fmt: skip
    """`total` turns the experts' counts, int64 [E], into those that the balancing loss goes by."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    balance_term = z_term = logits.new_zeros(())
    if balance:
        counted = ids.new_ones((), dtype=torch.int64) if real is None else real.long()[:, None]
        # A column per choice spreads the atomic additions over K times as many addresses.
        counts = counted.new_zeros(logits.shape[1], ids.shape[1]).scatter_add_(0, ids.long(), counted.expand(ids.shape))
        counts = counts.sum(1) if total is None else total(counts.sum(1))
        means = _mean(logits.softmax(1) if probabilities is None else probabilities, real)
        balance_term = len(counts) * ((counts * means).sum() / counts.sum().clamp(min=1))
    if z:
        z_term = _mean(logits.logsumexp(1, keepdim=True).square(), real)[0]
    return balance * balance_term + z * z_term, torch.stack([balance_term.detach(), z_term.detach()])


def _mean(rows: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return rows.sum(0) / max(len(rows), 1)
    return rows.masked_fill(~real[:, None], 0).sum(0) / real.sum().clamp(min=1)


def _force(scores: Tensor, spec: RouterSpec, weights: Tensor, ids: Tensor, given: Tensor) -> Forced:
    return forced(lambda ids: weights_of(scores, ids, spec, weights.dtype), weights, ids, given)


def _why_not_choices(ids: Tensor, like: Tensor, real: Tensor | None = None) -> str | None:
    """`like` has a row for each token."""
    if type(ids) is not Tensor or ids.dtype != torch.int64 or ids.ndim != 2 or like.ndim != 2 or len(ids) != len(like):
        return "the ids are not int64 [T, K]"
    if real is not None and (real.dtype != torch.bool or real.shape != ids.shape[:1] or real.device != ids.device):
        return "the padding is not marked for each token"
    return None if ids.device == like.device else "the ids are on another device"


def _why_not_force(scores: Tensor, spec: RouterSpec, weights: Tensor, ids: Tensor, given: Tensor) -> str | None:
    alike = weights.shape == given.shape == ids.shape and ids.shape[1:] == (spec.k,) and given.device == ids.device
    return _why_not_choices(ids, scores) if alike else "the weights and the given ids are not [T, K]"


def _why_not_overflow(ids: Tensor, weights: Tensor, real: Tensor | None, *_: float) -> str | None:
    return _why_not_choices(ids, weights, real) if weights.shape == ids.shape else "the weights are not [T, K]"


def _why_not_losses(
    logits: Tensor, probabilities: Tensor | None, ids: Tensor, real: Tensor | None, *_: float
) -> str | None:
    alike = probabilities is None or probabilities.shape == logits.shape
    return _why_not_choices(ids, logits, real) if alike else "the probabilities are not [T, E]"


_FORCE = Op("force", _force, _why_not_force)
_OVERFLOW = Op("overflow", capped, _why_not_overflow)
_LOSSES = Op("router_losses", losses_of, _why_not_losses)
