"""Keep the experts' backward inside fp16's range wherever eager code's is.

Eager code weighs the incoming gradient by the routing score first. The kernels need it unweighted, for the score's own
gradient, and in bf16 they weigh the activation instead. In fp16 that would overflow at a lower loss scale, and lose
small scores. So there:

- each token's gradient is scaled by a power of two to the middle of the range, and its fp32 scores make up for that;
- the activation is kept unweighted, and the down projection's gradient comes from weighted rows, as in eager code;
- the rows from which an adapter's gradients are summed stay in fp32.
"""

from __future__ import annotations

import torch
from torch import Tensor

_EXPONENT = 4
"""A token's largest gradient lands in [8, 16), from where a product neither overflows nor leaves the normal range."""


def normalised(d_out: Tensor) -> tuple[Tensor, Tensor]:
    """[T, H] -> fp16 [T, H], and the fp32 [T, 1] by which to multiply that to get `d_out` back."""
    largest = torch.linalg.vector_norm(d_out, float("inf"), 1, keepdim=True).float()
    factor = torch.exp2((largest.log2().floor() + 1 - _EXPONENT).clamp(-100, 100))
    return torch.div(d_out, factor, out=d_out.new_empty(d_out.shape, dtype=torch.float16)), factor


def weighted_slots(d_out: Tensor, scores: Tensor) -> Tensor:
    """[T, H] and [T, K] -> fp16 [T * K, H]"""
    out = d_out.new_empty((*scores.shape, d_out.shape[1]), dtype=torch.float16)
    return torch.mul(d_out[:, None], scores[:, :, None], out=out).flatten(0, 1)


def balanced(b: Tensor, a: Tensor, scale: float, *, rank_last: bool) -> tuple[Tensor, Tensor, Tensor]:
    """An adapter's factors with the same product, of which `scale` * b enlarges no gradient on its way onto the rank.

    `rank_last` is b's layout, and a has the other. The third result is the fp32 [E, 1, 1] by which b was divided.
    """
    size = torch.linalg.vector_norm(b, dim=1 if rank_last else 2, dtype=torch.float32).amax(1) * abs(scale)
    factor = torch.exp2((4 * size).log2().ceil().clamp(0, 12))[:, None, None]
    return (b / factor).half(), (a * factor).half(), factor
