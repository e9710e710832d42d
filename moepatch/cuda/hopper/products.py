"""Sorted rows times their expert's matrix, as in `experts.products`, with the activation or its backward.

A is 128 sorted rows, which all belong to one expert, and B is 256 columns of that expert's matrix. A LoRA update adds
steps to the same sum: [rows | narrow] times [matrix ; factor].

In the launchers, `w` is [E, width, depth] if `depth_last`, and [E, depth, width] otherwise. An update's `narrow` is
[rows, rank], and its `factor` is laid out as `w`, with the rank for depth. A packed `w` goes
through the decoder, or is expanded first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.activation import constants, with_gradient_limit
from moepatch.cuda.device import gpu_of
from moepatch.cuda.expand import Share, shares_of, size_of
from moepatch.cuda.experts.activation import bias_term
from moepatch.cuda.experts.combine import sum_terms
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper import activation, activation_backward, decoder, epilogues, packed, pairs, pipeline, queues
from moepatch.cuda.hopper.boxes import BOX, TILE_COLS, TILE_ROWS, TmaMatrix
from moepatch.cuda.hopper.epilogues import STORE, EpilogueTensors
from moepatch.cuda.hopper.pipeline import Operands, is_wide, narrow_columns
from moepatch.cuda.hopper.program import run
from moepatch.cuda.hopper.queues import DUTY_SHIFT, EXPERT_SHIFT, NARROW
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import row_group
from moepatch.ops.experts import ExpertsSpec
from moepatch.ops.packed import Packed


@gluon.jit
def _place(tile, before, expert_of_tile, first_row, counts, ACROSS: gl.constexpr, GROUP: gl.constexpr):
    """A tile's expert, first row and first column. Tiles are numbered expert by expert, after `before` rows of them."""
    expert = gl.load(expert_of_tile + before + tile // ACROSS)
    top, rows = gl.load(first_row + expert), gl.load(counts + expert)
    start, count = (top // TILE_ROWS - before) * ACROSS, (rows + TILE_ROWS - 1) // TILE_ROWS * ACROSS
    # A claim starts at an even tile. So an expert that starts at an odd one has its last tile first.
    within = tile - start - (start & 1)
    down, across = pairs.place_in_expert(gl.where(within < 0, count - 1, within), (rows + BOX - 1) >> 7, ACROSS, GROUP)
    return expert, top + down * TILE_ROWS, across * TILE_COLS


@gluon.jit
def _scheduler(
    team, to_consumers, to_tma, to_gather, slot_of_row, expert_of_tile, first_row, counts, E, first, count,
    K: gl.constexpr, WIDTH: gl.constexpr, STEPS: gl.constexpr, GATED: gl.constexpr, HALVES: gl.constexpr,
    GROUP: gl.constexpr, BIASED: gl.constexpr, NARROW_COLS: gl.constexpr,
):  # fmt: skip
    """`first_row[E]` is the number of rows in use, and the counter follows it."""
    ACROSS: gl.constexpr = (WIDTH + TILE_COLS - 1) // TILE_COLS
    if first is None:
        before, end = 0, gl.load(first_row + E)
    else:
        before, end = gl.load(first_row + first) // TILE_ROWS, gl.load(first_row + first + count)
    tiles = (end // TILE_ROWS - before) * ACROSS
    counter, claims, sent = first_row + E + 1, tiles + team.paired >> team.paired, 0
    claimed = pairs.next_claim(team, counter, claims, sent)
    while claimed < claims:
        own, partners, present = pairs.own_and_partners(team, claimed, tiles)
        expert, row, col = _place(own, before, expert_of_tile, first_row, counts, ACROSS, GROUP)
        their_expert, _, their_col = _place(partners, before, expert_of_tile, first_row, counts, ACROSS, GROUP)
        duty = pairs.duty_of(team, (expert == their_expert) & (col == their_col))
        # An expert's padding comes last, so the lower half has real rows exactly if its first row has a slot.
        lower_slot = gl.load(slot_of_row + row + BOX)
        halves = gl.where(present, 1 + (lower_slot >= 0), 0) + gl.where(is_wide(col, WIDTH, NARROW_COLS), 0, NARROW)
        halves += duty << DUTY_SHIFT
        if BIASED:
            halves += expert << EXPERT_SHIFT  # The biases are those of all experts, even if `w` holds a share.
        if first is not None:
            expert -= first
        if K is not None:
            queues.send(to_gather, sent, (STEPS,), slot_of_row + row)
        queues.send(to_tma, sent, (1 + duty, expert, row, col >> 1 if HALVES else col))
        # Gate and up make one column of the activation.
        queues.send(to_consumers, sent, (STEPS, halves, row, col >> 1 if GATED else col))
        # Claim no tile until the producer has started on this one. Tiles with neighbouring numbers share operands,
        # and they find them in the L2 cache only if they run at about the same time.
        queues.wait_for_room(to_tma, sent + 1)
        sent += 1
        claimed = pairs.next_claim(team, counter, claims, sent)
    if K is not None:
        queues.send_stop(to_gather, sent, SLOT_QUEUE=True)
    queues.send_stop(to_tma, sent)
    queues.send_stop(to_consumers, sent)


@gluon.jit
def _load_steps(
    stages, count, rows, w, expert, row, col, duty, wide,
    DEPTH: gl.constexpr, WIDTH: gl.constexpr, DEPTH_LAST: gl.constexpr, APART: gl.constexpr, SIDE_BY_SIDE: gl.constexpr,
):  # fmt: skip
    """Load every step of one tile of `rows` @ `w`, and return the new count. `rows` is `None` if they are gathered.

    SIDE_BY_SIDE says that the experts lie beside each other in the descriptor `w`: see `_factor_descriptor`.
    """
    for depth in range(0, DEPTH, BOX):
        if DEPTH_LAST:
            w_row = expert * WIDTH + col
            halves = (w_row, depth), (w_row + APART, depth)
        elif SIDE_BY_SIDE:
            w_col = expert * (DEPTH * WIDTH) + col
            halves = (depth, w_col), (depth, w_col + APART)
        else:
            w_row = expert * DEPTH + depth
            halves = (w_row, col), (w_row, col + APART)
        pipeline.load_by_tma(stages, count, w, *halves, duty, wide, rows, (row, depth))
        count += 1
    return count


@gluon.jit
def _load_packed_steps(
    stages, count, rows, w, expert, row, col, duty,
    DEPTH: gl.constexpr, WIDTH: gl.constexpr, DEPTH_LAST: gl.constexpr, APART: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    for depth in range(0, DEPTH, BOX):
        w_row, w_col = (expert * WIDTH + col, depth) if DEPTH_LAST else (expert * DEPTH + depth, col)
        decoder.load_packed(
            stages, count, w, expert // SHARING, w_row, w_col, duty, DEPTH_LAST, APART, rows, (row, depth)
        )
        count += 1
    return count


@gluon.jit
def _tma_producer(
    stages, queue, source, w, narrow, factor, K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr,
    RANK: gl.constexpr, DEPTH_LAST: gl.constexpr, HALVES: gl.constexpr, SHARING: gl.constexpr,
    NARROW_COLS: gl.constexpr,
):  # fmt: skip
    """A message starts with one more than the `pairs` duty.

    Columns past WIDTH read as zeros or as other weights. The epilogue drops what comes of them.
    """
    # B is loaded as two halves of 128 columns. With HALVES they are gate's columns and the matching ones of up.
    APART: gl.constexpr = WIDTH // 2 if HALVES else TILE_COLS // 2
    count, received = 0, 1
    word, expert, row, col = queues.receive(queue, 0, 4)
    while word > 0:
        rows = source if K is None else None
        tile = expert, row, col, word - 1, is_wide(col, WIDTH, NARROW_COLS)
        if SHARING is None:
            count = _load_steps(stages, count, rows, w[0], *tile, DEPTH, WIDTH, DEPTH_LAST, APART, False)
        else:
            count = _load_packed_steps(stages, count, rows, w, *tile[:4], DEPTH, WIDTH, DEPTH_LAST, APART, SHARING)
        if RANK > 0:
            # The rank need not fill its last box: past it, both operands are out of bounds and read as zeros.
            count = _load_steps(stages, count, narrow, factor, *tile, RANK, WIDTH, DEPTH_LAST, APART, RANK % BOX != 0)
        word, expert, row, col = queues.receive(queue, received, 4)
        received += 1


@gluon.jit
def _gather_producer(stages, queue, source, K: gl.constexpr, DEPTH: gl.constexpr, RANK: gl.constexpr):
    """A message is a tile. Its slots are read again at every step, since this role has too few registers for them."""
    count, received = 0, 0
    while queues.peek(queue, received, 1)[0] > 0:
        for box in range(DEPTH // BOX):
            pointers, mask = pipeline.token_pointers(source, queues.slots_of(queue, received, 0), box, K, DEPTH)
            stage = pipeline.wait_empty(stages, count)
            pipeline.gather(stages, stage, 0, pointers, mask)
            pointers, mask = pipeline.token_pointers(source, queues.slots_of(queue, received, 1), box, K, DEPTH)
            pipeline.gather(stages, stage, 1, pointers, mask)
            pipeline.commit_gathers(stages, stage)
            count += 1
        for _ in range(0, RANK, BOX):  # LoRA's steps come wholly by TMA, but their barriers still count on this role.
            pipeline.commit_gathers(stages, pipeline.wait_empty(stages, count))
            count += 1
        queues.release(queue, received)
        received += 1


@gluon.jit(do_not_specialize=["height", "E", "first", "count", "paired"])
def _rows_kernel(
    source, w, scales, table, narrow, factor, slot_of_row, expert_of_tile, first_row, counts,
    out, z, dz, scores, d_score_terms, bias, height, E, first, count, paired,
    K: gl.constexpr, DEPTH: gl.constexpr, WIDTH: gl.constexpr, RANK: gl.constexpr,
    DEPTH_LAST: gl.constexpr, ACTIVATION: gl.constexpr, SHARING: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """The epilogue is a plain store without an ACTIVATION. With one it is that, or its backward if there is a `dz`.

    source                      descriptor of [rows, DEPTH]; or, if K is not `None`, a pointer at [T, DEPTH] to gather
    w                           descriptor of [E * WIDTH, DEPTH] if DEPTH_LAST, else of [E * DEPTH, WIDTH]
    scales, table               with `w`, the `Descriptors` of packed weights, of which SHARING experts have one table
    narrow, factor              descriptors of the LoRA update; `None` if RANK is 0
    slot_of_row to counts       pointers, as in `Order`
    out to height               as in `EpilogueTensors`
    first, count                the `Share` of the experts that `w` holds; `None` for all
    paired                      see `pairs`
    """
    STEPS: gl.constexpr = (DEPTH + RANK + BOX - 1) // BOX
    GATED: gl.constexpr = ACTIVATION is not None and dz is None and ACTIVATION.gated
    HALVES: gl.constexpr = GATED and not ACTIVATION.interleaved
    if ACTIVATION is None:
        epilogue: gl.constexpr = epilogues.store
        SHAPE: gl.constexpr = STORE
    elif dz is not None and STEPS >= activation_backward.SLOW_STEPS:
        epilogue: gl.constexpr = activation_backward.backward_slowly
        SHAPE: gl.constexpr = activation_backward.BACKWARD_SLOWLY
    elif dz is not None:
        epilogue: gl.constexpr = activation_backward.backward
        SHAPE: gl.constexpr = activation_backward.BACKWARD
    elif GATED and ACTIVATION.limit is not None and STEPS >= 12:
        epilogue: gl.constexpr = activation.gated_slowly
        SHAPE: gl.constexpr = activation.GATED_SLOWLY
    else:
        epilogue: gl.constexpr = activation.gated if GATED else activation.ungated
        SHAPE: gl.constexpr = activation.GATED if GATED else activation.UNGATED
    BIASED: gl.constexpr = bias is not None
    BITS: gl.constexpr = 16 if scales is None else 8 if table is None else 4
    NARROW_COLS: gl.constexpr = 0 if HALVES or scales is not None else narrow_columns(WIDTH)
    run(
        out.dtype if dz is None else dz.dtype,
        Operands(a_depth_last=True, b_depth_last=DEPTH_LAST, a_gathered=K is not None, b_bits=BITS, narrow=NARROW_COLS),
        paired, STEPS,
        _scheduler,
        (slot_of_row, expert_of_tile, first_row, counts, E, first, count,
         K, WIDTH, STEPS, GATED, HALVES, GROUP, BIASED, NARROW_COLS),
        _tma_producer,
        (source, (w, scales, table), narrow, factor, K, DEPTH, WIDTH, RANK, DEPTH_LAST, HALVES, SHARING, NARROW_COLS),
        _gather_producer, (source, K, DEPTH, RANK),
        epilogue, SHAPE,
        EpilogueTensors(out, z, height, dz, scores, d_score_terms, slot_of_row, WIDTH, ACTIVATION, bias),
        0 if scales is None else DEPTH // BOX,
    )  # fmt: skip


class _Results(NamedTuple):
    """The kernel's arguments that depend on the epilogue, as in `EpilogueTensors`."""

    out: TmaMatrix | None
    z: TmaMatrix | None = None
    dz: TmaMatrix | None = None
    scores: Tensor | None = None
    d_score_terms: Tensor | None = None
    bias: Tensor | None = None


def _weight_descriptor(w: Tensor, depth_last: bool) -> TmaMatrix:
    """One copy moves half of a step's B: 128 columns, 64 deep."""
    return TmaMatrix(w, down=2) if depth_last else TmaMatrix(w, across=2)


def _factor_descriptor(factor: Tensor, rank: int, depth_last: bool) -> TmaMatrix:
    """A step is 64 ranks deep, and past the last rank it must read zeros.

    Seen as [E * rank, width], a factor would give the next expert's rows there, and a NaN in those would spread. So if
    the rank does not fill its last box, [E, rank, width] is described as only `rank` rows, which overlap in memory.
    Their stride is still `width`, and expert e starts at column e * rank * width.
    """
    matrix = _weight_descriptor(factor, depth_last)
    if not depth_last and rank % BOX.value:
        matrix.shape = [rank, factor.numel() - (rank - 1) * factor.shape[2]]
    return matrix


def _turns(
    w: Tensor | Packed, like: Tensor, order: Order, depth_last: bool
) -> Iterator[tuple[Share, packed.Descriptors, int | None]]:
    """For each launch: its experts, their descriptors, and the kernel's SHARING."""
    if isinstance(w, Packed) and packed.is_decoded(w, like.dtype, order):
        matrices = packed.descriptors_of(w, like, order.counts)
        yield Share(matrices.codes.base), matrices, max(1, w.encoding.size[0] // w.encoding.pieces)
    else:
        for share in shares_of(w, like, order.counts, order.rows_per_expert):
            yield share, packed.Descriptors(_weight_descriptor(share.matrices, depth_last)), None


def _launch(
    source: Tensor, w: Tensor | Packed, order: Order, update: Update | None, results: _Results,
    k: int | None, depth_last: bool, applied: activation.Constants | None = None,
) -> None:  # fmt: skip
    height, width = order.slot_of_row.numel(), size_of(w)[1 if depth_last else 2]
    most_tiles = height // TILE_ROWS.value * ceil_div(width, TILE_COLS.value)
    gpu = gpu_of(source)
    for share, matrices, sharing in _turns(w, source, order, depth_last):
        launch(
            _rows_kernel, pairs.grid_for(gpu, most_tiles),
            source if k else TmaMatrix(source, down=2), *matrices, update and TmaMatrix(update.narrow, down=2),
            update and _factor_descriptor(share.of(update.factor), update.rank, depth_last),
            order.slot_of_row, order.expert_of_tile, order.first_row, order.counts, *results,
            height, order.counts.numel(), share.first, None if share.first is None else len(share.matrices),
            pairs.are_paired(order.rows_per_expert, decoded=sharing is not None),
            k, source.shape[1], width, update.rank if update else 0, depth_last, applied, sharing,
            ceil_div(row_group(gpu, source.shape[1] * width * source.itemsize), 2),
        )  # fmt: skip


def project_up(
    x: Tensor, w: Tensor | Packed, bias: Tensor | None, z: Tensor | None, order: Order, k: int, spec: ExpertsSpec,
    update: Update | None,
) -> Tensor:  # fmt: skip
    """Gather x [T, H] into sorted rows, and return their activation [rows, I].

    If `z` [2 or 1, rows, I] is given, gate and up are written to it.
    """
    assert spec.activation is not None
    out = x.new_empty((order.slot_of_row.numel(), spec.width))
    results = _Results(TmaMatrix(out), None if z is None else TmaMatrix(z), bias=bias)
    applied = activation.Constants(*constants(with_gradient_limit(spec.activation)), spec.gated, spec.interleaved)
    _launch(x, w, order, update, results, k, not spec.up.transposed, applied)
    return out


def multiply_rows(
    source: Tensor, w: Tensor | Packed, bias: Tensor | None, order: Order, depth_last: bool, update: Update | None,
    k: int | None = None,
) -> Tensor:  # fmt: skip
    """Each sorted row times its expert's matrix, [rows, width].

    `source` is [rows, depth]; or, given the number of choices `k`, it is [T, depth] and is gathered on the way.
    """
    out = source.new_empty((order.slot_of_row.numel(), size_of(w)[1 if depth_last else 2]))
    _launch(source, w, order, update, _Results(TmaMatrix(out), bias=bias), k, depth_last)
    return out


def back_through_activation(
    d_out: Tensor, w: Tensor | Packed, bias: Tensor | None, z: Tensor, scores: Tensor, order: Order,
    spec: ExpertsSpec, update: Update | None, keep_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The backward of the down projection `w`, whose depth here is H, and of the activation.

    Takes the output's gradient [T, H], z [2 or 1, rows, I] and the scores [T, K]. Returns dz [rows, 2I or I], the
    scores' gradient and, with `keep_activation`, the activation [rows, I], weighted by the score except in fp16.
    """
    assert spec.activation is not None
    (parts, height, width), k = z.shape, scores.shape[1]
    dz, kept = z.new_empty((height, parts * width)), z.new_empty((height, width)) if keep_activation else None
    across = ceil_div(width, TILE_COLS.value)
    terms = z.new_empty((across + (bias is not None), height), dtype=torch.float32)
    results = _Results(None if kept is None else TmaMatrix(kept), TmaMatrix(z), TmaMatrix(dz), scores, terms)
    applied = activation.Constants(*constants(spec.activation), spec.gated, spec.interleaved)
    _launch(d_out, w, order, update, results, k, spec.down.transposed, applied)
    if bias is not None:
        bias_term(terms[across], d_out, bias, order, k)
    return dz, sum_terms(terms, order, scores), kept
