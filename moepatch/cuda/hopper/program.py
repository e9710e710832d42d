"""One program: its shared memory, and which warps take which role."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from moepatch.cuda.hopper.multiply import multiplier
from moepatch.cuda.hopper.queues import new_queue
from moepatch.cuda.hopper.ring import BOX, BOX_LAYOUT, GATHER_WARPS, new_barriers, new_ring, retire


@gluon.jit
def _play(role: gl.constexpr, channels, arguments):
    if role is not None:
        role(*channels, *arguments)


@gluon.jit
def run(
    dtype: gl.constexpr, planner: gl.constexpr, plans, copier: gl.constexpr, copies, gatherer: gl.constexpr, gathers,
    finish: gl.constexpr, targets, ROUNDS: gl.constexpr, PHASES: gl.constexpr, STEPS: gl.constexpr, FORM: gl.constexpr,
):  # fmt: skip
    """Each role is followed by its arguments. The gatherer may be `None`. The rest is for the multipliers."""
    ring = new_ring(dtype, gatherer is not None)
    boxes, arrived = gl.allocate_shared_memory(dtype, [4, BOX, BOX], BOX_LAYOUT), new_barriers(2, 1)
    to_multipliers, to_copier, to_gatherer = new_queue(4, 2), new_queue(1, 1), new_queue(4, 1, True)
    fence_async_shared()
    # Registers for each thread that loads. The weight gradients' gatherer needs more, and their multipliers fewer.
    FEW: gl.constexpr = 40 if STEPS is None else 24
    gl.warp_specialize(
        [
            (multiplier, (0, ring, to_multipliers, boxes, arrived, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
            (multiplier, (1, ring, to_multipliers, boxes, arrived, finish, targets, ROUNDS, PHASES, STEPS, FORM)),
            (_play, (gatherer, (ring, to_gatherer), gathers)),
            (_play, (copier, (ring, to_copier), copies)),
            (_play, (planner, (to_multipliers, to_copier, to_gatherer), plans)),
        ],
        worker_num_warps=[4, GATHER_WARPS, 1, 1],
        worker_num_regs=[(504 - FEW) // 2, FEW, FEW, FEW],
    )
    barriers = (arrived,) + ring[2:] + to_multipliers[1:3] + to_copier[1:3] + to_gatherer[1:3]
    for i in gl.static_range(len(barriers)):
        retire(barriers[i])
