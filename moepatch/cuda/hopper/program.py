"""The frame of both kernels: one program's shared memory, and which of its warps take which role."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from moepatch.cuda.hopper import pairs
from moepatch.cuda.hopper.barriers import invalidate, new_barriers
from moepatch.cuda.hopper.boxes import BOX, BOX_LAYOUT
from moepatch.cuda.hopper.consumer import consumer
from moepatch.cuda.hopper.decoder import decoder
from moepatch.cuda.hopper.pipeline import GATHER_WARPS, Stages, new_stages
from moepatch.cuda.hopper.queues import new_queue, new_slot_queue

_REGISTERS = gl.constexpr(504)
"""Per thread, summed over the three warpgroups: the two consumers, and the one that the other roles make up.

The SM has 512 for each thread of a warpgroup, and the kernel starts with an equal share for each, a multiple of 8.
"""


@gluon.jit
def _start(role: gl.constexpr, shared, args):
    """A role of `None` leaves its warps idle. They still exist, so that the small roles fill a warpgroup."""
    pairs.meet()
    if role is not None:
        role(*shared, *args)
    pairs.meet()


@gluon.jit
def run(
    dtype: gl.constexpr, operands, paired, STEPS: gl.constexpr,
    scheduler: gl.constexpr, scheduler_args,
    tma_producer: gl.constexpr, tma_args,
    gather_producer: gl.constexpr, gather_args,
    epilogue: gl.constexpr, SHAPE: gl.constexpr, tensors, PACKED_STEPS: gl.constexpr = 0,
):  # fmt: skip
    """Run a kernel's roles until the scheduler finds no more tiles.

    dtype             of both operands and of the output
    operands          a `pipeline.Operands`
    paired            see `pairs`
    STEPS             of every tile; or `None` if tiles differ, which needs an epilogue with one phase to a round
    scheduler         called with a `pairs.Team`, the queues to consumers, TMA and gathers, and `scheduler_args`
    tma_producer      called with the stages, its queue and `tma_args`
    gather_producer   called with the stages, its queue and `gather_args`; not at all unless `operands.a_gathered`
    epilogue          a function of `epilogues`, with its `Epilogue` as SHAPE and its `EpilogueTensors` as `tensors`
    PACKED_STEPS      how many of a tile's steps, from the first, have a packed B
    """
    DECODED: gl.constexpr = PACKED_STEPS > 0
    DECODER: gl.constexpr = decoder
    a, b, full, empty = new_stages(dtype, operands.a_gathered, DECODED)
    stages = Stages(a, b, full, empty, paired, new_barriers(full.shape[0], 1) if DECODED else None)
    buffers, loaded = gl.allocate_shared_memory(dtype, [4, BOX, BOX], BOX_LAYOUT), new_barriers(2, 1)  # for `Staging`
    # The TMA producer's queue has a single entry, which keeps the scheduler from claiming tiles far ahead.
    to_consumers = new_queue(SIZE=4, READERS=3 if DECODED else 2)
    to_tma, to_gather = new_queue(SIZE=1, READERS=1), new_slot_queue(SIZE=4)
    team = pairs.Team(paired, pairs.new_mailbox())
    fence_async_shared()  # TMA must see the barriers initialised.
    # Only the weight gradients' tiles differ in steps. Their gathers need more registers, and their epilogue fewer.
    PRODUCER_REGISTERS: gl.constexpr = 40 if STEPS is None else 24
    # The decoder is a fourth warpgroup, with which all 512 can be shared out. A table of values takes it more.
    DECODER_REGISTERS: gl.constexpr = 56 if operands.b_bits == 4 else 40
    SHARED_OUT: gl.constexpr = 512 - DECODER_REGISTERS if DECODED else _REGISTERS
    CONSUMER_REGISTERS: gl.constexpr = (SHARED_OUT - PRODUCER_REGISTERS) // 2
    # The first role runs on the four warps that the kernel is launched with, and gets the registers that are left.
    gl.warp_specialize(
        [
            (consumer, (0, stages, to_consumers, buffers, loaded, epilogue, SHAPE, tensors, STEPS, operands)),
            (consumer, (1, stages, to_consumers, buffers, loaded, epilogue, SHAPE, tensors, STEPS, operands)),
            (_start, (gather_producer if operands.a_gathered else None, (stages, to_gather), gather_args)),
            (_start, (tma_producer, (stages, to_tma), tma_args)),
            (_start, (scheduler, (team, to_consumers, to_tma, to_gather), scheduler_args)),
            (_start, (DECODER, (stages, to_consumers), (STEPS, PACKED_STEPS, operands.b_bits))),
        ][: 6 if DECODED else 5],
        worker_num_warps=[4, GATHER_WARPS, 1, 1, 4][: 5 if DECODED else 4],
        worker_num_regs=[
            CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, DECODER_REGISTERS
        ][: 5 if DECODED else 4],
    )  # fmt: skip
    invalidate(team.mailbox, pairs.LETTERS)
    invalidate(loaded)
    invalidate(full)
    invalidate(empty)
    if DECODED:
        invalidate(stages.landed)
    rings = to_consumers, to_tma, to_gather
    for i in gl.static_range(len(rings)):
        invalidate(rings[i].full)
        invalidate(rings[i].empty)
