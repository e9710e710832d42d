"""Gradients of the expert matrices, as in `experts.weight_grads`: gathered tokens, transposed, times sorted rows."""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper import finish, queues, ring
from moepatch.cuda.hopper.program import run
from moepatch.cuda.hopper.ring import BOX, Matrix
from moepatch.cuda.launch import launch


@gluon.jit
def _planner(
    to_multipliers, to_copier, to_gatherer, slot_of_row, first_row, counts, E,
    WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    DOWN: gl.constexpr = H // (2 * BOX)
    ACROSS: gl.constexpr = WIDTH // (4 * BOX)
    tile, tiles, sent, pairs = gl.program_id(0), E * DOWN * ACROSS, 0, 0
    while tile < tiles:
        expert, m, n = tile // (DOWN * ACROSS), tile % DOWN * (2 * BOX), tile // DOWN % ACROSS * (4 * BOX)
        count, row = gl.load(counts + expert), gl.load(first_row + expert)
        # An idle expert takes one step, over rows outside the matrix and no tokens. Both read as zeros.
        steps = gl.maximum((count + BOX - 1) // BOX, 1)
        queues.send(to_copier, sent, (steps, gl.where(count > 0, row, -BOX), n))
        if HIDDEN_FIRST:
            queues.send(to_multipliers, sent, (steps, 2, expert * H + m, n))
        else:
            queues.send(to_multipliers, sent, (steps, 2, m, expert * WIDTH + n))
        for step in range(0, steps, 2):
            queues.send(
                to_gatherer, pairs, (gl.minimum(steps - step, 2), m // BOX, count), slot_of_row + row + step * BOX
            )
            pairs += 1
        sent += 1
        queues.wait_for_room(to_copier, sent)
        tile = queues.draw(first_row + E + 1, tiles)
    queues.send_end(to_gatherer, pairs)
    queues.send_end(to_copier, sent)
    queues.send_end(to_multipliers, sent)


@gluon.jit
def _copier(stages, queue, sorted_rows):
    count, tiles = 0, 1
    steps, row, n = queues.take(queue, 0, 3)
    while steps > 0:
        for _ in range(steps):
            ring.copy(stages, count, sorted_rows, (row, n), (row, n + 2 * BOX))
            count, row = count + 1, row + BOX
        steps, row, n = queues.take(queue, tiles, 3)
        tiles += 1


@gluon.jit
def _gatherer(stages, queue, source, K: gl.constexpr, H: gl.constexpr):
    """The slots come from the planner, because a load of its own would wait behind the rows that it has asked for."""
    count, pairs = 0, 0
    steps, m, rows = queues.read(queue, 0, 3)
    while steps > 0:
        for box in range(steps):
            pointers, real = ring.token_box(source, queues.slots_of(queue, pairs, box), m, K, H)
            real &= rows > 0
            stage = ring.wait_empty(stages, count)
            for group in gl.static_range(2):
                ring.gather(stages, stage, group, pointers + group * BOX, real)
            ring.end_gathers(stages, stage)
            count += 1
        queues.discard(queue, pairs)
        pairs += 1
        steps, m, rows = queues.read(queue, pairs, 3)


@gluon.jit(do_not_specialize=["E"])
def _sums_kernel(
    sorted_rows, tokens, out, slot_of_row, first_row, counts, E,
    K: gl.constexpr, WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    run(
        out.dtype, _planner, (slot_of_row, first_row, counts, E, WIDTH, H, HIDDEN_FIRST),
        _copier, (sorted_rows,), _gatherer, (tokens, K, H),
        finish.store if HIDDEN_FIRST else finish.store_transposed, (out,), 4, 1, None, (False, False, True),
    )  # fmt: skip


def matrix_grad(sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, hidden_first: bool) -> Tensor:
    width, hidden, count = sorted_rows.shape[1], tokens.shape[1], order.counts.numel()
    out = tokens.new_empty((count, hidden, width) if hidden_first else (count, width, hidden))
    launch(
        _sums_kernel, (min(gpu_of(out).processors, out.numel() // (128 * 256)),),
        Matrix(sorted_rows, 1, 2), tokens, Matrix(out), order.slot_of_row, order.first_row, order.counts,
        count, k, width, hidden, hidden_first,
    )  # fmt: skip
    return out
