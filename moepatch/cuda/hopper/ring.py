"""The shared memory through which a program's loader feeds its two multipliers, and tells them what to work on.

Everything moves in boxes of 64 x 64. A stage of the ring holds one step of a reduction: a box for each multiplier, and
four that they share. Both sides keep their place as a stage and the parity of their lap.
"""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(2 * 64 * 64)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
STAGES = gl.constexpr(4)
_GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_WORD_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_GATHERERS = gl.constexpr(128)


class Matrix(TensorDescriptor):
    """A contiguous tensor, with all but its last axis as rows. The checks are left to the CUDA driver."""

    def __init__(self, tensor: Tensor) -> None:
        width = tensor.shape[-1]
        self.base, self.shape, self.strides = tensor, [tensor.numel() // width, width], [width, 1]
        self.block_shape, self.layout = [BOX.value, BOX.value], BOX_LAYOUT.value


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(dtype: gl.constexpr, GATHERED: gl.constexpr):
    """Each thread of a loader that gathers arrives at a stage's `full` barrier too."""
    own = gl.allocate_shared_memory(dtype, [STAGES * 2, BOX, BOX], BOX_LAYOUT)
    shared = gl.allocate_shared_memory(dtype, [STAGES * 4, BOX, BOX], BOX_LAYOUT)
    mail = gl.allocate_shared_memory(gl.int32, [STAGES * 4, 1], mbarrier.MBarrierLayout())
    full, empty = new_barriers(STAGES, 1 + _GATHERERS if GATHERED else 1), new_barriers(STAGES, 2)
    return own, shared, mail, full, empty


@gluon.jit
def advance(stage, lap):
    return (stage + 1) & (STAGES - 1), lap ^ (stage == STAGES - 1).to(gl.int32)


@gluon.jit
def _own_box(ring, stage, group):
    return ring[0].index(stage * 2 + group)


@gluon.jit
def _shared_box(ring, stage, box):
    return ring[1].index(stage * 4 + box)


@gluon.jit
def _mail(ring, stage, word):
    return ring[2].index(stage * 4 + word)


@gluon.jit
def _full(ring, stage):
    return ring[3].index(stage)


@gluon.jit
def _empty(ring, stage):
    return ring[4].index(stage)


# The loader's side.


@gluon.jit
def next_tile(tickets):
    """Tiles differ in cost, so programs draw them from a counter. No number depends on who computes it."""
    return gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed")


@gluon.jit
def wait_empty(ring, stage, lap):
    mbarrier.wait(_empty(ring, stage), lap ^ 1)


@gluon.jit
def post(ring, stage, lap, row, col, groups, steps):
    """Announce a tile with its first stage: where it goes, how many multipliers have a part, and its steps."""
    wait_empty(ring, stage, lap)
    words = row, col, groups, steps
    for i in gl.static_range(4):
        _mail(ring, stage, i).store(gl.full([1], words[i], gl.int32, _WORD_LAYOUT))
    gl.thread_barrier()


@gluon.jit
def post_end(ring, stage, lap, GATHERED: gl.constexpr):
    post(ring, stage, lap, 0, 0, 0, 0)
    mbarrier.arrive(_full(ring, stage), count=1 + _GATHERERS if GATHERED else 1)


@gluon.jit
def expect(ring, stage, BOXES: gl.constexpr, pred=True):
    """Once for each stage: how many of its boxes the copy engine brings."""
    mbarrier.expect(_full(ring, stage), BOXES * BOX_BYTES, pred)


@gluon.jit
def load_own(ring, stage, source, row, col, groups):
    """Boxes below each other, one for each of `groups` multipliers. It expects these, and the four shared ones."""
    for group in gl.static_range(2):
        expect(ring, stage, 5 + group, groups == group + 1)
    for group in gl.static_range(2):
        box = _own_box(ring, stage, group)
        tma.async_copy_global_to_shared(source, [row + group * BOX, col], _full(ring, stage), box, group < groups)


@gluon.jit
def load_shared(ring, stage, box, source, row, col):
    tma.async_copy_global_to_shared(source, [row, col], _full(ring, stage), _shared_box(ring, stage, box))


@gluon.jit
def tokens_of(slot_of_row, row, K: gl.constexpr, wanted=True):
    """The tokens of a box of rows, with -1 for padding, and for all of them unless `wanted`."""
    slots = gl.load(slot_of_row + row + gl.arange(0, BOX, gl.SliceLayout(1, _GATHER_LAYOUT)), mask=wanted, other=-1)
    return gl.where(slots >= 0, (slots.to(gl.uint32) // K).to(gl.int32), -1)


@gluon.jit
def gather_own(ring, stage, group, source, tokens, col, WIDTH: gl.constexpr):
    """Padding reads as zeros."""
    cols = gl.multiple_of(col, BOX) + gl.arange(0, BOX, gl.SliceLayout(0, _GATHER_LAYOUT))
    pointers = (source + cols)[None, :] + tokens.to(gl.int64)[:, None] * WIDTH
    async_copy.async_copy_global_to_shared(_own_box(ring, stage, group), pointers, (tokens >= 0)[:, None])


@gluon.jit
def end_gathers(ring, stage):
    """Once for each stage of a loader that gathers, even a stage that has nothing gathered."""
    async_copy.mbarrier_arrive(_full(ring, stage), increment_count=False)


# A multiplier's side.


@gluon.jit
def wait_full(ring, stage, lap):
    mbarrier.wait(_full(ring, stage), lap)


@gluon.jit
def receive(ring, stage, lap):
    """What `post` was given. After the last tile come no groups and no steps."""
    wait_full(ring, stage, lap)
    words = ()
    for i in gl.static_range(4):
        words += (gl.max(_mail(ring, stage, i).load(_WORD_LAYOUT), 0),)
    return words


@gluon.jit
def factors(ring, stage, group, OWN_DEPTH_LAST: gl.constexpr, SHARED_DEPTH_LAST: gl.constexpr):
    """[64, depth] and [depth, 256]. Four boxes in a row are one matrix, whichever way it lies."""
    left = _own_box(ring, stage, group)
    if not OWN_DEPTH_LAST:
        left = left.permute((1, 0))
    if SHARED_DEPTH_LAST:
        right = ring[1]._reinterpret(left.dtype, [STAGES, 4 * BOX, BOX], BOX_LAYOUT).index(stage).permute((1, 0))
    else:
        right = ring[1]._reinterpret(left.dtype, [STAGES, BOX, 4 * BOX], BOX_LAYOUT).index(stage)
    return left, right


@gluon.jit
def release_previous(ring, stage, pred=True):
    """Worked out, not remembered: Triton 3.6 fails to carry `previous = stage` round a loop if both start equal."""
    gl.thread_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(_empty(ring, (stage - 1) & (STAGES - 1)), pred=pred)
