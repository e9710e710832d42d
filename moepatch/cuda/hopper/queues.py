"""How the planner tells the other roles what to work on: messages of up to four words, in shared memory.

Sender and reader each count the messages. A message starts with its number of steps, and one with none ends the work.
A message to the gatherer comes with the slots of two boxes of rows. A queue is its words, the barriers that say that
a message has been sent, those that say that it has been read, and the slots if it has them.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moepatch.cuda.hopper.names import async_load, barrier
from moepatch.cuda.hopper.ring import BOX, new_barriers, place

_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SENDERS_OF_SLOTS = gl.constexpr(33)
"""Each of the planner's threads arrives when its slots have, and one of them again when the words are written."""
_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def new_queue(SIZE: gl.constexpr, READERS: gl.constexpr, SLOTS: gl.constexpr = False):
    words = gl.allocate_shared_memory(gl.int32, [SIZE * 4, 1], _FLAT)
    queue = words, new_barriers(SIZE, _SENDERS_OF_SLOTS if SLOTS else 1), new_barriers(SIZE, READERS)
    if SLOTS:
        queue += (gl.allocate_shared_memory(gl.int32, [SIZE * 2, BOX], _FLAT),)
    return queue


@gluon.jit
def draw(counter, tiles):
    """Tiles differ in cost, so a program draws each but its first. No number depends on who computes it.

    Every tile is followed by one draw, and the last of them wraps the counter to zero for the next kernel.
    """
    code: gl.constexpr = """{
        .reg .pred first;
        setp.eq.u32 first, $3, 0;
        mov.u32 $0, 0;
        @first atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;
    }"""
    operands = counter, tiles - 1, gl.arange(0, 32, _ONE_WARP)
    drawn = gl.inline_asm_elementwise(code, "=r,l,r,r", operands, gl.int32, is_pure=False, pack=1)
    return gl.num_programs(0) + gl.max(drawn, 0)


@gluon.jit
def wait_for_room(queue, count):
    at, lap = place(count, queue[1].shape[0])
    mbarrier.wait(queue[2].index(at), lap ^ 1)
    return at


@gluon.jit
def _write(queue, at, words):
    for i in gl.static_range(len(words)):
        queue[0].index(4 * at + i).store(gl.full([1], words[i], gl.int32, _ONE_WARP))
    barrier()


@gluon.jit
def send(queue, count, words, slots=None):
    """`slots` points at the first of them."""
    at = wait_for_room(queue, count)
    if slots is not None:
        for box in gl.static_range(2):
            pointers = slots + box * BOX + gl.arange(0, BOX, _ONE_WARP)
            async_load(queue[3].index(2 * at + box), pointers)
        async_copy.mbarrier_arrive(queue[1].index(at), increment_count=False)
    _write(queue, at, words)
    mbarrier.arrive(queue[1].index(at))


@gluon.jit
def send_end(queue, count):
    at = wait_for_room(queue, count)
    _write(queue, at, (0, 0, 0, 0))
    mbarrier.arrive(queue[1].index(at), count=_SENDERS_OF_SLOTS if len(queue) == 4 else 1)


@gluon.jit
def read(queue, count, WORDS: gl.constexpr):
    at, lap = place(count, queue[1].shape[0])
    mbarrier.wait(queue[1].index(at), lap)
    words = ()
    for i in gl.static_range(WORDS):
        words += (gl.max(queue[0].index(4 * at + i).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0),)
    return words


@gluon.jit
def slots_of(queue, count, box):
    return queue[3].index(2 * (count & (queue[1].shape[0] - 1)) + box)


@gluon.jit
def discard(queue, count):
    barrier()  # one thread arrives for all
    mbarrier.arrive(queue[2].index(count & (queue[1].shape[0] - 1)))


@gluon.jit
def take(queue, count, WORDS: gl.constexpr):
    words = read(queue, count, WORDS)
    discard(queue, count)
    return words
