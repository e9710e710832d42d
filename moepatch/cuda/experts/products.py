"""Sorted rows times their expert's matrix: the up projection with its activation, and the three plain products."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.activation import activate
from moepatch.cuda.experts.blocks import gather_tile, halves, load_tile, multiply_add, operand, store_tile, token_rows
from moepatch.cuda.experts.low_rank import Update, add_update, update_arguments
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import Boxes, ceil_div, launch
from moepatch.cuda.tiles import Tile
from moepatch.ops import Clamp


@triton.jit
def _weight_tile(
    w, expert, k, col, DEPTH: tl.constexpr, WIDTH: tl.constexpr, BK: tl.constexpr, BN: tl.constexpr,
    DEPTH_LAST: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A [BK, BN] tile of one expert's matrix, stored as [WIDTH, DEPTH] if DEPTH_LAST and else as [DEPTH, WIDTH]."""
    if DEPTH_LAST:
        tile = load_tile(w, expert, col, k, WIDTH, DEPTH, BN, BK, TMA).T
    else:
        tile = load_tile(w, expert, k, col, DEPTH, WIDTH, BK, BN, TMA)
    return tile


@triton.jit
def _gate_and_up_columns(col, I: tl.constexpr, BN: tl.constexpr):
    """[1, BN]: gate columns from `col` on, then the matching up columns; and which of them exist."""
    lanes = tl.arange(0, BN)[None, :]
    within = col + lanes % (BN // 2)
    return lanes // (BN // 2) * I + within, within < I


@triton.jit
def _gate_and_up_tile(
    w, expert, k, col, H: tl.constexpr, I: tl.constexpr, BK: tl.constexpr, BN: tl.constexpr, DEPTH_LAST: tl.constexpr
):
    """[BK, BN] of gate and up. One wide product is much faster than two narrow ones."""
    depths = k + tl.arange(0, BK)[:, None]
    cols, inside = _gate_and_up_columns(col, I, BN)
    offsets = cols * H + depths if DEPTH_LAST else depths * (2 * I) + cols
    matrix = w + expert.to(tl.int64) * (2 * I * H)
    if H % BK == 0 and I % (BN // 2) == 0:
        tile = tl.load(matrix + offsets)
    else:
        tile = tl.load(matrix + offsets, mask=(depths < H) & inside, other=0.0)
    return tile


@triton.jit
def _add_bias(tile, bias, col, WIDTH: tl.constexpr):
    cols = col + tl.arange(0, tile.shape[1])
    return tile + tl.load(bias + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["height"])
def _up_kernel(
    x, w, bias, a_out, z_out, slot_of_row, expert_of_tile, first_row, height, narrow, factor,
    RANK: tl.constexpr, E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, I: tl.constexpr,
    DEPTH_LAST: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = BN // 2
    ACROSS: tl.constexpr = (I + HALF - 1) // HALF
    finished = tl.program_id(0) - tl.num_programs(0)
    tiles = tl.load(first_row + E) // BM * ACROSS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        expert, col = tl.load(expert_of_tile + tile // ACROSS), tile % ACROSS * HALF
        starts, real = token_rows(x, tl.load(slot_of_row + tile // ACROSS * BM + tl.arange(0, BM)), H, K)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, H, BK):
            rows = gather_tile(starts, real, k, H, BK)
            if INTERLEAVED:
                both = _weight_tile(w, expert, k, 2 * col, H, 2 * I, BK, BN, DEPTH_LAST, TMA)
            elif TMA and DEPTH_LAST:
                both = w.load([2 * expert, col, k]).reshape(BN, BK).T
            else:
                both = _gate_and_up_tile(w, expert, k, col, H, I, BK, BN, DEPTH_LAST)
            acc = multiply_add(rows, both, acc)

        # A counter of its own keeps the stores from tying down the loads, which run ahead into the next tile.
        finished += tl.num_programs(0)
        row, col = finished // ACROSS * BM, finished % ACROSS * HALF
        if RANK > 0:
            if INTERLEAVED:
                cols = 2 * col + tl.arange(0, BN)[None, :]
                inside = cols < 2 * I
            else:
                cols, inside = _gate_and_up_columns(col, I, BN)
            owner = tl.load(expert_of_tile + finished // ACROSS)
            acc = add_update(acc, narrow, factor, row, owner, cols, inside, 2 * I, RANK)
        if bias is not None:
            biases = bias + tl.load(expert_of_tile + finished // ACROSS) * (2 * I)
        if INTERLEAVED:
            if bias is not None:
                acc = _add_bias(acc, biases, 2 * col, 2 * I)
            gate, up = acc.reshape(BM, HALF, 2).split()
        else:
            gate, up = halves(acc)
            if bias is not None:
                gate, up = _add_bias(gate, biases, col, I), _add_bias(up, biases + I, col, I)
        # The activation sees what the backward pass will see, whether or not that is stored.
        gate, up = gate.to(x.dtype.element_ty), up.to(x.dtype.element_ty)
        if z_out is not None:
            store_tile(z_out, 0, row, col, gate, height, I, TMA)
            store_tile(z_out, 1, row, col, up, height, I, TMA)
        a, _by_gate, _by_up = activate(gate.to(tl.float32), up.to(tl.float32), ALPHA, LIMIT)
        store_tile(a_out, 0, row, col, a, height, I, TMA)


@triton.jit(do_not_specialize=["height"])
def _product_kernel(
    source, w, bias, out, slot_of_row, expert_of_tile, first_row, height, narrow, factor, RANK: tl.constexpr,
    E: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTH_LAST: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    finished = tl.program_id(0) - tl.num_programs(0)
    tiles = tl.load(first_row + E) // BM * ACROSS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        expert, row, col = tl.load(expert_of_tile + tile // ACROSS), tile // ACROSS * BM, tile % ACROSS * BN
        if K is not None:
            starts, real = token_rows(source, tl.load(slot_of_row + row + tl.arange(0, BM)), DEPTH, K)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, DEPTH, BK):
            if K is not None:
                rows = gather_tile(starts, real, k, DEPTH, BK)
            else:
                rows = load_tile(source, 0, row, k, height, DEPTH, BM, BK, TMA)
            acc = multiply_add(rows, _weight_tile(w, expert, k, col, DEPTH, WIDTH, BK, BN, DEPTH_LAST, TMA), acc)

        finished += tl.num_programs(0)
        row, col = finished // ACROSS * BM, finished % ACROSS * BN
        if RANK > 0:
            cols, owner = col + tl.arange(0, BN)[None, :], tl.load(expert_of_tile + finished // ACROSS)
            acc = add_update(acc, narrow, factor, row, owner, cols, cols < WIDTH, WIDTH, RANK)
        if bias is not None:
            acc = _add_bias(acc, bias + tl.load(expert_of_tile + finished // ACROSS) * WIDTH, col, WIDTH)
        # Two stores need half the shared memory of one.
        left, right = halves(acc)
        store_tile(out, 0, row, col, left, height, WIDTH, TMA)
        store_tile(out, 0, row, col + BN // 2, right, height, WIDTH, TMA)


def project_up(
    x: Tensor, w: Tensor, bias: Tensor | None, z: Tensor | None, order: Order, tile: Tile,
    *, k: int, depth_last: bool, interleaved: bool, clamp: Clamp | None, update: Update | None = None,
) -> Tensor:  # fmt: skip
    """Gather x [T, H] into sorted rows and give their activations [rows, I]. Gate and up go to z [2, rows, I]."""
    count, hidden, height = w.shape[0], x.shape[1], order.slot_of_row.numel()
    width, half = w.shape[1 if depth_last else 2] // 2, tile.cols // 2
    a = x.new_empty((height, width))
    if interleaved:
        matrix = _weight_operand(w, tile, tile.cols, depth_last)
    elif tile.tma and depth_last:
        # Seen as [2E, I, H], one box holds matching gate and up rows.
        matrix = Boxes(w, [2 * count, width, hidden], [width * hidden, hidden, 1], [2, half, tile.depth])
    else:
        matrix = w
    launch(
        _up_kernel, _grid(x, tile, height, 2 * width),
        x, matrix, bias, operand(a, tile.tma, tile.rows, half),
        None if z is None else operand(z, tile.tma, tile.rows, half),
        order.slot_of_row, order.expert_of_tile, order.first_row, height, *update_arguments(update),
        count, k, hidden, width, depth_last, interleaved, *(clamp or (None, None)),
        tile.rows, tile.cols, tile.depth, tile.tma, tile.persistent, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return a


def multiply_rows(
    source: Tensor, w: Tensor, order: Order, tile: Tile, *, depth_last: bool, k: int | None = None,
    bias: Tensor | None = None, update: Update | None = None,
) -> Tensor:  # fmt: skip
    """Each sorted row times its expert's matrix: w is [E, width, depth] if `depth_last`, else [E, depth, width].

    `source` is [rows, depth]; or, given the number of choices `k`, it is [T, depth] and is gathered on the way.
    """
    height, width = order.slot_of_row.numel(), w.shape[1 if depth_last else 2]
    out = source.new_empty((height, width))
    launch(
        _product_kernel, _grid(source, tile, height, width),
        source if k else operand(source, tile.tma, tile.rows, tile.depth),
        _weight_operand(w, tile, tile.cols, depth_last), bias, operand(out, tile.tma, tile.rows, tile.cols // 2),
        order.slot_of_row, order.expert_of_tile, order.first_row, height, *update_arguments(update),
        w.shape[0], k, source.shape[1], width, depth_last,
        tile.rows, tile.cols, tile.depth, tile.tma, tile.persistent, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _weight_operand(w: Tensor, tile: Tile, cols: int, depth_last: bool) -> Tensor | Boxes:
    return operand(w, tile.tma, cols, tile.depth) if depth_last else operand(w, tile.tma, tile.depth, cols)


def _grid(like: Tensor, tile: Tile, height: int, width: int) -> tuple[int]:
    tiles = height // tile.rows * ceil_div(width, tile.cols)
    return (min(tiles, gpu_of(like).processors) if tile.persistent else tiles,)
