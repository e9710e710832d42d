"""LoRA as grouped products. Rows are projected onto an adapter's rank, and the main product adds the way back.

The rank is padded with zeros to R, a multiple of the 16 that the tensor cores reduce at a time. A factor is contiguous:
[E, width, R] if `rank_last`, else [E, R, width]. Narrow rows are [rows, R].
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.blocks import gather_tile, load_tile, multiply_add, store_tile, token_rows, weight_tile
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.pack import pack, padded_rank
from moepatch.cuda.tiles import ROW_TILE, low_rank_tiles
from moepatch.ops import LowRank


class Update(NamedTuple):
    """What a product adds to its result: each narrow row times its expert's factor."""

    narrow: Tensor
    factor: Tensor

    @property
    def rank(self) -> int:
        return self.narrow.shape[1]


def pack_factors(lora: LowRank | None, dtype: torch.dtype, transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    """a and b as the kernels take them: laid out as two projections of the same kind as the one that they adapt.

    They are small, so one copy serves the forward and the backward.
    """
    if lora is None:
        return None, None
    a, b, _ = lora
    (count, rank, inputs), outputs = a.shape, b.shape[2]
    rank = padded_rank(rank)
    if transposed:
        factors, shapes = (a.mT, b), ((count, inputs, rank), (count, rank, outputs))
    else:
        factors, shapes = (a, b.mT), ((count, rank, inputs), (count, outputs, rank))
    stays = [f.dtype == dtype and f.shape == shapes[i] and f.is_contiguous() for i, f in enumerate(factors)]
    moved = [i for i in range(2) if not stays[i]]
    copies = list(pack([factors[i] for i in moved], [shapes[i] for i in moved], dtype)) if moved else []
    a, b = [factors[i] if stays[i] else copies.pop(0) for i in range(2)]
    return a, b


def unpack_factors(packed: LowRank, transposed: bool) -> LowRank:
    a, b, scale = packed
    return LowRank(a.mT, b, scale) if transposed else LowRank(a, b.mT, scale)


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
    source, factor, scores, out, kept_out, slot_of_row, expert_of_tile, first_row, height, scale,
    E: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr, RANK_LAST: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (R + BN - 1) // BN
    row, rank = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN
    if row < tl.load(first_row + E):
        expert = tl.load(expert_of_tile + row // ROW_TILE)
        acc = tl.zeros((BM, BN), tl.float32)
        for col in range(0, WIDTH, BK):
            rows = _wide_tile(source, slot_of_row, row, col, K, WIDTH, BM, BK)
            acc = multiply_add(
                rows, weight_tile(factor, expert, col, rank, WIDTH, R, BK, BN, not RANK_LAST, False), acc
            )
        acc *= scale
        store_tile(out, 0, row, rank, acc, height, R, False)
        if scores is not None:
            slots = tl.load(slot_of_row + row + tl.arange(0, BM))
            score = tl.load(scores + slots, mask=slots >= 0, other=0.0).to(tl.float32)
            acc *= score[:, None]
        if kept_out is not None:
            store_tile(kept_out, 0, row, rank, acc, height, R, False)


@triton.jit(do_not_specialize=["height"])
def _factor_grad_kernel(
    source, narrow, out, slot_of_row, first_row, counts, height,
    K: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr, RANK_LAST: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # Experts come first, so that the programs running together gather the same few columns, which stay in the cache.
    expert, rank, col = tl.program_id(0), tl.program_id(1) * BN, tl.program_id(2) * BM
    start = tl.multiple_of(tl.load(first_row + expert), BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(tl.load(counts + expert), BK)):
        row = start + step * BK
        rows = _wide_tile(source, slot_of_row, row, col, K, WIDTH, BK, BM).to(narrow.dtype.element_ty)
        acc = multiply_add(rows.T, load_tile(narrow, 0, row, rank, height, R, BK, BN, False), acc)
    if RANK_LAST:
        store_tile(out, expert, col, rank, acc, WIDTH, R, False)
    else:
        store_tile(out, expert, rank, col, acc.T, R, WIDTH, False)


def narrow_rows(
    source: Tensor, factor: Tensor, scale: float, order: Order,
    *, rank_last: bool, k: int | None = None, scores: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`scale` times each sorted row times its expert's factor; and the same for `factor_grad`.

    That second result is weighted by the row's score, if given, and is in fp32 where the first is in fp16.
    `source` is [rows, width]; or, given the number of choices `k`, it is [T, width] and is gathered on the way.
    """
    rank, height = factor.shape[2 if rank_last else 1], order.slot_of_row.numel()
    tile = low_rank_tiles(gpu_of(source), rank, source.dtype.itemsize).narrow
    out = source.new_empty((height, rank))
    wide = torch.float32 if source.dtype == torch.float16 else source.dtype
    kept = None if scores is None and wide == source.dtype else source.new_empty((height, rank), dtype=wide)
    launch(
        _narrow_kernel, (height // tile.rows * ceil_div(rank, tile.cols),),
        source, factor, scores, out, kept, order.slot_of_row, order.expert_of_tile, order.first_row, height, scale,
        factor.shape[0], k, source.shape[1], rank, rank_last, tile.rows, tile.cols, tile.depth, ROW_TILE,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, out if kept is None else kept


def factor_grad(narrow: Tensor, source: Tensor, order: Order, *, rank_last: bool, k: int | None = None) -> Tensor:
    """Per expert, the product over its rows of `narrow` and of `source`, which is as above, in `narrow`'s dtype."""
    (height, rank), width, count = narrow.shape, source.shape[1], order.counts.numel()
    tiles = low_rank_tiles(gpu_of(source), rank, narrow.dtype.itemsize)
    tile = tiles.gathered_grad if k else tiles.sorted_grad
    out = narrow.new_empty((count, width, rank) if rank_last else (count, rank, width))
    launch(
        _factor_grad_kernel, (count, ceil_div(rank, tile.cols), ceil_div(width, tile.rows)),
        source, narrow, out, order.slot_of_row, order.first_row, order.counts, height,
        k, width, rank, rank_last, tile.rows, tile.cols, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
