"""Arrays of mbarriers, and the arithmetic of the ring buffers that they guard.

An mbarrier flips its parity each time that all of its expected arrivals have come. Each entry of a ring buffer has two:
`full`, at which the writers arrive, and `empty`, at which the readers do. Writers and readers each count the items that
they have handled, and work out the entry and the parity from that count alone.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """COUNT barriers, each of which flips after ARRIVALS arrivals. They must be passed to `invalidate` in the end."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def invalidate(barriers, FIRST: gl.constexpr = None):
    """End the life of all barriers, or the FIRST. Otherwise Triton reuses their memory once it was last waited on.

    That corrupts results when processes share a card. The SM caches barriers, and at a context switch it writes the
    valid ones back to shared memory, over whatever has taken their place.
    """
    COUNT: gl.constexpr = barriers.shape[0] if FIRST is None else FIRST
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit
def ring_position(count, SIZE: gl.constexpr):
    """The entry that item number `count` takes in a ring of SIZE, a power of two, and the parity of its lap.

    A reader waits on `full` with this parity. A writer waits on `empty` with the opposite one: that is the readers'
    previous lap, and on the first lap a fresh barrier lets it through at once.
    """
    return count & (SIZE - 1), gl.to_tensor((count & SIZE) != 0).to(gl.int32)
