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
from moepatch.cuda.hopper import finish, ring
from moepatch.cuda.hopper.multiply import run
from moepatch.cuda.hopper.ring import BOX, Matrix
from moepatch.cuda.launch import launch


@gluon.jit
def _load_matrix(
    stages, stage, w, expert, col, k, DEPTH: gl.constexpr, WIDTH: gl.constexpr, DEPTH_LAST: gl.constexpr,
    GATED: gl.constexpr,
):  # fmt: skip
    for box in gl.static_range(4):
        n = col + (box % 2 * (WIDTH // 2) + box // 2 * BOX if GATED else box * BOX)
        if DEPTH_LAST:
            ring.load_shared(stages, stage, box, w, expert * WIDTH + n, k)
        else:
            ring.load_shared(stages, stage, box, w, expert * DEPTH + k, n)


@gluon.jit
def _loader(
    stages, source, w, narrow, factor, slot_of_row, expert_of_tile, first_row, tickets, E,
    K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr, RANK: gl.constexpr,
    DEPTH_LAST: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    ACROSS: gl.constexpr = WIDTH // (4 * BOX)
    tile, tiles, stage, lap = gl.program_id(0), gl.load(first_row + E) // (2 * BOX) * ACROSS, 0, 0
    while tile < tiles:
        row, col = tile // ACROSS * (2 * BOX), tile % ACROSS * (2 * BOX if GATED else 4 * BOX)
        expert, groups = gl.load(expert_of_tile + tile // ACROSS), 1 + (gl.load(slot_of_row + row + BOX) >= 0)
        if K is not None:
            upper, lower = ring.tokens_of(slot_of_row, row, K), ring.tokens_of(slot_of_row, row + BOX, K)
        ring.post(stages, stage, lap, row, col, groups, (DEPTH + RANK + BOX - 1) // BOX)
        for k in range(0, DEPTH, BOX):
            ring.wait_empty(stages, stage, lap)
            if K is None:
                ring.load_own(stages, stage, source, row, k, groups)
            else:
                ring.expect(stages, stage, 4)
            _load_matrix(stages, stage, w, expert, col, k, DEPTH, WIDTH, DEPTH_LAST, GATED)
            if K is not None:
                ring.gather_own(stages, stage, 0, source, upper, k, DEPTH)
                if groups == 2:
                    ring.gather_own(stages, stage, 1, source, lower, k, DEPTH)
                ring.end_gathers(stages, stage)
            stage, lap = ring.advance(stage, lap)
        if RANK > 0:
            # Past the rank the narrow rows read as zeros, which cancels any of the next expert's factor in a box.
            for k in range(0, RANK, BOX):
                ring.wait_empty(stages, stage, lap)
                ring.load_own(stages, stage, narrow, row, k, groups)
                _load_matrix(stages, stage, factor, expert, col, k, RANK, WIDTH, DEPTH_LAST, GATED)
                if K is not None:
                    ring.end_gathers(stages, stage)
                stage, lap = ring.advance(stage, lap)
        tile = ring.next_tile(tickets)
    ring.post_end(stages, stage, lap, K is not None)


@gluon.jit(do_not_specialize=["height", "E"])
def _rows_kernel(
    source, w, narrow, factor, slot_of_row, expert_of_tile, first_row, tickets,
    out, z, dz, scores, d_score_terms, height, E,
    K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr, RANK: gl.constexpr,
    DEPTH_LAST: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    """With GATED it is the up projection, and with `dz` the backward of the down projection."""
    then: gl.constexpr = finish.activation if GATED else finish.store if dz is None else finish.activation_grad
    run(
        ring.new_ring(w.dtype, K is not None), _loader,
        (
            source, w, narrow, factor, slot_of_row, expert_of_tile, first_row, tickets,
            E, K, DEPTH, WIDTH, RANK, DEPTH_LAST, GATED,
        ),
        then, (out, z, height, dz, scores, d_score_terms, slot_of_row, WIDTH),
        4 if dz is None else 24, True, DEPTH_LAST,
    )  # fmt: skip


def _launch(
    source: Tensor, w: Tensor, order: Order, update: Update | None, targets: tuple[Any, ...],
    k: int | None, depth_last: bool, gated: bool,
) -> None:  # fmt: skip
    height, width = order.slot_of_row.numel(), w.shape[1 if depth_last else 2]
    launch(
        _rows_kernel, (min(gpu_of(w).processors, height // 128 * (width // 256)),),
        source if k else Matrix(source), Matrix(w), update and Matrix(update.narrow), update and Matrix(update.factor),
        order.slot_of_row, order.expert_of_tile, order.first_row, order.counts.new_zeros(1), *targets, height,
        w.shape[0], k, source.shape[1], width, update.rank if update else 0, depth_last, gated,
    )  # fmt: skip


def project_up(
    x: Tensor, w: Tensor, z: Tensor | None, order: Order, k: int, depth_last: bool, update: Update | None
) -> Tensor:
    a = x.new_empty((order.slot_of_row.numel(), w.shape[1 if depth_last else 2] // 2))
    _launch(x, w, order, update, (Matrix(a), None if z is None else Matrix(z), None, None, None), k, depth_last, True)
    return a


def multiply_rows(source: Tensor, w: Tensor, order: Order, depth_last: bool, update: Update | None) -> Tensor:
    out = source.new_empty((order.slot_of_row.numel(), w.shape[1 if depth_last else 2]))
    _launch(source, w, order, update, (Matrix(out), None, None, None, None), None, depth_last, False)
    return out


def back_through_activation(
    d_out: Tensor, w: Tensor, z: Tensor, scores: Tensor, order: Order, depth_last: bool, update: Update | None,
    keep_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """dz [rows, 2I], the scores' gradient and, with `keep_activation`, score * activation [rows, I]."""
    _, height, width = z.shape
    dz, weighted = z.new_empty((height, 2 * width)), z.new_empty((height, width)) if keep_activation else None
    terms = z.new_empty((width // 256, height), dtype=torch.float32)
    targets = None if weighted is None else Matrix(weighted), Matrix(z), Matrix(dz), scores, terms
    _launch(d_out, w, order, update, targets, scores.shape[1], depth_last, False)
    return dz, sum_terms(terms, order, scores), weighted
