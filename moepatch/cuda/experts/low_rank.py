"""LoRA as grouped products. Rows are projected onto an adapter's rank, and the main product adds the way back.

A factor is a contiguous [E, rank, width] tensor. Narrow rows are [rows, R], with the rank padded to R by zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.blocks import gather_tile, load_tile, multiply_add, store_tile, token_rows
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import ROW_TILE, low_rank_tiles


class Update(NamedTuple):
    """What a product adds to its result: each narrow row times its expert's factor."""

    narrow: Tensor
    factor: Tensor


def padded_rank(rank: int) -> int:
    """The tensor cores reduce 16 at a time."""
    return ceil_div(rank, 16) * 16


def update_arguments(update: Update | None) -> tuple[Tensor | None, Tensor | None, int]:
    """The two tensors and the rank, as the products' kernels take them."""
    return (None, None, 0) if update is None else (*update, update.factor.shape[1])


@triton.jit
def add_update(acc, narrow, factor, row, expert, cols, inside, WIDTH: tl.constexpr, RANK: tl.constexpr):
    """`cols` are the factor's columns for those of `acc`, and `inside` says which of them exist."""
    R: tl.constexpr = (RANK + 15) // 16 * 16
    STEP: tl.constexpr = 32 if R % 32 == 0 and narrow.dtype.element_ty.primitive_bitwidth == 16 else 16
    rows = narrow + (row + tl.arange(0, acc.shape[0])).to(tl.int64)[:, None] * R
    matrix = factor + expert.to(tl.int64) * (RANK * WIDTH)
    for first in tl.static_range(0, R, STEP):
        ranks = first + tl.arange(0, STEP)
        wide = tl.load(matrix + ranks[:, None] * WIDTH + cols, mask=(ranks < RANK)[:, None] & inside, other=0.0)
        acc = multiply_add(tl.load(rows + ranks[None, :]), wide, acc)
    return acc


@triton.jit
def _wide_tile(
    source, slot_of_row, row, col, K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = row + tl.arange(0, ROWS)
    if K is None:
        starts, real = token_rows(source, rows, WIDTH, 1)
    else:
        starts, real = token_rows(source, tl.load(slot_of_row + rows), WIDTH, K)
    return gather_tile(starts, real, col, WIDTH, COLS)


@triton.jit(do_not_specialize=["height"])
def _narrow_kernel(
    source, factor, scores, out, weighted_out, slot_of_row, expert_of_tile, first_row, height, scale,
    E: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, R: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (R + BN - 1) // BN
    row, rank = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN
    if row < tl.load(first_row + E):
        expert = tl.load(expert_of_tile + row // ROW_TILE)
        acc = tl.zeros((BM, BN), tl.float32)
        for col in range(0, WIDTH, BK):
            rows = _wide_tile(source, slot_of_row, row, col, K, WIDTH, BM, BK)
            acc = multiply_add(rows, load_tile(factor, expert, rank, col, RANK, WIDTH, BN, BK, False).T, acc)
        acc *= scale
        store_tile(out, 0, row, rank, acc, height, R, False)
        if scores is not None:
            slots = tl.load(slot_of_row + row + tl.arange(0, BM))
            score = tl.load(scores + slots, mask=slots >= 0, other=0.0).to(tl.float32)
            store_tile(weighted_out, 0, row, rank, acc * score[:, None], height, R, False)


@triton.jit(do_not_specialize=["height"])
def _factor_grad_kernel(
    source, narrow, out, slot_of_row, first_row, counts, height,
    K: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, R: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # Experts come first, so that the programs running together gather the same few columns, which stay in the cache.
    expert, rank, col = tl.program_id(0), tl.program_id(1) * BN, tl.program_id(2) * BM
    start = tl.multiple_of(tl.load(first_row + expert), BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(tl.load(counts + expert), BK)):
        row = start + step * BK
        rows = _wide_tile(source, slot_of_row, row, col, K, WIDTH, BK, BM)
        acc = multiply_add(rows.T, load_tile(narrow, 0, row, rank, height, R, BK, BN, False), acc)
    store_tile(out, expert, rank, col, acc.T, RANK, WIDTH, False)


def narrow_rows(
    source: Tensor, factor: Tensor, scale: float, order: Order, *, k: int | None = None, scores: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`scale` times each sorted row times its expert's factor, transposed; and that times its score, if given.

    `source` is [rows, width]; or, given the number of choices `k`, it is [T, width] and is gathered on the way.
    """
    (count, rank, width), height = factor.shape, order.slot_of_row.numel()
    padded = padded_rank(rank)
    tile = low_rank_tiles(gpu_of(source), padded, source.dtype.itemsize).narrow
    out = source.new_empty((height, padded))
    weighted = out if scores is None else source.new_empty((height, padded))
    launch(
        _narrow_kernel, (height // tile.rows * ceil_div(padded, tile.cols),),
        source, factor, scores, out, weighted, order.slot_of_row, order.expert_of_tile, order.first_row, height, scale,
        count, k, width, rank, padded, tile.rows, tile.cols, tile.depth, ROW_TILE,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, weighted


def factor_grad(narrow: Tensor, source: Tensor, rank: int, order: Order, *, k: int | None = None) -> Tensor:
    """[E, rank, width]: per expert, the product over its rows of `narrow` and `source`, which is as above."""
    (height, padded), width, count = narrow.shape, source.shape[1], order.counts.numel()
    tiles = low_rank_tiles(gpu_of(source), padded, source.dtype.itemsize)
    tile = tiles.gathered_grad if k else tiles.sorted_grad
    out = source.new_empty((count, rank, width))
    launch(
        _factor_grad_kernel, (count, ceil_div(padded, tile.cols), ceil_div(width, tile.rows)),
        source, narrow, out, order.slot_of_row, order.first_row, order.counts, height,
        k, width, rank, padded, tile.rows, tile.cols, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
