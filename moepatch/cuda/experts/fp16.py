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
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.combine import to_rows
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.tiles import row_pieces

_EXPONENT = tl.constexpr(3)
"""A token's largest gradient lands in [8, 16), from where a product neither overflows nor leaves the normal range."""
_REACH = 32


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["T"])
def _normalise_kernel(
    d_out, scores, grad, scaled, factors, T,
    K: tl.constexpr, CHOICES: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, choices = tl.arange(0, COLS)[None, :], tl.arange(0, CHOICES)[None, :]
    largest = tl.zeros((ROWS, COLS), tl.int32)  # without their sign, floats are in the order of their bits
    for first in range(0, H, COLS):
        tile = tl.load(d_out + tokens * H + first + lanes, mask=(tokens < T) & (first + lanes < H), other=0.0)
        largest = tl.maximum(largest, tile.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    exponent = (tl.max(largest, 1, keep_dims=True) >> 23) - 127 - _EXPONENT
    exponent = tl.minimum(tl.maximum(exponent, -100), 100)
    for first in range(0, H, COLS):
        places, inside = tokens * H + first + lanes, (tokens < T) & (first + lanes < H)
        tile = tl.load(d_out + places, mask=inside, other=0.0)
        tl.store(grad + places, tile.to(tl.float32) * _power_of_two(-exponent), mask=inside)
    slots, real = tokens * K + choices, (tokens < T) & (choices < K)
    score = tl.load(scores + slots, mask=real, other=0.0)
    tl.store(scaled + slots, score.to(tl.float32) * _power_of_two(exponent), mask=real)
    tl.store(factors + tokens, _power_of_two(exponent), mask=tokens < T)


def normalised(d_out: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For contiguous d_out [T, H] and scores [T, K]: d_out / factors in fp16, scores * factors, and factors [T, 1]."""
    (tokens, hidden), k = d_out.shape, scores.shape[1]
    results = (
        d_out.new_empty((tokens, hidden), dtype=torch.float16),
        d_out.new_empty((tokens, k), dtype=torch.float32),
        d_out.new_empty((tokens, 1), dtype=torch.float32),
    )
    tile = row_pieces(hidden)
    launch(
        _normalise_kernel, (ceil_div(tokens, tile.rows),), d_out, scores, *results, tokens,
        k, next_power_of_2(k), hidden, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return results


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
