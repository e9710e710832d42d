"""A multiplier: a warpgroup that owns 64 x 256 of each tile.

It rounds a finished tile, holds it in registers, and finishes it piece by piece between the steps of the next. So the
tensor cores wait for neither an activation nor a store.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from moepatch.cuda.hopper.held import ROW_LAYOUT, hold
from moepatch.cuda.hopper.ring import (
    BOX,
    BOX_LAYOUT,
    advance,
    factors,
    new_barriers,
    receive,
    release_previous,
    wait_full,
)

_SUM_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit
def _multiplier(
    GROUP: gl.constexpr, ring, boxes, barriers, finish: gl.constexpr, targets, PIECES: gl.constexpr,
    OWN_DEPTH_LAST: gl.constexpr, SHARED_DEPTH_LAST: gl.constexpr,
):  # fmt: skip
    desk = boxes, 2 * GROUP, barriers.index(GROUP)
    total, nothing = gl.zeros([BOX, 4 * BOX], gl.float32, _SUM_LAYOUT), gl.zeros([BOX], gl.float32, ROW_LAYOUT)
    state = hold(total, boxes.dtype), nothing, nothing
    stage, lap, piece, held_row, held_col, more = 0, 0, gl.to_tensor(PIECES), 0, 0, True
    while more:
        row, col, groups, steps = receive(ring, stage, lap)
        mine, more = groups > GROUP, steps > 0
        if mine:
            gl.assume(more)  # a loop that may not run makes ptxas wait for each tensor-core instruction
            for step in range(steps):
                wait_full(ring, stage, lap)
                left, right = factors(ring, stage, GROUP, OWN_DEPTH_LAST, SHARED_DEPTH_LAST)
                total = warpgroup_mma_wait(1, (warpgroup_mma(left, right, total, use_acc=step > 0, is_async=True),))
                release_previous(ring, stage, step > 0)
                stage, lap = advance(stage, lap)
                if piece < PIECES:
                    state = finish(piece, state, held_row, held_col, desk, targets)
                    piece += 1
            total = warpgroup_mma_wait(0, (total,))
            release_previous(ring, stage)
        else:
            for _ in range(steps):
                wait_full(ring, stage, lap)
                stage, lap = advance(stage, lap)
                release_previous(ring, stage)

        # With no part in a tile, it holds on to the last: finishing that now would keep the other multiplier waiting.
        for late in range(piece, gl.where(mine | (steps == 0), PIECES, 0)):
            state = finish(late, state, held_row, held_col, desk, targets)
        if mine:
            state = hold(total, boxes.dtype), nothing, nothing
            piece, held_row, held_col = gl.to_tensor(0), row + GROUP * BOX, col
    tma.store_wait(0)


@gluon.jit
def _call(function: gl.constexpr, ring, arguments):
    function(ring, *arguments)


@gluon.jit
def run(
    ring, loader: gl.constexpr, sources, finish: gl.constexpr, targets, PIECES: gl.constexpr,
    OWN_DEPTH_LAST: gl.constexpr, SHARED_DEPTH_LAST: gl.constexpr,
):  # fmt: skip
    """Run `loader(ring, *sources)` beside two multipliers, which call `finish` for each of a tile's PIECES."""
    boxes, barriers = gl.allocate_shared_memory(ring[0].dtype, [4, BOX, BOX], BOX_LAYOUT), new_barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiplier, (0, ring, boxes, barriers, finish, targets, PIECES, OWN_DEPTH_LAST, SHARED_DEPTH_LAST)),
            (_multiplier, (1, ring, boxes, barriers, finish, targets, PIECES, OWN_DEPTH_LAST, SHARED_DEPTH_LAST)),
            (_call, (loader, ring, sources)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )
