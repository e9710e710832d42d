"""The products of up to three dense adapters, with one launch for each kind of product. All are bound by memory.

Every factor is contiguous and padded to the same rank R: an a is [R, inputs] and a b is [outputs, R].
Narrow rows are [adapters, T, R].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.blocks import load_tile, multiply_add, store_tile, weight_tile
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import adapter_tiles

MOST_ADAPTERS = 3


@triton.jit
def _narrow_tile(
    source, factor, narrow, scale, row, rank, T, PART: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr,
    RANK_LAST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    if source is not None:
        acc = tl.zeros((BM, BN), tl.float32)
        for col in range(0, WIDTH, BK):
            rows = load_tile(source, 0, row, col, T, WIDTH, BM, BK, False)
            acc = multiply_add(rows, weight_tile(factor, 0, col, rank, WIDTH, R, BK, BN, not RANK_LAST, False), acc)
        store_tile(narrow, PART, row, rank, acc * scale, T, R, False)


@triton.jit(do_not_specialize=["T"])
def _narrow_kernel(
    source_0, source_1, source_2, factor_0, factor_1, factor_2, scale_0, scale_1, scale_2, narrow, T,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, PARTS: tl.constexpr, R: tl.constexpr,
    RANK_LAST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # The programs of the same rows are neighbours, so a shared source is read from memory once.
    ACROSS: tl.constexpr = (R + BN - 1) // BN
    program = tl.program_id(0)
    row, part, rank = program // (ACROSS * PARTS) * BM, program // ACROSS % PARTS, program % ACROSS * BN
    if part == 0:
        _narrow_tile(source_0, factor_0, narrow, scale_0, row, rank, T, 0, WIDTH_0, R, RANK_LAST, BM, BN, BK)
    elif part == 1:
        _narrow_tile(source_1, factor_1, narrow, scale_1, row, rank, T, 1, WIDTH_1, R, RANK_LAST, BM, BN, BK)
    else:
        _narrow_tile(source_2, factor_2, narrow, scale_2, row, rank, T, 2, WIDTH_2, R, RANK_LAST, BM, BN, BK)


@triton.jit
def _add_widened(
    acc, narrow, factor, row, col, T,
    PART: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr, RANK_LAST: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    if factor is not None:
        for rank in range(0, R, BK):
            rows = load_tile(narrow, PART, row, rank, T, R, acc.shape[0], BK, False)
            acc = multiply_add(
                rows, weight_tile(factor, 0, rank, col, R, WIDTH, BK, acc.shape[1], RANK_LAST, False), acc
            )
    return acc


@triton.jit
def _output_tile(
    narrow, b, bias, out, scale, row, tile, T,
    PART: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    if b is not None:
        col = tile * BN
        acc = _add_widened(tl.zeros((BM, BN), tl.float32), narrow, b, row, col, T, PART, WIDTH, R, True, BK) * scale
        if bias is not None:
            cols = col + tl.arange(0, BN)
            acc += tl.load(bias + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)[None, :]
        store_tile(out, 0, row, col, acc, T, WIDTH, False)


@triton.jit(do_not_specialize=["T"])
def _outputs_kernel(
    narrow, b_0, b_1, b_2, bias_0, bias_1, bias_2, out_0, out_1, out_2, scale_0, scale_1, scale_2, T,
    WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, R: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    SECOND: tl.constexpr = (WIDTH_0 + BN - 1) // BN
    THIRD: tl.constexpr = SECOND + (WIDTH_1 + BN - 1) // BN
    ACROSS: tl.constexpr = THIRD + (WIDTH_2 + BN - 1) // BN
    row, tile = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS
    if tile < SECOND:
        _output_tile(narrow, b_0, bias_0, out_0, scale_0, row, tile, T, 0, WIDTH_0, R, BM, BN, BK)
    elif tile < THIRD:
        _output_tile(narrow, b_1, bias_1, out_1, scale_1, row, tile - SECOND, T, 1, WIDTH_1, R, BM, BN, BK)
    else:
        _output_tile(narrow, b_2, bias_2, out_2, scale_2, row, tile - THIRD, T, 2, WIDTH_2, R, BM, BN, BK)


@triton.jit(do_not_specialize=["T"])
def _input_grad_kernel(
    d_narrow, a_0, a_1, a_2, d_x, T,
    WIDTH: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    row, col = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN
    acc = _add_widened(tl.zeros((BM, BN), tl.float32), d_narrow, a_0, row, col, T, 0, WIDTH, R, False, BK)
    acc = _add_widened(acc, d_narrow, a_1, row, col, T, 1, WIDTH, R, False, BK)
    acc = _add_widened(acc, d_narrow, a_2, row, col, T, 2, WIDTH, R, False, BK)
    store_tile(d_x, 0, row, col, acc, T, WIDTH, False)


@triton.jit
def _pick(part, first, second, third):
    if second is not None:
        if part == 1:
            first = second
    if third is not None:
        if part == 2:
            first = third
    return first


@triton.jit(do_not_specialize=["T"])
def _factor_grads_kernel(
    x, d_narrow, d_a_0, d_a_1, d_a_2, narrow, d_y_0, d_y_1, d_y_2, d_b_0, d_b_1, d_b_2, scale_0, scale_1, scale_2, T,
    INPUTS: tl.constexpr, WIDTH_0: tl.constexpr, WIDTH_1: tl.constexpr, WIDTH_2: tl.constexpr, PARTS: tl.constexpr,
    R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # The a's come first and then each b. All take the same loop: one in each branch would double the shared memory.
    FIRST: tl.constexpr = (INPUTS + BM - 1) // BM * PARTS
    SECOND: tl.constexpr = FIRST + (WIDTH_0 + BM - 1) // BM
    THIRD: tl.constexpr = SECOND + (WIDTH_1 + BM - 1) // BM
    tile, rank = tl.program_id(0), tl.program_id(1) * BN
    part, col, width, source, other = tile % PARTS, tile // PARTS * BM, tl.full((), INPUTS, tl.int32), x, d_narrow
    if tile >= FIRST:
        part = (tile >= SECOND).to(tl.int32) + (tile >= THIRD).to(tl.int32)
        col = (tile - tl.where(part == 0, FIRST, tl.where(part == 1, SECOND, THIRD))) * BM
        width = tl.where(part == 0, WIDTH_0, tl.where(part == 1, WIDTH_1, WIDTH_2))
        source, other = _pick(part, d_y_0, d_y_1, d_y_2), narrow
    acc = tl.zeros((BM, BN), tl.float32)
    for row in range(0, T, BK):
        rows = load_tile(source, 0, row, col, T, width, BK, BM, False)
        acc = multiply_add(rows.T, load_tile(other, part, row, rank, T, R, BK, BN, False), acc)
    if tile >= FIRST:
        acc *= _pick(part, scale_0, scale_1, scale_2)
        store_tile(_pick(part, d_b_0, d_b_1, d_b_2), 0, col, rank, acc, width, R, False)
    else:
        store_tile(_pick(part, d_a_0, d_a_1, d_a_2), 0, rank, col, acc.T, R, INPUTS, False)


def _three(values: Sequence[Any], missing: Any = None) -> list[Any]:
    return [*values, *[missing] * (MOST_ADAPTERS - len(values))]


def narrow_rows(
    sources: Sequence[Tensor], factors: Sequence[Tensor], scales: Sequence[float], *, rank_last: bool
) -> Tensor:
    """Each source [T, width] times its factor and its scale: x through the a's, or gradients back through the b's."""
    first, parts, rank = sources[0], len(sources), factors[0].shape[rank_last]
    tokens, tile = first.shape[0], adapter_tiles(gpu_of(first), rank, first.itemsize).narrow
    narrow = first.new_empty((parts, tokens, rank))
    launch(
        _narrow_kernel, (ceil_div(tokens, tile.rows) * parts * ceil_div(rank, tile.cols),),
        *_three(sources), *_three(factors), *_three(scales), narrow, tokens,
        *_three([source.shape[1] for source in sources]), parts, rank, rank_last, tile.rows, tile.cols, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return narrow


def write_outputs(
    narrow: Tensor, every_b: Sequence[Tensor], scales: Sequence[float], biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
) -> None:  # fmt: skip
    """Each adapter's result, plus its layer's bias if there is one."""
    (_, tokens, rank), widths = narrow.shape, [b.shape[0] for b in every_b]
    tile = adapter_tiles(gpu_of(narrow), rank, narrow.itemsize).widen
    launch(
        _outputs_kernel, (ceil_div(tokens, tile.rows) * sum([ceil_div(width, tile.cols) for width in widths]),),
        narrow, *_three(every_b), *_three(biases), *_three(outs), *_three(scales), tokens,
        *_three(widths, 0), rank, tile.rows, tile.cols, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def write_input_grad(d_narrow: Tensor, every_a: Sequence[Tensor], d_x: Tensor) -> None:
    """The sum of the adapters' shares."""
    (_, tokens, rank), width = d_narrow.shape, d_x.shape[-1]
    tile = adapter_tiles(gpu_of(d_x), rank, d_x.itemsize).widen
    launch(
        _input_grad_kernel, (ceil_div(tokens, tile.rows) * ceil_div(width, tile.cols),),
        d_narrow, *_three(every_a), d_x, tokens, width, rank, tile.rows, tile.cols, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def factor_grads(
    x: Tensor, narrow: Tensor, d_narrow: Tensor, d_ys: Sequence[Tensor], scales: Sequence[float]
) -> list[Tensor]:
    """Those of all the a's, and then of all the b's. One program sums over all the tokens, so the order is fixed."""
    (parts, tokens, rank), inputs, widths = narrow.shape, x.shape[1], [d_y.shape[1] for d_y in d_ys]
    tile = adapter_tiles(gpu_of(x), rank, x.itemsize).factor_grad
    d_a, d_b = [x.new_empty((rank, inputs)) for _ in widths], [x.new_empty((width, rank)) for width in widths]
    tiles = sum([ceil_div(inputs, tile.rows) + ceil_div(width, tile.rows) for width in widths])
    launch(
        _factor_grads_kernel, (tiles, ceil_div(rank, tile.cols)),
        x, d_narrow, *_three(d_a), narrow, *_three(d_ys), *_three(d_b), *_three(scales), tokens,
        inputs, *_three(widths, 0), parts, rank, tile.rows, tile.cols, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return d_a + d_b
