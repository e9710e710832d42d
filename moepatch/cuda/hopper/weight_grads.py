"""Gradients of the expert matrices, as in `experts.weight_grads`: gathered tokens, transposed, times sorted rows.

The depth of this product is an expert's rows, so the number of steps differs from expert to expert. In each step A is
128 of the H columns of 64 gathered tokens, and B is 256 columns of the matching 64 sorted rows. One program sums a
whole tile, so no sum needs an atomic.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper import epilogues, pairs, pipeline, queues
from moepatch.cuda.hopper.boxes import BOX, FP32_LAYOUT, TILE_COLS, TILE_ROWS, TmaArray, TmaMatrix
from moepatch.cuda.hopper.epilogues import STORE, STORE_FP32, EpilogueTensors
from moepatch.cuda.hopper.pipeline import Operands, is_wide, narrow_columns
from moepatch.cuda.hopper.program import run
from moepatch.cuda.hopper.queues import EXPERT_SHIFT, NARROW
from moepatch.cuda.launch import ceil_div, launch

_GROUP = gl.constexpr(8)
"""Pairs of tiles. Those that run at one time then make a square, which reads the least from memory."""


@gluon.jit
def _scheduler(
    team, to_consumers, to_tma, to_gather, slot_of_row, first_row, counts, E,
    WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    """Tiles are numbered expert by expert, and within its [H, WIDTH] as in `pairs.place_in_expert`."""
    DOWN: gl.constexpr = (H + TILE_ROWS - 1) // TILE_ROWS
    ACROSS: gl.constexpr = (WIDTH + TILE_COLS - 1) // TILE_COLS
    per_expert = DOWN * ACROSS + team.paired >> team.paired
    counter, claims, sent, sent_to_gather = first_row + E + 1, E * per_expert, 0, 0
    claimed = pairs.next_claim(team, counter, claims, sent)
    while claimed < claims:
        expert = claimed // per_expert
        tile, partners, present = pairs.own_and_partners(team, claimed - expert * per_expert, DOWN * ACROSS)
        down, across = pairs.place_in_expert(tile, H // TILE_ROWS, ACROSS, _GROUP)
        hidden, col = down * TILE_ROWS, across * TILE_COLS
        rows, row = gl.load(counts + expert), gl.load(first_row + expert)
        # An idle expert's gradient must be written too. It takes one step on zeros: B is read out of bounds, and the
        # gather producer masks all of A.
        steps = gl.maximum((rows + BOX - 1) // BOX, 1)
        duty = pairs.duty_of(team, across == pairs.place_in_expert(partners, H // TILE_ROWS, ACROSS, _GROUP)[1])
        queues.send(to_tma, sent, (steps, gl.where(rows > 0, row, -BOX), col, duty))
        halves = gl.where(present, 2 if H % TILE_ROWS == 0 else 1 + (hidden + BOX < H), 0)
        halves += gl.where(is_wide(col, WIDTH, narrow_columns(WIDTH)), 0, NARROW) + (expert << EXPERT_SHIFT)
        if HIDDEN_FIRST:
            queues.send(to_consumers, sent, (steps, halves, expert * H + hidden, col))
        else:
            queues.send(to_consumers, sent, (steps, halves, hidden, expert * WIDTH + col))
        for step in range(0, steps, 2):  # A message carries 128 slots, which last for two steps.
            message = gl.minimum(steps - step, 2), hidden // BOX, rows
            queues.send(to_gather, sent_to_gather, message, slot_of_row + row + step * BOX)
            sent_to_gather += 1
        queues.wait_for_room(to_tma, sent + 1)  # As in `products`, this keeps tiles that share operands close in time.
        sent += 1
        claimed = pairs.next_claim(team, counter, claims, sent)
    queues.send_stop(to_gather, sent_to_gather, SLOT_QUEUE=True)
    queues.send_stop(to_tma, sent)
    queues.send_stop(to_consumers, sent)


@gluon.jit
def _tma_producer(stages, queue, sorted_rows, WIDTH: gl.constexpr):
    count, received = 0, 1
    steps, row, col, duty = queues.receive(queue, 0, 4)
    while steps > 0:
        wide = is_wide(col, WIDTH, narrow_columns(WIDTH))
        for _ in range(steps):
            pipeline.load_by_tma(stages, count, sorted_rows, (row, col), (row, col + TILE_COLS // 2), duty, wide)
            count, row = count + 1, row + BOX
        steps, row, col, duty = queues.receive(queue, received, 4)
        received += 1


@gluon.jit
def _gather_producer(stages, queue, tokens, K: gl.constexpr, H: gl.constexpr):
    """A message is one or two steps, the tile's first box of hidden columns, and the number of the expert's rows.

    Each step needs new slots. The scheduler loads them, since a load from here would queue behind this role's gathers.
    """
    count, received = 0, 0
    steps, box, rows = queues.peek(queue, 0, 3)
    while steps > 0:
        for step in range(steps):
            pointers, mask = pipeline.token_pointers(tokens, queues.slots_of(queue, received, step), box, K, H)
            mask &= rows > 0
            stage = pipeline.wait_empty(stages, count)
            pipeline.gather(stages, stage, 0, pointers, mask)
            if H % TILE_ROWS != 0:
                mask &= box + 1 < H // BOX
            pipeline.gather(stages, stage, 1, pointers + BOX, mask)
            pipeline.commit_gathers(stages, stage)
            count += 1
        queues.release(queue, received)
        received += 1
        steps, box, rows = queues.peek(queue, received, 3)


@gluon.jit(do_not_specialize=["E", "paired"])
def _sums_kernel(
    sorted_rows, tokens, out, totals, slot_of_row, first_row, counts, E, paired,
    K: gl.constexpr, WIDTH: gl.constexpr, H: gl.constexpr, HIDDEN_FIRST: gl.constexpr,
):  # fmt: skip
    """For each expert, the sum over its rows of the outer product of the row's token and the row.

    sorted_rows              descriptor of [rows, WIDTH]
    tokens                   pointer at [T, H]
    out                      descriptor of [E * H, WIDTH] if HIDDEN_FIRST, else of [E * WIDTH, H], in 16 bits or fp32
    totals                   pointer at [E, WIDTH], for the sum of each expert's sorted rows; or `None`
    slot_of_row to counts    pointers, as in `Order`
    """
    STEPS: gl.constexpr = None  # They differ from tile to tile.
    if out.dtype == gl.float32:
        epilogue: gl.constexpr = epilogues.store_fp32 if HIDDEN_FIRST else epilogues.store_fp32_transposed
    else:
        epilogue: gl.constexpr = epilogues.store if HIDDEN_FIRST else epilogues.store_transposed
    run(
        sorted_rows.dtype,
        Operands(a_depth_last=False, b_depth_last=False, a_gathered=True, narrow=narrow_columns(WIDTH)), paired, STEPS,
        _scheduler, (slot_of_row, first_row, counts, E, WIDTH, H, HIDDEN_FIRST),
        _tma_producer, (sorted_rows, WIDTH),
        _gather_producer, (tokens, K, H),
        epilogue, STORE_FP32 if out.dtype == gl.float32 else STORE, EpilogueTensors(out, width=WIDTH, totals=totals),
    )  # fmt: skip


def has_idle_half(hidden: int) -> bool:
    """Whether the last tiles down leave a consumer without work. It can then sum the rows, for a bias's gradient."""
    return hidden % TILE_ROWS.value != 0


def matrix_grad(
    sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, dtype: torch.dtype, hidden_first: bool,
    totals: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """From sorted rows [rows, width] and tokens [T, H]: [E, H, width] if `hidden_first`, else [E, width, H].

    `totals` [E, width] gets the sum of each expert's rows. That needs `has_idle_half`.
    """
    width, hidden, experts = sorted_rows.shape[1], tokens.shape[1], order.counts.numel()
    out = tokens.new_empty((experts, hidden, width) if hidden_first else (experts, width, hidden), dtype=dtype)
    tiles = experts * ceil_div(hidden, TILE_ROWS.value) * ceil_div(width, TILE_COLS.value)
    half_box = [BOX.value, BOX.value // 2] if hidden_first else [BOX.value // 2, BOX.value]
    target = TmaArray(out, out.shape[2], half_box, FP32_LAYOUT.value) if dtype == torch.float32 else TmaMatrix(out)
    launch(
        _sums_kernel, pairs.grid_for(gpu_of(out), tiles),
        TmaMatrix(sorted_rows, across=2), tokens, target, totals, order.slot_of_row, order.first_row, order.counts,
        experts, pairs.are_paired(order.rows_per_expert), k, width, hidden, hidden_first,
    )  # fmt: skip
    return out
