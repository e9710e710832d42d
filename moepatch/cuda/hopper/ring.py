"""The shared memory through which the copier and the gatherer feed the two multipliers.

A stage of the ring holds one step of a reduction, in boxes of 64 x 64: one for each multiplier, and four that they
share. Every role counts the steps that it has done, from which the stage and the parity of its barriers follow.
"""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moepatch.cuda.hopper.names import async_load, barrier, reinterpret, tma_load

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(2 * 64 * 64)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
GATHER_WARPS = gl.constexpr(2)
_GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [GATHER_WARPS.value, 1], [1, 0]))
_STAGES = gl.constexpr(4)


class Matrix(TensorDescriptor):
    """A contiguous tensor, with all but its last axis as rows, that moves `down` x `across` boxes at a time.

    The checks are left to the CUDA driver.
    """

    def __init__(self, tensor: Tensor, down: int = 1, across: int = 1) -> None:
        width = tensor.shape[-1]
        self.base, self.shape, self.strides = tensor, [tensor.numel() // width, width], [width, 1]
        self.block_shape, self.layout = [down * BOX.value, across * BOX.value], BOX_LAYOUT.value


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def retire(barriers):
    """Every barrier must end here, or Triton gives its memory to something else after its last use.

    The processor keeps barriers in a cache, and when another process gets its turn on the card it writes them back,
    over whatever is there by then.
    """
    COUNT: gl.constexpr = barriers.shape[0]
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit
def place(count, SIZE: gl.constexpr):
    """Where item `count` lies in a ring of SIZE, and the parity of its lap."""
    return count & (SIZE - 1), gl.to_tensor((count & SIZE) != 0).to(gl.int32)


@gluon.jit
def new_ring(dtype: gl.constexpr, GATHERED: gl.constexpr):
    """The own boxes, the shared ones, and each stage's two barriers: full and empty."""
    own = gl.allocate_shared_memory(dtype, [_STAGES * 2, BOX, BOX], BOX_LAYOUT)
    shared = gl.allocate_shared_memory(dtype, [_STAGES * 4, BOX, BOX], BOX_LAYOUT)
    return own, shared, new_barriers(_STAGES, 1 + 32 * GATHER_WARPS if GATHERED else 1), new_barriers(_STAGES, 2)


@gluon.jit
def _block(boxes, index, ROWS: gl.constexpr, COLS: gl.constexpr):
    """Boxes that follow each other are one matrix, whether they lie below or beside each other."""
    shape: gl.constexpr = [boxes.shape[0] * BOX * BOX // (ROWS * COLS), ROWS, COLS]
    return reinterpret(boxes, boxes.dtype, shape, BOX_LAYOUT).index(index)


@gluon.jit
def wait_empty(ring, count):
    stage, lap = place(count, _STAGES)
    mbarrier.wait(ring[3].index(stage), lap ^ 1)
    return stage


@gluon.jit
def copy(ring, count, shared, first, second, own=None, own_at=None):
    """The copier's step: two halves of the shared boxes and, unless they are gathered, the multipliers' own."""
    stage = wait_empty(ring, count)
    full = ring[2].index(stage)
    mbarrier.expect(full, (4 if own is None else 6) * BOX_BYTES)
    tma_load(shared, first, full, _block(ring[1], 2 * stage, *shared.block_shape))
    tma_load(shared, second, full, _block(ring[1], 2 * stage + 1, *shared.block_shape))
    if own is not None:
        tma_load(own, own_at, full, _block(ring[0], stage, 2 * BOX, BOX))


@gluon.jit
def token_box(source, slots, box, K: gl.constexpr, WIDTH: gl.constexpr):
    """From 64 slots in shared memory: the addresses of a box of their tokens' columns, and which are not padding."""
    slots = slots.load(gl.SliceLayout(1, _GATHER_LAYOUT))[:, None]
    cols = box * BOX + gl.arange(0, BOX, gl.SliceLayout(0, _GATHER_LAYOUT))
    return (source + cols)[None, :] + (slots.to(gl.uint32) // K).to(gl.int64) * WIDTH, slots >= 0


@gluon.jit
def gather(ring, stage, group, pointers, real):
    """Padding reads as zeros."""
    async_load(ring[0].index(2 * stage + group), pointers, real)


@gluon.jit
def end_gathers(ring, stage):
    """Once for each step, even one that has nothing gathered."""
    async_copy.mbarrier_arrive(ring[2].index(stage), increment_count=False)


@gluon.jit
def wait_full(ring, count):
    stage, lap = place(count, _STAGES)
    mbarrier.wait(ring[2].index(stage), lap)
    return stage


@gluon.jit
def factors(ring, stage, group, OWN_DEPTH_LAST: gl.constexpr, SHARED_DEPTH_LAST: gl.constexpr):
    """[64, depth] and [depth, 256]."""
    left = ring[0].index(2 * stage + group)
    if not OWN_DEPTH_LAST:
        left = left.permute((1, 0))
    if SHARED_DEPTH_LAST:
        right = _block(ring[1], stage, 4 * BOX, BOX).permute((1, 0))
    else:
        right = _block(ring[1], stage, BOX, 4 * BOX)
    return left, right


@gluon.jit
def release(ring, count, pred=True):
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[3].index(count & (_STAGES - 1)), pred=pred)
