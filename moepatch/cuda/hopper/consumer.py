"""A consumer: a warpgroup that computes 64 x 256 of each tile, the upper half or the lower.

When a tile's sums are complete, it packs them into other registers and starts on the next tile at once. The packed
tile's epilogue then runs one phase after each step, while the tensor cores are busy with that step. So they wait for
neither an activation nor a store. Phases for which the next tile has too few steps run after its last one.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from moepatch.cuda.hopper import pairs, pipeline, queues
from moepatch.cuda.hopper.activation import mark_clamped
from moepatch.cuda.hopper.boxes import BOX, TILE_COLS
from moepatch.cuda.hopper.epilogues import OUT_OF_BOUNDS, Staging, new_state
from moepatch.cuda.hopper.queues import EXPERT_SHIFT, NARROW
from moepatch.cuda.hopper.registers import opaque_i32, pack_tile

_ACCUMULATOR_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_IN_TWO_HALVES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
"""Beside a decoder. ptxas wants each instruction to fit the 128 registers that a thread then starts with."""
_A_BOX_FOR_EACH_WARP = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 4], [1, 0]))
_ONE_BOX = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


@gluon.jit
def _mma_step(stages, count, acc, accumulate, CONSUMER: gl.constexpr, operands):
    """Start the wgmma of step `count`, and return the next count and `acc`, fp32 [64, 256].

    `accumulate` is false on a tile's first step, which overwrites `acc`. On the others, the step before is waited for,
    and its stage is released.
    """
    a, b = pipeline.mma_operands(stages, pipeline.wait_full(stages, count), CONSUMER, operands, acc.shape[1])
    if operands.a_gathered:
        fence_async_shared()  # cp.async writes through the generic proxy, and wgmma reads through the async proxy.
    acc = warpgroup_mma_wait(1, (warpgroup_mma(a, b, acc, use_acc=accumulate, is_async=True),))
    pipeline.release(stages, count - 1, accumulate)
    return opaque_i32(count + 1), acc


@gluon.jit
def _finish_epilogue(first_round, state, row, col, staging, epilogue: gl.constexpr, SHAPE: gl.constexpr, tensors):
    """Run the rounds from `first_round` on, with no steps between their phases."""
    PHASES: gl.constexpr = SHAPE.phases
    for round_ in range(first_round, SHAPE.rounds):
        for phase in gl.static_range(PHASES):
            state = epilogue(opaque_i32(round_), phase, state, row, col, staging, tensors)


@gluon.jit
def _load_biases(expert, col, tensors, operands):
    """[256], laid out to suit the accumulator. `col` counts columns of the output, which a gate makes half as wide."""
    GATED: gl.constexpr = tensors.activation is not None and tensors.activation.gated
    lanes = gl.arange(0, TILE_COLS, gl.SliceLayout(0, _ACCUMULATOR_LAYOUT if operands.b_bits == 16 else _IN_TWO_HALVES))
    if GATED and not tensors.activation.interleaved:
        lanes += (lanes >> 7) * (tensors.width // 2 - TILE_COLS // 2)  # The right half is up's.
    elif GATED:
        col *= 2
    col = col >> 6 << 6  # This tells the compiler that it may load pairs.
    biases = tensors.bias + (expert * tensors.width + col)
    return gl.load(biases + lanes, mask=lanes < tensors.width - col, other=0.0)


@gluon.jit
def _widened(tile):
    """With zeros on its right, up to 256 columns."""
    if tile.shape[1] == TILE_COLS:
        wide = tile
    else:
        wide = _widened(gl.join(tile, gl.zeros_like(tile)).permute(0, 2, 1).reshape(BOX, 2 * tile.shape[1]))
    return wide


@gluon.jit
def _sum_tile(
    stages, count, acc, tile, previous, tensors,
    CONSUMER: gl.constexpr, epilogue: gl.constexpr, SHAPE: gl.constexpr, STEPS: gl.constexpr, operands,
):  # fmt: skip
    """All steps of a tile, and between them as many whole rounds of the `previous` one's epilogue as fit.

    Returns the new count, the sums, the epilogue's state, and the tile's biases if there was time to load them.
    """
    ROUNDS: gl.constexpr = SHAPE.rounds
    PHASES: gl.constexpr = SHAPE.phases
    steps, halves, col = tile
    state, packed_row, packed_col, staging = previous
    biases = ()
    if STEPS is None:
        gl.assume(steps > 0)  # If the loop might not run, ptxas waits for each wgmma before it starts the next.
        for step in range(steps):
            count, acc = _mma_step(stages, count, acc, step > 0, CONSUMER, operands)
            if step < ROUNDS:
                state = epilogue(step, 0, state, packed_row, packed_col, staging, tensors)
    else:
        OVERLAPPED: gl.constexpr = min(ROUNDS, STEPS // PHASES)
        for round_ in range(OVERLAPPED):
            for phase in gl.static_range(PHASES):
                count, acc = _mma_step(stages, count, acc, True if phase else round_ > 0, CONSUMER, operands)
                state = epilogue(opaque_i32(round_), phase, state, packed_row, packed_col, staging, tensors)
        # Once the epilogue is over, its registers can take the biases, which land during the last steps.
        if tensors.bias is not None and OVERLAPPED == ROUNDS:
            biases = (_load_biases(halves >> EXPERT_SHIFT, col, tensors, operands),)
        for step in range(OVERLAPPED * PHASES, STEPS):
            count, acc = _mma_step(stages, count, acc, True if OVERLAPPED else step > 0, CONSUMER, operands)
    acc = warpgroup_mma_wait(0, (acc,))
    pipeline.release(stages, count - 1)
    return count, acc, state, biases


@gluon.jit
def _sum_columns(stages, count, steps, expert, col, tensors):
    """Store the sums of B's columns over all steps of a tile, and return the new count."""
    sums = gl.zeros([8, TILE_COLS], gl.float32, _A_BOX_FOR_EACH_WARP)
    for _ in range(steps):
        b = pipeline.b_of(stages, pipeline.wait_full(stages, count))
        for first in gl.static_range(0, BOX, 8):
            sums += b.slice(first, 8, 0).load(_A_BOX_FOR_EACH_WARP).to(gl.float32)
        pipeline.release(stages, count)
        count += 1
    cols = opaque_i32(col % tensors.width) + gl.arange(0, TILE_COLS, gl.SliceLayout(0, _A_BOX_FOR_EACH_WARP))
    totals = gl.sum(sums, 0).to(tensors.totals.dtype.element_ty)
    gl.store(tensors.totals + expert * tensors.width + cols, totals, mask=cols < tensors.width)
    return count


@gluon.jit
def consumer(
    CONSUMER: gl.constexpr, stages, queue, staging_buffers, staging_barriers,
    epilogue: gl.constexpr, SHAPE: gl.constexpr, tensors, STEPS: gl.constexpr, operands,
):  # fmt: skip
    """CONSUMER is 0 for the upper half of each tile, and 1 for the lower. `program.run` describes the others.

    A message is (steps, halves, row, col): how many of the tile's halves have real rows, and where in the output the
    tile starts. Above its two lowest bits, `halves` holds more: see `queues.NARROW`.
    """
    pairs.meet()
    staging = Staging(staging_buffers, 2 * CONSUMER, staging_barriers.index(CONSUMER))
    acc = gl.zeros([BOX, TILE_COLS], gl.float32, _ACCUMULATOR_LAYOUT if operands.b_bits == 16 else _IN_TWO_HALVES)
    # The previous tile, whose epilogue has yet to run. The first has a dummy before it, whose stores TMA drops.
    packed, packed_row, packed_col = pack_tile(acc, staging_buffers.dtype), OUT_OF_BOUNDS, 0
    count, received = 0, 1
    steps, halves, row, col = queues.receive(queue, 0, 4)
    while steps > 0:
        if halves & 3 > CONSUMER:
            tile, previous = (steps, halves, col), (new_state(packed), packed_row, packed_col, staging)
            if operands.narrow > 0 and halves & NARROW != 0:
                LAYOUT: gl.constexpr = _ONE_BOX if operands.narrow == BOX else _IN_TWO_HALVES
                few = gl.zeros([BOX, operands.narrow], gl.float32, LAYOUT)
                count, few, state, biases = _sum_tile(
                    stages, count, few, tile, previous, tensors, CONSUMER, epilogue, SHAPE, STEPS, operands
                )
                acc = gl.convert_layout(_widened(few), _ACCUMULATOR_LAYOUT, assert_trivial=True)
            else:
                count, acc, state, biases = _sum_tile(
                    stages, count, acc, tile, previous, tensors, CONSUMER, epilogue, SHAPE, STEPS, operands
                )
            overlapped = steps if STEPS is None else min(SHAPE.rounds, STEPS // SHAPE.phases)
            _finish_epilogue(overlapped, state, packed_row, packed_col, staging, epilogue, SHAPE, tensors)
            if tensors.bias is not None:
                bias = biases[0] if len(biases) else _load_biases(halves >> EXPERT_SHIFT, col, tensors, operands)
                acc += bias.to(gl.float32)[None, :]  # in fp32 and after the sum, as in the other kernels
            if tensors.activation is not None and tensors.dz is None and tensors.activation.limit is not None:
                acc = mark_clamped(acc, tensors.activation)
            packed, packed_row, packed_col = pack_tile(acc, staging_buffers.dtype), row + CONSUMER * BOX, col
        elif tensors.totals is not None and CONSUMER == 1 and halves & 3 == 1:
            count = _sum_columns(stages, count, steps, halves >> EXPERT_SHIFT, col, tensors)
        else:
            # This half is all padding. The producers still wait for both consumers to release each stage.
            for _ in range(steps):
                pipeline.wait_full(stages, count)
                pipeline.release(stages, count)
                count += 1
        # With a fixed STEPS, `received` follows from `count`. That frees its register, which would spill.
        steps, halves, row, col = queues.receive(queue, received if STEPS is None else count // STEPS, 4)
        received += 1
    _finish_epilogue(0, new_state(packed), packed_row, packed_col, staging, epilogue, SHAPE, tensors)
    tma.store_wait(0)
    pairs.meet()
