"""Gradients of the expert matrices and biases.

One program owns a tile of one expert's gradient, sums that expert's rows in order, and stores once. So there are
no atomics, and an idle expert gets zeros.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.blocks import (
    gather_tile,
    halves,
    load_tile,
    multiply_add,
    operand,
    place_of,
    store_tile,
    token_rows,
)
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import Tile


@triton.jit
def _store_in_pieces(
    out, expert, m, n, tile, M: tl.constexpr, N: tl.constexpr, TMA: tl.constexpr, PIECES: tl.constexpr
):
    """Only one piece at a time needs shared memory."""
    if PIECES == 1:
        store_tile(out, expert, m, n, tile, M, N, TMA)
    else:
        left, right = halves(tile)
        _store_in_pieces(out, expert, m, n, left, M, N, TMA, PIECES // 2)
        _store_in_pieces(out, expert, m, n + left.shape[1], right, M, N, TMA, PIECES // 2)


@triton.jit(do_not_specialize=["height"])
def _matrix_kernel(
    sorted_rows, tokens, out, slot_of_row, first_row, counts, height,
    K: tl.constexpr, SORTED_WIDTH: tl.constexpr, H: tl.constexpr, HIDDEN_FIRST: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
    PROGRAMS: tl.constexpr, FLATTEN: tl.constexpr, PIECES: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    M: tl.constexpr = H if HIDDEN_FIRST else SORTED_WIDTH
    N: tl.constexpr = SORTED_WIDTH if HIDDEN_FIRST else H
    DOWN: tl.constexpr = (M + BM - 1) // BM
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    expert, first = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    start, steps = tl.multiple_of(tl.load(first_row + expert), BK), tl.cdiv(tl.load(counts + expert), BK)
    finished = first - PROGRAMS
    for tile in tl.range(first, DOWN * ACROSS, PROGRAMS, flatten=FLATTEN):
        down, across = place_of(tile, 0, DOWN * ACROSS, ACROSS, GROUP)
        m, n = down * BM, across * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            row = start + step * BK
            if K is None:
                left = load_tile(tokens if HIDDEN_FIRST else sorted_rows, 0, row, m, height, M, BK, BM, TMA)
                right = load_tile(sorted_rows if HIDDEN_FIRST else tokens, 0, row, n, height, N, BK, BN, TMA)
            elif HIDDEN_FIRST:
                starts, real = token_rows(tokens, tl.load(slot_of_row + row + tl.arange(0, BK)), H, K)
                left = gather_tile(starts, real, m, H, BM)
                right = load_tile(sorted_rows, 0, row, n, height, SORTED_WIDTH, BK, BN, TMA)
            else:
                starts, real = token_rows(tokens, tl.load(slot_of_row + row + tl.arange(0, BK)), H, K)
                left = load_tile(sorted_rows, 0, row, m, height, SORTED_WIDTH, BK, BM, TMA)
                right = gather_tile(starts, real, n, H, BN)
            acc = multiply_add(left.T, right, acc)

        # The epilogue counts tiles for itself. If it used `tile`, Triton could not start the next tile's loads early.
        finished += PROGRAMS
        down, across = place_of(finished, 0, DOWN * ACROSS, ACROSS, GROUP)
        _store_in_pieces(out, expert, down * BM, across * BN, acc, M, N, TMA, PIECES)


@triton.jit
def _slots_of(slot_of_row, first, end, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """PARTS vectors [ROWS]: the slots of the rows from `first` on, and -1 from `end` on."""
    slots = ()
    for part in tl.static_range(PARTS):
        rows = first + part * ROWS + tl.arange(0, ROWS)
        slots += (tl.load(slot_of_row + rows, mask=rows < end, other=-1),)  # type: ignore[assignment]
    return slots


@triton.jit
def _sum_tokens(tokens, scores, slot_of_row, start, end, col, K: tl.constexpr, WIDTH: tl.constexpr, COLS: tl.constexpr):
    """Partial sums [16, COLS]. Each step has eight loads in flight, whose slots the step before has fetched."""
    ROWS: tl.constexpr = 16
    PARTS: tl.constexpr = 8
    acc, slots = tl.zeros((ROWS, COLS), tl.float32), _slots_of(slot_of_row, start, end, ROWS, PARTS)
    for first in range(start, end, PARTS * ROWS):
        tiles, weights = (), ()
        for part in tl.static_range(PARTS):
            starts, real = token_rows(tokens, slots[part], WIDTH, K)
            tiles += (gather_tile(starts, real, col, WIDTH, COLS),)  # type: ignore[assignment]
            weights += (tl.load(scores + slots[part][:, None], mask=real, other=0.0),)  # type: ignore[assignment]
        slots = _slots_of(slot_of_row, first + PARTS * ROWS, end, ROWS, PARTS)
        for part in tl.static_range(PARTS):
            acc += tiles[part].to(tl.float32) * weights[part].to(tl.float32)
    return acc


@triton.jit
def _bias_kernel(
    source, scores, out, slot_of_row, first_row, counts,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    # Programs that run together read the same rows, or the same columns of tokens that other experts have chosen too.
    expert, col = tl.program_id(1 if scores is None else 0), tl.program_id(0 if scores is None else 1) * COLS
    start, count = tl.load(first_row + expert), tl.load(counts + expert)
    if scores is None:
        acc = tl.zeros((ROWS, COLS), tl.float32)
        for step in tl.range(tl.cdiv(count, ROWS), num_stages=3):
            starts, real = token_rows(source, start + step * ROWS + tl.arange(0, ROWS), WIDTH, 1)
            acc += gather_tile(starts, real, col, WIDTH, COLS).to(tl.float32)
    else:
        acc = _sum_tokens(source, scores, slot_of_row, start, start + count, col, K, WIDTH, COLS)
    cols = col + tl.arange(0, COLS)
    tl.store(out + expert * WIDTH + cols, tl.sum(acc, 0), mask=cols < WIDTH)


def matrix_grad(
    sorted_rows: Tensor, tokens: Tensor, order: Order, k: int | None, tile: Tile, dtype: torch.dtype,
    *, hidden_first: bool,
) -> Tensor:  # fmt: skip
    """Per expert, the product over its rows of `sorted_rows` [rows, W] and the gathered `tokens` [T, H].

    Without `k`, the tokens are sorted rows too, with zeros for padding. The result is [E, H, W] if `hidden_first`, else
    [E, W, H].
    """
    (height, width), hidden, count = sorted_rows.shape, tokens.shape[1], order.counts.numel()
    m, n = (hidden, width) if hidden_first else (width, hidden)
    out = tokens.new_empty((count, m, n), dtype=dtype)
    programs = ceil_div(ceil_div(m, tile.rows) * ceil_div(n, tile.cols), tile.run)
    pieces = tile.pieces * dtype.itemsize // tokens.dtype.itemsize or 1
    launch(
        _matrix_kernel, (count * programs,),
        operand(sorted_rows, tile.tma, tile.depth, tile.cols if hidden_first else tile.rows),
        operand(tokens, tile.tma and k is None, tile.depth, tile.rows if hidden_first else tile.cols),
        operand(out, tile.tma, tile.rows, tile.cols // pieces), order.slot_of_row, order.first_row, order.counts,
        height, k, width, hidden, hidden_first,
        tile.rows, tile.cols, tile.depth, tile.tma, programs, tile.persistent, pieces, tile.group,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def bias_grad(source: Tensor, scores: Tensor | None, order: Order, dtype: torch.dtype) -> Tensor:
    """Per expert, the sum of its rows of `source` [rows, W]; or with `scores`, the weighted sum of its tokens' rows."""
    count, width = order.counts.numel(), source.shape[1]
    out = source.new_empty((count, width), dtype=dtype)
    across = ceil_div(width, 64)
    launch(
        _bias_kernel, (across, count) if scores is None else (count, across),
        source, scores, out, order.slot_of_row, order.first_row, order.counts,
        None if scores is None else scores.shape[1], width, 64, 64,
    )  # fmt: skip
    return out
