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
from moepatch.cuda.hopper.ring import BOX, factors, release, wait_full

_SUM_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_NOWHERE = gl.constexpr(2**30)
"""The row of the tile that is held before the first. It lies outside every matrix, so nothing of it is stored."""


@gluon.jit
def _step(ring, count, total, later, GROUP: gl.constexpr, FORM: gl.constexpr):
    """Starts this step's product, and frees the stage of the one before."""
    left, right = factors(ring, wait_full(ring, count), GROUP, FORM[0], FORM[1])
    if FORM[2]:
        fence_async_shared()  # the gatherer writes through the generic proxy, and the tensor cores read through another
    total = warpgroup_mma_wait(1, (warpgroup_mma(left, right, total, use_acc=later, is_async=True),))
    release(ring, count - 1, later)
    return afresh(count + 1), total


@gluon.jit
def _new_state(held):
    return held, gl.zeros([BOX], gl.int32, ROW_LAYOUT), gl.zeros_like(held[0], dtype=gl.float32)


@gluon.jit
def _finish_from(first, state, at, desk, finish: gl.constexpr, targets, ROUNDS: gl.constexpr, PHASES: gl.constexpr):
    for turn in range(first, ROUNDS):
        for phase in gl.static_range(PHASES):
            state = finish(afresh(turn), phase, state, *at, desk, targets)


@gluon.jit
def multiplier(
    GROUP: gl.constexpr, ring, queue, boxes, barriers, finish: gl.constexpr, targets,
    ROUNDS: gl.constexpr, PHASES: gl.constexpr, STEPS: gl.constexpr, FORM: gl.constexpr,
):  # fmt: skip
    """STEPS is that of every tile, or `None` if they differ, which allows only one phase to a round.

    FORM says, of its own boxes and of the shared ones, whether the reduction runs along their last axis; and then
    whether its own are gathered.
    """
    desk, total = (boxes, 2 * GROUP, barriers.index(GROUP)), gl.zeros([BOX, 4 * BOX], gl.float32, _SUM_LAYOUT)
    held, at, count, tiles = hold(total, boxes.dtype), (gl.to_tensor(_NOWHERE), gl.to_tensor(0)), 0, 1
    steps, groups, row, col = queues.take(queue, 0, 4)
    while steps > 0:
        if groups > GROUP:
            state = _new_state(held)
            if STEPS is None:
                gl.assume(steps > 0)  # a loop that may not run makes ptxas wait for each tensor-core instruction
                for step in range(steps):
                    count, total = _step(ring, count, total, step > 0, GROUP, FORM)
                    if step < ROUNDS:
                        state = finish(step, 0, state, *at, desk, targets)
                done = steps
            else:
                done: gl.constexpr = min(ROUNDS, STEPS // PHASES)
                for turn in range(done):
                    for phase in gl.static_range(PHASES):
                        count, total = _step(ring, count, total, True if phase else turn > 0, GROUP, FORM)
                        state = finish(afresh(turn), phase, state, *at, desk, targets)
                for step in range(done * PHASES, STEPS):
                    count, total = _step(ring, count, total, True if done else step > 0, GROUP, FORM)
            total = warpgroup_mma_wait(0, (total,))
            release(ring, count - 1)
            _finish_from(done, state, at, desk, finish, targets, ROUNDS, PHASES)
            held, at = hold(total, boxes.dtype), (row + GROUP * BOX, col)
        else:  # its half is all padding
            for _ in range(steps):
                wait_full(ring, count)
                release(ring, count)
                count += 1
        # Where the division will do, it saves a register that would spill.
        steps, groups, row, col = queues.take(queue, tiles if STEPS is None else count // STEPS, 4)
        tiles += 1
    _finish_from(0, _new_state(held), at, desk, finish, targets, ROUNDS, PHASES)
    tma.store_wait(0)
