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

from moepatch.cuda.experts.blocks import gather_tile, token_rows
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import ROW_TILE, row_pieces

_EXPONENT = 4
"""A token's largest gradient lands in [8, 16), from where a product neither overflows nor leaves the normal range."""
_REACH = 32


@triton.jit
def _weighted_rows_kernel(
    d_out, scores, out, own_row, slot_of_row, first_row,
    E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (H + COLS - 1) // COLS
    first, col = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLS
    if first < tl.load(first_row + E):
        rows, cols = first + tl.arange(0, ROWS), col + tl.arange(0, COLS)[None, :]
        slots = tl.load(slot_of_row + rows)
        starts, real = token_rows(d_out, slots, H, K)
        score = tl.load(scores + slots[:, None], mask=real, other=0.0).to(tl.float32)
        tile = gather_tile(starts, real, col, H, COLS).to(tl.float32) * score
        tl.store(out + rows.to(tl.int64)[:, None] * H + cols, tile, mask=real & (cols < H))
        if col == 0:
            tl.store(own_row + rows, tl.where(slots >= 0, rows, -1))


def normalised(d_out: Tensor) -> tuple[Tensor, Tensor]:
    """[T, H] -> fp16 [T, H], and the fp32 [T, 1] by which to multiply that to get `d_out` back."""
    largest = torch.linalg.vector_norm(d_out, float("inf"), 1, keepdim=True).float()
    factor = torch.exp2((largest.log2().floor() + 1 - _EXPONENT).clamp(-100, 100))
    return torch.div(d_out, factor, out=d_out.new_empty(d_out.shape, dtype=torch.float16)), factor


def weighted_rows(d_out: Tensor, scores: Tensor, order: Order) -> tuple[Tensor, Order]:
    """[T, H] times [T, K] as fp16 sorted rows, and the order in which a matrix gradient gathers each from itself."""
    height, hidden = order.slot_of_row.numel(), d_out.shape[1]
    out, own_row = d_out.new_empty((height, hidden), dtype=torch.float16), order.slot_of_row.new_empty(height)
    tile = row_pieces(hidden, elements=4096, widest=1024)
    rows = min(tile.rows, ROW_TILE)
    launch(
        _weighted_rows_kernel, (height // rows * ceil_div(hidden, tile.cols),),
        d_out, scores, out, own_row, order.slot_of_row, order.first_row,
        order.counts.numel(), scores.shape[1], hidden, rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out, order._replace(slot_of_row=own_row)


def split_update(narrow: Tensor, factor: Tensor, *, rank_last: bool) -> Update:
    """fp32 `narrow` rows times `factor`, as an fp16 update of twice the rank that reaches further at both ends.

    The first half of the rank holds the rows scaled down, and the second what that rounded away, scaled up.
    """
    coarse = (narrow / _REACH).half()
    fine = ((narrow - coarse.float() * _REACH) * _REACH).half()
    return Update(torch.cat([coarse, fine], 1), torch.cat([factor * _REACH, factor / _REACH], 1 + rank_last))
