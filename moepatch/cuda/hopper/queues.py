"""How the scheduler claims tiles, and hands them to the other roles through ring buffers in shared memory.

A message is up to four int32 words. The first is its number of steps, and zero steps tells the reader to stop; each
kernel defines the others. Throughout, `count` is the number of messages that the calling role has handled so far.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moepatch.cuda.hopper.aliases import async_load, barrier
from moepatch.cuda.hopper.barriers import new_barriers, ring_position
from moepatch.cuda.hopper.boxes import BOX

NARROW, DUTY_SHIFT, EXPERT_SHIFT = gl.constexpr(4), gl.constexpr(3), gl.constexpr(5)
"""In the second word for the consumers: a bit for a narrow tile, two for the decoder's duty, and a bias's expert."""
_WORDS = gl.constexpr(4)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_ARRIVALS_WITH_SLOTS = gl.constexpr(32 + 1)
"""Each of the scheduler's 32 threads arrives when its slots have landed, and one again when the words are written."""


class Queue(NamedTuple):
    words: Any
    """int32 [size * 4, 1]"""
    full: Any
    """A barrier per entry, which flips when its message has been written."""
    empty: Any
    """A barrier per entry, which flips when every reader has released its message."""


class SlotQueue(NamedTuple):
    """The gather producer's `Queue`. Each message also carries the slots of 128 sorted rows."""

    words: Any
    full: Any
    empty: Any
    slots: Any
    """int32 [size * 2, 64]"""


@gluon.jit
def new_queue(SIZE: gl.constexpr, READERS: gl.constexpr):
    words = gl.allocate_shared_memory(gl.int32, [SIZE * _WORDS, 1], _UNSWIZZLED)
    return Queue(words, new_barriers(SIZE, 1), new_barriers(SIZE, READERS))


@gluon.jit
def new_slot_queue(SIZE: gl.constexpr):
    words = gl.allocate_shared_memory(gl.int32, [SIZE * _WORDS, 1], _UNSWIZZLED)
    full, empty = new_barriers(SIZE, _ARRIVALS_WITH_SLOTS), new_barriers(SIZE, 1)
    return SlotQueue(words, full, empty, gl.allocate_shared_memory(gl.int32, [SIZE * 2, BOX], _UNSWIZZLED))


# The scheduler's side.


@gluon.jit
def claim(counter, calls):
    """The next number from `counter`, an int32 in global memory that starts at zero.

    Tiles differ in cost, so programs claim them as they go. A tile's result does not depend on which one computes it.

    There are `calls` in all: one for each claim, and one in which each claimant finds none left. `atom.inc` wraps
    around at the last of them, which leaves the counter at zero for the next kernel.
    """
    code: gl.constexpr = """{
        .reg .pred first;
        setp.eq.u32 first, $3, 0;
        mov.u32 $0, 0;
        @first atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;
    }"""
    operands = counter, calls - 1, gl.arange(0, 32, ONE_WARP)
    claimed = gl.inline_asm_elementwise(code, "=r,l,r,r", operands, gl.int32, is_pure=False, pack=1)
    return gl.max(claimed, 0)  # Only lane 0 claims, and the maximum gives its result to all.


@gluon.jit
def wait_for_room(queue, count):
    """Wait until the entry of message `count` may be overwritten, and return its index."""
    entry, parity = ring_position(count, queue.full.shape[0])
    mbarrier.wait(queue.empty.index(entry), parity ^ 1)
    return entry


@gluon.jit
def _write(queue, entry, words):
    for i in gl.static_range(len(words)):
        queue.words.index(_WORDS * entry + i).store(gl.full([1], words[i], gl.int32, ONE_WARP))
    barrier()


@gluon.jit
def send(queue, count, words, slots=None):
    """Send a tuple of scalars. A `SlotQueue` also needs `slots`, a pointer at 128 int32 in global memory."""
    entry = wait_for_room(queue, count)
    if slots is not None:
        for half in gl.static_range(2):
            pointers = slots + half * BOX + gl.arange(0, BOX, ONE_WARP)
            async_load(queue.slots.index(2 * entry + half), pointers)
        async_copy.mbarrier_arrive(queue.full.index(entry), increment_count=False)
    _write(queue, entry, words)
    mbarrier.arrive(queue.full.index(entry))


@gluon.jit
def send_stop(queue, count, SLOT_QUEUE: gl.constexpr = False):
    """Send the message of zero steps. It has no slots, so in a `SlotQueue` it makes up for their arrivals."""
    entry = wait_for_room(queue, count)
    _write(queue, entry, (0, 0, 0, 0))
    mbarrier.arrive(queue.full.index(entry), count=_ARRIVALS_WITH_SLOTS if SLOT_QUEUE else 1)


# The readers' side.


@gluon.jit
def peek(queue, count, WORDS: gl.constexpr):
    """Wait for message `count`, and return its first WORDS words. The entry stays valid until `release`."""
    entry, parity = ring_position(count, queue.full.shape[0])
    mbarrier.wait(queue.full.index(entry), parity)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    words = ()
    for i in gl.static_range(WORDS):
        # Shared memory loads only tensors. The maximum turns one of a single element into a scalar.
        words += (gl.max(queue.words.index(_WORDS * entry + i).load(layout), 0),)
    return words


@gluon.jit
def slots_of(queue, count, half):
    """The first or the second 64 slots of message `count`, in shared memory."""
    return queue.slots.index(2 * (count & (queue.full.shape[0] - 1)) + half)


@gluon.jit
def release(queue, count):
    barrier()  # One thread arrives for the whole role, so all of its warps must have read the message.
    mbarrier.arrive(queue.empty.index(count & (queue.full.shape[0] - 1)))


@gluon.jit
def receive(queue, count, WORDS: gl.constexpr):
    words = peek(queue, count, WORDS)
    release(queue, count)
    return words
