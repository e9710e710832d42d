"""Between sorted rows and slots. On the way back each token sums its own K rows, in fp32 and in slot order."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.blocks import gather_tile, token_rows
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import ROW_TILE, row_pieces


@triton.jit(do_not_specialize=["T"])
def _combine_kernel(
    sorted_rows, scores, residual, out, row_of_slot, T,
    K: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (H + COLS - 1) // COLS
    tokens = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    acc = tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(row_of_slot + tokens * K + choice, mask=tokens < T, other=-1)
        routed = (row >= 0)[:, None] & (cols < H)
        y = tl.load(sorted_rows + row.to(tl.int64)[:, None] * H + cols, mask=routed, other=0.0).to(tl.float32)
        if scores is not None:
            score = tl.load(scores + tokens * K + choice, mask=tokens < T, other=0.0).to(tl.float32)
            y *= tl.where(row >= 0, score, 0.0)[:, None]
        acc += y
    places, inside = tokens.to(tl.int64)[:, None] * H + cols, (tokens < T)[:, None] & (cols < H)
    if residual is not None:  # rounded twice, as by a separate add
        acc = acc.to(out.dtype.element_ty).to(tl.float32) + tl.load(residual + places, mask=inside).to(tl.float32)
    tl.store(out + places, acc, mask=inside)


@triton.jit(do_not_specialize=["slots", "height"])
def _terms_kernel(terms, out, row_of_slot, slots, height, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(row_of_slot + slot, mask=slot < slots, other=-1).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for term in range(COUNT):
        total += tl.load(terms + term * height.to(tl.int64) + row, mask=row >= 0, other=0.0)
    tl.store(out + slot, total, mask=slot < slots)


@triton.jit
def _to_rows_kernel(
    source, scores, out, own_row, slot_of_row, first_row,
    E: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    first, col = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLS
    if first < tl.load(first_row + E):
        rows, cols = first + tl.arange(0, ROWS), col + tl.arange(0, COLS)[None, :]
        slots = tl.load(slot_of_row + rows)
        starts, real = token_rows(source, slots, WIDTH, K)
        tile = gather_tile(starts, real, col, WIDTH, COLS)
        if scores is not None:
            tile = tile.to(tl.float32) * tl.load(scores + slots[:, None], mask=real, other=0.0).to(tl.float32)
        tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + cols, tile, mask=cols < WIDTH)
        if own_row is not None:
            if col == 0:
                tl.store(own_row + rows, tl.where(slots >= 0, rows, -1))


def to_rows(
    source: Tensor, order: Order, k: int = 1, scores: Tensor | None = None, dtype: torch.dtype | None = None,
    own_row: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[slots / k, W] -> sorted rows [rows, W], with zeros for padding, and weighted by `scores` if given.

    `own_row` gets the number of each row, or -1 for padding.
    """
    height, width = order.slot_of_row.numel(), source.shape[1]
    out = source.new_empty((height, width), dtype=dtype)
    tile = row_pieces(width, elements=2048, widest=1024)
    rows = min(tile.rows, ROW_TILE)
    launch(
        _to_rows_kernel, (height // rows * ceil_div(width, tile.cols),),
        source, scores, out, own_row, order.slot_of_row, order.first_row,
        order.counts.numel(), k, width, rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out


def combine(
    sorted_rows: Tensor, scores: Tensor | None, order: Order, k: int, dtype: torch.dtype, out: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[rows, H] -> [T, H], weighted by `scores` [T, K] if given. A `residual` is contiguous, and is added."""
    tokens, hidden = order.row_of_slot.numel() // k, sorted_rows.shape[1]
    if out is None:
        out = sorted_rows.new_empty((tokens, hidden), dtype=dtype)
    tile = row_pieces(hidden, elements=1024, widest=1024)
    launch(
        _combine_kernel, (ceil_div(tokens, tile.rows) * ceil_div(hidden, tile.cols),),
        sorted_rows, scores, residual, out, order.row_of_slot, tokens, k, hidden, tile.rows, tile.cols,
        num_warps=tile.warps,
    )  # fmt: skip
    return out


def sum_terms(terms: Tensor, order: Order, like: Tensor) -> Tensor:
    """[terms, rows] -> [T, K]: the sum of each slot's terms, and zero for a slot without an expert."""
    (count, height), out = terms.shape, like.new_empty(like.shape)
    launch(_terms_kernel, (ceil_div(out.numel(), 256),), terms, out, order.row_of_slot, out.numel(), height, count, 256)
    return out
