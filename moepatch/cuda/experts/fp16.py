"""Keep the experts' backward inside fp16's range wherever eager code's is.

Eager code weighs the incoming gradient by the routing score first. The kernels need it unweighted, for the score's own
gradient, and in bf16 they weigh the activation instead. In fp16 that would overflow at a lower loss scale, and lose
small scores. So there:

- each token's gradient is scaled by a power of two to the middle of the range, and its fp32 scores make up for that;
- the activation is kept unweighted, and the down projection's gradient comes from weighted rows, as in eager code;
- the rows from which an adapter's gradients are summed stay in fp32, and reach the input's gradient in two parts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.cuda.experts.combine import to_rows
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order

_EXPONENT = 4
"""A token's largest gradient lands in [8, 16), from where a product neither overflows nor leaves the normal range."""
_REACH = 32


def normalised(d_out: Tensor) -> tuple[Tensor, Tensor]:
    """[T, H] -> fp16 [T, H], and the fp32 [T, 1] by which to multiply that to get `d_out` back."""
    largest = torch.linalg.vector_norm(d_out, float("inf"), 1, keepdim=True).float()
    factor = torch.exp2((largest.log2().floor() + 1 - _EXPONENT).clamp(-100, 100))
    return torch.div(d_out, factor, out=d_out.new_empty(d_out.shape, dtype=torch.float16)), factor


def weighted_rows(d_out: Tensor, scores: Tensor, order: Order) -> tuple[Tensor, Order]:
    """[T, H] times [T, K] as fp16 sorted rows, and the order in which a matrix gradient gathers each from itself."""
    own_row = torch.empty_like(order.slot_of_row)
    rows = to_rows(d_out, order, scores.shape[1], scores, torch.float16, own_row)
    return rows, order._replace(slot_of_row=own_row)


def split_update(narrow: Tensor, factor: Tensor, *, rank_last: bool) -> Update:
    """fp32 `narrow` rows times `factor`, as an fp16 update of twice the rank that reaches further at both ends.

    The first half of the rank holds the rows scaled down, and the second what that rounded away, scaled up.
    """
    coarse = (narrow / _REACH).half()
    fine = ((narrow - coarse.float() * _REACH) * _REACH).half()
    return Update(torch.cat([coarse, fine], 1), torch.cat([factor * _REACH, factor / _REACH], 1 + rank_last))
