"""A multiplier: a warpgroup that owns 64 x 256 of each tile.

It rounds a finished tile, holds it in registers, and finishes it piece by piece between the steps of the next. So the
tensor cores wait for neither an activation nor a store.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from moepatch.cuda.hopper import queues
from moepatch.cuda.hopper.held import ROW_LAYOUT, afresh, hold
from moepatch.cuda.hopper.ring import (
    BOX,
    BOX_LAYOUT,
    GATHER_WARPS,
    factors,
    new_barriers,
    new_ring,
    release,
    retire,
    wait_full,
)

_SUM_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_NOWHERE = gl.constexpr(2**30)
"""The row of the tile that is held before the first. It lies outside every matrix, so nothing of it is stored."""


@gluon.jit
def _step(ring, count, total, later, GROUP: gl.constexpr, FORM: gl.constexpr):
    """Starts this step's product, and frees the stage of the one before."""
    left, right = factors(ring, wait_full(ring, count), GROUP, FORM[0], FORM[1])
    total = warpgroup_mma_wait(1, (warpgroup_mma(left, right, total, use_acc=later, is_async=True),))
    release(ring, count - 1, later)
    return afresh(count + 1), total


@gluon.jit
def _finish_from(first, state, at, desk, finish: gl.constexpr, targets, ROUNDS: gl.constexpr, PHASES: gl.constexpr):
    for turn in range(first, ROUNDS):
        for phase in gl.static_range(PHASES):
            state = finish(turn, phase, state, at[0], at[1], desk, targets)


@gluon.jit
def _multiplier(
    GROUP: gl.constexpr, ring, queue, boxes, barriers, finish: gl.constexpr, targets,
    ROUNDS: gl.constexpr, PHASES: gl.constexpr, STEPS: gl.constexpr, FORM: gl.constexpr,
):  # fmt: skip
    desk = boxes, 2 * GROUP, barriers.index(GROUP)
    total, nothing = gl.zeros([BOX, 4 * BOX], gl.float32, _SUM_LAYOUT), gl.zeros([BOX], gl.int32, ROW_LAYOUT)
    held, at, count, tiles = hold(total, boxes.dtype), (gl.to_tensor(_NOWHERE), gl.to_tensor(0)), 0, 1
    steps, groups, row, col = queues.take(queue, 0, 4)
    while steps > 0:
        if groups > GROUP:
            state = held, nothing, gl.zeros_like(held[0], dtype=gl.float32)
            if STEPS is None:
                gl.assume(steps > 0)  # a loop that may not run makes ptxas wait for each tensor-core instruction
                for step in range(steps):
                    count, total = _step(ring, count, total, step > 0, GROUP, FORM)
                    if step < ROUNDS:
                        state = finish(step, 0, state, at[0], at[1], desk, targets)
                hidden = steps
            else:
                hidden: gl.constexpr = min(ROUNDS, STEPS // PHASES)
                for turn in range(hidden):
                    for phase in gl.static_range(PHASES):
                        count, total = _step(ring, count, total, True if phase else turn > 0, GROUP, FORM)
                        state = finish(turn, phase, state, at[0], at[1], desk, targets)
                for step in range(hidden * PHASES, STEPS):
                    count, total = _step(ring, count, total, True if hidden else step > 0, GROUP, FORM)
            total = warpgroup_mma_wait(0, (total,))
            release(ring, count - 1)
            _finish_from(hidden, state, at, desk, finish, targets, ROUNDS, PHASES)
            held, at = hold(total, boxes.dtype), (row + GROUP * BOX, col)
        else:
            for _ in range(steps):
                wait_full(ring, count)
                release(ring, count)
                count += 1
        steps, groups, row, col = queues.take(queue, tiles if STEPS is None else count // STEPS, 4)
        tiles += 1
    _finish_from(0, (held, nothing, gl.zeros_like(held[0], dtype=gl.float32)), at, desk, finish, targets, ROUNDS, PHASES)
    tma.store_wait(0)


@gluon.jit
def _call(function: gl.constexpr, first, rest):
    function(*first, *rest)


@gluon.jit
def run(
    dtype: gl.constexpr, planner: gl.constexpr, plans, copier: gl.constexpr, copies, gatherer: gl.constexpr, gathers,
    finish: gl.constexpr, targets, ROUNDS: gl.constexpr, PHASES: gl.constexpr, STEPS: gl.constexpr, FORM: gl.constexpr,
):  # fmt: skip
    """Start every role. The multipliers call `finish` for each of the PHASES of each of a tile's ROUNDS."""
    ring, boxes = new_ring(dtype, gatherer is not None), gl.allocate_shared_memory(dtype, [4, BOX, BOX], BOX_LAYOUT)
    barriers = new_barriers(2, 1)
    to_multipliers, to_copier, to_gatherer = queues.new_queue(4, 2), queues.new_queue(1, 1), queues.new_queue(4, 1, True)
    fence_async_shared()
    if gatherer is None:
        gl.warp_specialize(
            [
                (_multiplier, (0, ring, to_multipliers, boxes, barriers, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
                (_multiplier, (1, ring, to_multipliers, boxes, barriers, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
                (_call, (copier, (ring, to_copier), copies)),
                (_call, (planner, (to_multipliers, to_copier, to_gatherer), plans)),
            ],
            worker_num_warps=[4, 1, 1],
            worker_num_regs=[232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiplier, (0, ring, to_multipliers, boxes, barriers, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
                (_multiplier, (1, ring, to_multipliers, boxes, barriers, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
                (_call, (gatherer, (ring, to_gatherer), gathers)),
                (_call, (copier, (ring, to_copier), copies)),
                (_call, (planner, (to_multipliers, to_copier, to_gatherer), plans)),
            ],
            worker_num_warps=[4, GATHER_WARPS, 1, 1],
            worker_num_regs=[232, 40, 40, 40] if STEPS is None else [240, 24, 24, 24],
        )
    used = (barriers,) + ring[2:] + to_multipliers[1:3] + to_copier[1:3] + to_gatherer[1:3]
    for i in gl.static_range(len(used)):
        retire(used[i])
