"""Sorted rows times their expert's matrix: the up projection with its activation, and the three plain products.

Each can add a LoRA update, which lengthens its reduction by the rank: [rows | narrow] times [matrix ; factor].
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.activation import constants, with_gradient_limit
from moepatch.cuda.device import gpu_of
from moepatch.cuda.expand import shares_of, size_of
from moepatch.cuda.experts.blocks import (
    gather_tile,
    halves,
    load_tile,
    multiply_add,
    operand,
    place_of,
    token_rows,
    weight_tile,
)
from moepatch.cuda.experts.epilogues import add_bias, store_gated, store_product
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import Boxes, ceil_div, launch
from moepatch.cuda.tiles import Tile
from moepatch.ops import Activation
from moepatch.ops.packed import Packed


@triton.jit
def _tiles_of_launch(first_row, first, E: tl.constexpr, BM: tl.constexpr, ACROSS: tl.constexpr):
    """The first tile of the launch's E experts, and the end of them. `first` is as in `Share`."""
    start = 0
    if first is not None:
        first_row += first
        start = tl.load(first_row) // BM * ACROSS
    return start, tl.load(first_row + E) // BM * ACROSS


@triton.jit
def _expert(number, first):
    """Its place among the launch's experts."""
    expert = tl.load(number)
    if first is not None:
        expert -= first
    return expert


@triton.jit
def _either(step, own, update, DEPTH: tl.constexpr):
    """Which operand a step of the reduction reads. Past DEPTH come the steps of a LoRA update, if there is one.

    That keeps the update inside the pipelined loop. If it were a second product after the loop, ptxas would wait for
    each of the kernel's tensor-core instructions to finish before it started the next.
    """
    if update is not None:
        if step >= DEPTH:
            own = update
    return own


@triton.jit
def _span(step, DEPTH: tl.constexpr, RANK: tl.constexpr, BK: tl.constexpr):
    """Where a step lies in the operand that it reads, and that operand's depth."""
    if RANK is None:
        k, depth = step, DEPTH
    else:
        k = tl.where(step < DEPTH, step, step - tl.cdiv(DEPTH, BK) * BK)
        depth = tl.where(step < DEPTH, DEPTH, RANK)
    return k, depth


@triton.jit
def _gathered_rows(starts, real, narrow, row, step, DEPTH: tl.constexpr, RANK: tl.constexpr, BK: tl.constexpr):
    if RANK is None:
        tile = gather_tile(starts, real, step, DEPTH, BK)
    else:
        k, depth = _span(step, DEPTH, RANK, BK)
        narrow_starts, _ = token_rows(narrow, row + tl.arange(0, starts.shape[0]), RANK, 1)
        cols = k + tl.arange(0, BK)[None, :]
        starts = tl.where(step < DEPTH, starts, narrow_starts)
        if DEPTH * narrow.dtype.element_ty.primitive_bitwidth % 128 == 0:
            starts = tl.multiple_of(starts, [16, 16])  # Triton 3.9 forgets that, and would load each value by itself.
        tile = tl.load(starts + cols, mask=real & (cols < depth), other=0.0)
    return tile


@triton.jit
def _gate_and_up_tile(
    w, expert, k, col, depth, I: tl.constexpr, BK: tl.constexpr, BN: tl.constexpr, DEPTH_LAST: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    """[BK, BN]: gate columns, then the matching up columns. One wide product is much faster than two narrow ones."""
    depths, lanes = k + tl.arange(0, BK)[:, None], tl.arange(0, BN)[None, :]
    within = col + lanes % (BN // 2)
    cols = lanes // (BN // 2) * I + within
    offsets = cols * depth + depths if DEPTH_LAST else depths * (2 * I) + cols
    matrix = w + expert.to(tl.int64) * (2 * I * depth)
    if WHOLE:
        tile = tl.load(matrix + offsets)
    else:
        tile = tl.load(matrix + offsets, mask=(depths < depth) & (within < I), other=0.0)
    return tile


@triton.jit(do_not_specialize=["first", "height"])
def _up_kernel(
    x, w, narrow, factor, bias, a_out, z_out, slot_of_row, expert_of_tile, first_row, first, height,
    E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, I: tl.constexpr, RANK: tl.constexpr,
    DEPTH_LAST: tl.constexpr, INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, CAP_LAST: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = BN // 2
    ACROSS: tl.constexpr = (I + HALF - 1) // HALF
    END: tl.constexpr = H if RANK is None else (H + BK - 1) // BK * BK + RANK
    WHOLE: tl.constexpr = RANK is None and H % BK == 0 and I % HALF == 0
    start, end = _tiles_of_launch(first_row, first, E, BM, ACROSS)
    finished = start + tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(start + tl.program_id(0), end, tl.num_programs(0), flatten=PERSISTENT):
        down, across = place_of(tile, start, end, ACROSS, GROUP)
        expert, row, col = _expert(expert_of_tile + down, first), down * BM, across * HALF
        starts, real = token_rows(x, tl.load(slot_of_row + row + tl.arange(0, BM)), H, K)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(0, END, BK):
            rows = _gathered_rows(starts, real, narrow, row, step, H, RANK, BK)
            matrix = _either(step, w, factor, H)
            k, depth = _span(step, H, RANK, BK)
            if INTERLEAVED:
                both = weight_tile(matrix, expert, k, 2 * col, depth, 2 * I, BK, BN, DEPTH_LAST, TMA)
            elif TMA and DEPTH_LAST:
                both = matrix.load([2 * expert, col, k]).reshape(BN, BK).T
            else:
                both = _gate_and_up_tile(matrix, expert, k, col, depth, I, BK, BN, DEPTH_LAST, WHOLE)
            acc = multiply_add(rows, both, acc)

        # The epilogue counts tiles for itself. If it used `tile`, Triton could not start the next tile's loads early.
        finished += tl.num_programs(0)
        down, across = place_of(finished, start, end, ACROSS, GROUP)
        row, col = down * BM, across * HALF
        biases = None if bias is None else bias + _expert(expert_of_tile + down, first) * (2 * I)
        store_gated(
            a_out, z_out, row, col, acc, biases, height, x, I, INTERLEAVED,
            FUNCTION, LIMIT, CAP_LAST, ALPHA, UP_OFFSET, TMA,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first", "height"])
def _product_kernel(
    source, w, narrow, factor, bias, out, z_out, slot_of_row, expert_of_tile, first_row, first, height,
    E: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
    DEPTH_LAST: tl.constexpr, FUNCTION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    END: tl.constexpr = DEPTH if RANK is None else (DEPTH + BK - 1) // BK * BK + RANK
    start, end = _tiles_of_launch(first_row, first, E, BM, ACROSS)
    finished = start + tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(start + tl.program_id(0), end, tl.num_programs(0), flatten=PERSISTENT):
        down, across = place_of(tile, start, end, ACROSS, GROUP)
        expert, row, col = _expert(expert_of_tile + down, first), down * BM, across * BN
        if K is not None:
            starts, real = token_rows(source, tl.load(slot_of_row + row + tl.arange(0, BM)), DEPTH, K)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(0, END, BK):
            k, depth = _span(step, DEPTH, RANK, BK)
            if K is not None:
                rows = _gathered_rows(starts, real, narrow, row, step, DEPTH, RANK, BK)
            else:
                rows = load_tile(_either(step, source, narrow, DEPTH), 0, row, k, height, depth, BM, BK, TMA)
            matrix = _either(step, w, factor, DEPTH)
            acc = multiply_add(rows, weight_tile(matrix, expert, k, col, depth, WIDTH, BK, BN, DEPTH_LAST, TMA), acc)

        finished += tl.num_programs(0)
        down, across = place_of(finished, start, end, ACROSS, GROUP)
        row, col = down * BM, across * BN
        if bias is not None:
            acc = add_bias(acc, bias + _expert(expert_of_tile + down, first) * WIDTH, col, WIDTH)
        # Two stores need half the shared memory of one.
        left, right = halves(acc)
        store_product(out, z_out, row, col, left, height, WIDTH, source, FUNCTION, TMA)
        store_product(out, z_out, row, col + BN // 2, right, height, WIDTH, source, FUNCTION, TMA)


def project_up(
    x: Tensor, w: Tensor | Packed, bias: Tensor | None, z: Tensor | None, order: Order, tile: Tile,
    *, k: int, depth_last: bool, interleaved: bool, activation: Activation, update: Update | None = None,
) -> Tensor:  # fmt: skip
    """Gather x [T, H] into sorted rows and give their activations [rows, I]. Gate and up go to z [2, rows, I]."""
    hidden, height = x.shape[1], order.slot_of_row.numel()
    width, half = size_of(w)[1 if depth_last else 2] // 2, tile.cols // 2
    a = x.new_empty((height, width))

    def matrix(w: Tensor) -> Tensor | Boxes:
        if interleaved:
            return _weight_operand(w, tile, depth_last)
        if tile.tma and depth_last:
            # Seen as [2E, I, depth], one box holds matching gate and up rows.
            depth = w.shape[2]
            return Boxes(w, [2 * len(w), width, depth], [width * depth, depth, 1], [2, half, tile.depth])
        return w

    for share in shares_of(w, x, order.counts, order.rows_per_expert):
        launch(
            _up_kernel, _grid(x, tile, height, 2 * width),
            x, matrix(share.matrices), update and update.narrow, update and matrix(share.of(update.factor)),
            share.of(bias),
            operand(a, tile.tma, tile.rows, half), None if z is None else operand(z, tile.tma, tile.rows, half),
            order.slot_of_row, order.expert_of_tile, order.first_row, share.first, height,
            share.matrices.shape[0], k, hidden, width, update and update.rank, depth_last, interleaved,
            *constants(with_gradient_limit(activation)),
            tile.rows, tile.cols, tile.depth, tile.tma, tile.persistent, tile.group,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return a


def multiply_rows(
    source: Tensor, w: Tensor | Packed, order: Order, tile: Tile, *, depth_last: bool, k: int | None = None,
    bias: Tensor | None = None, update: Update | None = None, function: str | None = None, z: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each sorted row times its expert's matrix: w is [E, width, depth] if `depth_last`, else [E, depth, width].

    `source` is [rows, depth]; or, given the number of choices `k`, it is [T, depth] and is gathered on the way.
    With a `function` the result is that function of the product, which itself goes to z [1, rows, width], if given.
    """
    height, width = order.slot_of_row.numel(), size_of(w)[1 if depth_last else 2]
    out, boxed = source.new_empty((height, width)), tile.tma and not k
    for share in shares_of(w, source, order.counts, order.rows_per_expert):
        launch(
            _product_kernel, _grid(source, tile, height, width),
            operand(source, boxed, tile.rows, tile.depth), _weight_operand(share.matrices, tile, depth_last),
            update and operand(update.narrow, boxed, tile.rows, tile.depth),
            update and _weight_operand(share.of(update.factor), tile, depth_last),
            share.of(bias), operand(out, tile.tma, tile.rows, tile.cols // 2),
            None if z is None else operand(z, tile.tma, tile.rows, tile.cols // 2),
            order.slot_of_row, order.expert_of_tile, order.first_row, share.first, height,
            share.matrices.shape[0], k, source.shape[1], width, update and update.rank, depth_last, function,
            tile.rows, tile.cols, tile.depth, tile.tma, tile.persistent, tile.group,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out


def _weight_operand(w: Tensor, tile: Tile, depth_last: bool) -> Tensor | Boxes:
    return operand(w, tile.tma, tile.cols, tile.depth) if depth_last else operand(w, tile.tma, tile.depth, tile.cols)


def _grid(like: Tensor, tile: Tile, height: int, width: int) -> tuple[int]:
    tiles = height // tile.rows * ceil_div(width, tile.cols)
    if not tile.persistent:
        return (tiles,)
    return (min(tiles, max(gpu_of(like).processors, ceil_div(tiles, tile.run) if tile.run > 1 else 0)),)
