"""Sorted rows times their expert's matrix, as in `experts.products`, and the activation's backward on the way out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.combine import sum_terms
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper import finish, queues, ring
from moepatch.cuda.hopper.program import run
from moepatch.cuda.hopper.ring import BOX, Matrix
from moepatch.cuda.launch import launch


@gluon.jit
def _planner(
    to_multipliers, to_copier, to_gatherer, slot_of_row, expert_of_tile, first_row, E,
    K: gl.constexpr, WIDTH: gl.constexpr, STEPS: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    ACROSS: gl.constexpr = WIDTH // (4 * BOX)
    tile, tiles, sent = gl.program_id(0), gl.load(first_row + E) // (2 * BOX) * ACROSS, 0
    while tile < tiles:
        row, col = tile // ACROSS * (2 * BOX), tile % ACROSS * (2 * BOX if GATED else 4 * BOX)
        expert, lower = gl.load(expert_of_tile + tile // ACROSS), gl.load(slot_of_row + row + BOX)
        if K is not None:
            queues.send(to_gatherer, sent, (STEPS,), slot_of_row + row)
        queues.send(to_copier, sent, (STEPS, expert, row, col))
        queues.send(to_multipliers, sent, (STEPS, 1 + (lower >= 0), row, col))
        sent += 1
        queues.wait_for_room(to_copier, sent)  # drawn sooner, tiles that share weights would run far apart in time
        tile = queues.draw(first_row + E + 1, tiles)
    if K is not None:
        queues.send_end(to_gatherer, sent)
    queues.send_end(to_copier, sent)
    queues.send_end(to_multipliers, sent)


@gluon.jit
def _copy_all(
    stages, count, rows, w, expert, row, col,
    DEPTH: gl.constexpr, WIDTH: gl.constexpr, DEPTH_LAST: gl.constexpr, GATED: gl.constexpr, SIDE_BY_SIDE: gl.constexpr,
):  # fmt: skip
    """SIDE_BY_SIDE says that `w` is described as in `_factor`."""
    APART: gl.constexpr = WIDTH // 2 if GATED else 2 * BOX
    for k in range(0, DEPTH, BOX):
        if DEPTH_LAST:
            n = expert * WIDTH + col
            ring.copy(stages, count, w, (n, k), (n + APART, k), rows, (row, k))
        elif SIDE_BY_SIDE:
            n = expert * (DEPTH * WIDTH) + col
            ring.copy(stages, count, w, (k, n), (k, n + APART), rows, (row, k))
        else:
            m = expert * DEPTH + k
            ring.copy(stages, count, w, (m, col), (m, col + APART), rows, (row, k))
        count += 1
    return count


@gluon.jit
def _copier(
    stages, queue, source, w, narrow, factor, K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr,
    RANK: gl.constexpr, DEPTH_LAST: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    count, tiles = 0, 1
    steps, expert, row, col = queues.take(queue, 0, 4)
    while steps > 0:
        count = _copy_all(
            stages, count, source if K is None else None, w, expert, row, col, DEPTH, WIDTH, DEPTH_LAST, GATED, False
        )
        if RANK > 0:
            # Past the rank both operands read as zeros.
            count = _copy_all(
                stages, count, narrow, factor, expert, row, col, RANK, WIDTH, DEPTH_LAST, GATED, RANK % BOX != 0
            )
        steps, expert, row, col = queues.take(queue, tiles, 4)
        tiles += 1


@gluon.jit
def _gatherer(stages, queue, source, K: gl.constexpr, DEPTH: gl.constexpr, RANK: gl.constexpr):
    count, tiles = 0, 0
    while queues.read(queue, tiles, 1)[0] > 0:
        for k in range(DEPTH // BOX):
            upper = ring.token_box(source, queues.slots_of(queue, tiles, 0), k, K, DEPTH)
            stage = ring.wait_empty(stages, count)
            ring.gather(stages, stage, 0, *upper)
            ring.gather(stages, stage, 1, *ring.token_box(source, queues.slots_of(queue, tiles, 1), k, K, DEPTH))
            ring.end_gathers(stages, stage)
            count += 1
        for _ in range(0, RANK, BOX):
            ring.end_gathers(stages, ring.wait_empty(stages, count))
            count += 1
        queues.discard(queue, tiles)
        tiles += 1


@gluon.jit(do_not_specialize=["height", "E"])
def _rows_kernel(
    source, w, narrow, factor, slot_of_row, expert_of_tile, first_row,
    out, z, dz, scores, d_score_terms, height, E,
    K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr, RANK: gl.constexpr,
    DEPTH_LAST: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    """With GATED it is the up projection, and with `dz` the backward of the down projection."""
    STEPS: gl.constexpr = (DEPTH + RANK + BOX - 1) // BOX
    then: gl.constexpr = finish.activation if GATED else finish.store if dz is None else finish.activation_grad
    run(
        w.dtype, _planner, (slot_of_row, expert_of_tile, first_row, E, K, WIDTH, STEPS, GATED),
        _copier, (source, w, narrow, factor, K, DEPTH, WIDTH, RANK, DEPTH_LAST, GATED),
        None if K is None else _gatherer, (source, K, DEPTH, RANK),
        then, (out, z, height, dz, scores, d_score_terms, slot_of_row, WIDTH),
        2 if GATED else 4, 4 if GATED else 1 if dz is None else 8, STEPS, (True, DEPTH_LAST, K is not None),
    )  # fmt: skip


def _factor(update: Update, depth_last: bool) -> Matrix:
    """A box is 64 ranks deep. Past an expert's own it must read zeros, and not the next expert's, which may be NaN.

    So [E, R, width] is described as R overlapping rows, in which expert e starts at column e * R * width.
    """
    if depth_last:
        return Matrix(update.factor, 2, 1)
    matrix = Matrix(update.factor, 1, 2)
    if update.rank % BOX.value:
        matrix.shape = [update.rank, update.factor.numel() - (update.rank - 1) * update.factor.shape[2]]
    return matrix


def _launch(
    source: Tensor, w: Tensor, order: Order, update: Update | None, targets: tuple[Any, ...],
    k: int | None, depth_last: bool, gated: bool,
) -> None:  # fmt: skip
    height, width = order.slot_of_row.numel(), w.shape[1 if depth_last else 2]
    half = (2, 1) if depth_last else (1, 2)
    launch(
        _rows_kernel, (min(gpu_of(w).processors, height // 128 * (width // 256)),),
        source if k else Matrix(source, 2), Matrix(w, *half),
        update and Matrix(update.narrow, 2), update and _factor(update, depth_last),
        order.slot_of_row, order.expert_of_tile, order.first_row, *targets, height,
        w.shape[0], k, source.shape[1], width, update.rank if update else 0, depth_last, gated,
    )  # fmt: skip


def project_up(
    x: Tensor, w: Tensor, z: Tensor | None, order: Order, k: int, depth_last: bool, update: Update | None
) -> Tensor:
    a = x.new_empty((order.slot_of_row.numel(), w.shape[1 if depth_last else 2] // 2))
    _launch(x, w, order, update, (Matrix(a), None if z is None else Matrix(z), None, None, None), k, depth_last, True)
    return a


def multiply_rows(
    source: Tensor, w: Tensor, order: Order, depth_last: bool, update: Update | None, k: int | None = None
) -> Tensor:
    """`source` is [rows, depth]; or, given the number of choices `k`, it is [T, depth] and is gathered on the way."""
    out = source.new_empty((order.slot_of_row.numel(), w.shape[1 if depth_last else 2]))
    _launch(source, w, order, update, (Matrix(out), None, None, None, None), k, depth_last, False)
    return out


def back_through_activation(
    d_out: Tensor, w: Tensor, z: Tensor, scores: Tensor, order: Order, depth_last: bool, update: Update | None,
    keep_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """dz [rows, 2I], the scores' gradient and, with `keep_activation`, the activation [rows, I]."""
    _, height, width = z.shape
    dz, weighted = z.new_empty((height, 2 * width)), z.new_empty((height, width)) if keep_activation else None
    terms = z.new_empty((width // 256, height), dtype=torch.float32)
    targets = None if weighted is None else Matrix(weighted), Matrix(z), Matrix(dz), scores, terms
    _launch(d_out, w, order, update, targets, scores.shape[1], depth_last, False)
    return dz, sum_terms(terms, order, scores), weighted
