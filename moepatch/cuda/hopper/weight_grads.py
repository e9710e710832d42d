"""Gradients of the expert matrices, as in `experts.weight_grads`: gathered tokens, transposed, times sorted rows."""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper import finish, ring
from moepatch.cuda.hopper.multiply import run
from moepatch.cuda.hopper.ring import BOX, Matrix
from moepatch.cuda.launch import launch


@gluon.jit
def _loader(
    stages, sorted_rows, tokens, slot_of_row, first_row, counts, tickets, E,
    K: gl.constexpr, WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    DOWN: gl.constexpr = H // (2 * BOX)
    ACROSS: gl.constexpr = WIDTH // (4 * BOX)
    tile, stage, lap = gl.program_id(0), 0, 0
    while tile < E * DOWN * ACROSS:
        expert, m, n = tile // (DOWN * ACROSS), tile % DOWN * (2 * BOX), tile // DOWN % ACROSS * (4 * BOX)
        count, row = gl.load(counts + expert), gl.load(first_row + expert)
        following = ring.tokens_of(slot_of_row, row, K, count > 0)
        # An idle expert takes one step over rows outside the matrix, which read as zeros.
        steps, row = gl.maximum((count + BOX - 1) // BOX, 1), gl.where(count > 0, row, -BOX)
        if HIDDEN_FIRST:
            ring.post(stages, stage, lap, expert * H + m, n, 2, steps)
        else:
            ring.post(stages, stage, lap, m, expert * WIDTH + n, 2, steps)
        for left in range(steps, 0, -1):
            chosen, following = following, ring.tokens_of(slot_of_row, row + BOX, K, left > 1)
            ring.wait_empty(stages, stage, lap)
            ring.expect(stages, stage, 4)
            for box in gl.static_range(4):
                ring.load_shared(stages, stage, box, sorted_rows, row, n + box * BOX)
            for group in gl.static_range(2):
                ring.gather_own(stages, stage, group, tokens, chosen, m + group * BOX, H)
            ring.end_gathers(stages, stage)
            stage, lap = ring.advance(stage, lap)
            row += BOX
        tile = ring.next_tile(tickets)
    ring.post_end(stages, stage, lap, True)


@gluon.jit(do_not_specialize=["E"])
def _sums_kernel(
    sorted_rows, tokens, out, slot_of_row, first_row, counts, tickets, E,
    K: gl.constexpr, WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    run(
        ring.new_ring(out.dtype, True), _loader,
        (sorted_rows, tokens, slot_of_row, first_row, counts, tickets, E, K, WIDTH, H, HIDDEN_FIRST),
        finish.store if HIDDEN_FIRST else finish.store_transposed, (out,), 4, False, False,
    )  # fmt: skip


def matrix_grad(sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, hidden_first: bool) -> Tensor:
    width, hidden, count = sorted_rows.shape[1], tokens.shape[1], order.counts.numel()
    out = tokens.new_empty((count, hidden, width) if hidden_first else (count, width, hidden))
    launch(
        _sums_kernel, (min(gpu_of(out).processors, out.numel() // (128 * 256)),),
        Matrix(sorted_rows), tokens, Matrix(out), order.slot_of_row, order.first_row, order.counts,
        order.counts.new_zeros(1), count, k, width, hidden, hidden_first,
    )  # fmt: skip
    return out
