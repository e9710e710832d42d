"""The pipeline: a ring of four stages in shared memory, which the producers fill and the consumers read.

A stage holds the operands of one step: a box of A for each of the two consumers, and four boxes of B, which both read.
Throughout, `count` is the number of steps that the calling role has handled so far, over all of its tiles.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moepatch.cuda.hopper import pairs
from moepatch.cuda.hopper.aliases import async_load, barrier, reinterpret, tma_load
from moepatch.cuda.hopper.barriers import new_barriers, ring_position
from moepatch.cuda.hopper.boxes import BOX, BOX_BYTES, BOX_LAYOUT, TILE_COLS, TILE_ROWS

GATHER_WARPS = gl.constexpr(2)
_GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [GATHER_WARPS.value, 1], [1, 0]))
"""Each thread copies 16 bytes at a time, and eight threads cover a row of a box."""
_STAGES = gl.constexpr(4)


class Stages(NamedTuple):
    a: Any
    """[stages * 2, 64, 64]: box 2 * stage + c is consumer c's."""
    b: Any
    """[stages * 4, 64, 64]"""
    full: Any
    """A barrier per stage, which flips when all of its loads have landed."""
    empty: Any
    """A barrier per stage, which flips when both consumers have finished reading it, and those of any partner."""
    paired: Any
    """See `pairs`."""
    landed: Any
    """With a decoder: a barrier per stage, which flips when B's codes have landed."""


class Operands(NamedTuple):
    """How a kernel's operands lie in the stages. All are known at compile time."""

    a_depth_last: bool
    """Whether a box of A is [rows, depth]. Otherwise it is [depth, rows]."""
    b_depth_last: bool
    """Whether B is [256, depth]. Otherwise it is [depth, 256]."""
    a_gathered: bool
    """Whether A comes from the gather producer. B always comes by TMA."""
    b_bits: int = 16
    """Fewer than 16 if B is packed, and passes through the decoder."""
    narrow: int = 0
    """If the last tile across has only 64 or 128 columns, that number. The rest is neither loaded nor multiplied."""


@gluon.constexpr_function
def narrow_columns(width):
    """Of the last tile across, if it is narrow."""
    return width % 256 if width > 256 and width % 256 <= 128 else 0


@gluon.jit
def is_wide(col, WIDTH: gl.constexpr, NARROW: gl.constexpr):
    """Whether the tile from column `col` on is not the narrow one."""
    return col + NARROW < WIDTH if NARROW > 0 else True


@gluon.jit
def new_stages(dtype: gl.constexpr, GATHERED: gl.constexpr, DECODED: gl.constexpr):
    """The fields of `Stages` up to `empty`. A function cannot return `None`, which `landed` may be."""
    # The TMA producer and the decoder arrive once at `full`, and each thread of the gather producer for its own copies.
    return (
        gl.allocate_shared_memory(dtype, [_STAGES * 2, BOX, BOX], BOX_LAYOUT),
        gl.allocate_shared_memory(dtype, [_STAGES * 4, BOX, BOX], BOX_LAYOUT),
        new_barriers(_STAGES, (2 if DECODED else 1) + (32 * GATHER_WARPS if GATHERED else 0)),
        new_barriers(_STAGES, 4),
    )


@gluon.jit
def _as_matrix(boxes, index, ROWS: gl.constexpr, COLS: gl.constexpr):
    """Matrix number `index`, when `boxes` [n, 64, 64] is seen as an array of [ROWS, COLS] matrices.

    The swizzled layout stores a matrix as consecutive boxes, whether they lie below or beside each other.
    """
    shape: gl.constexpr = [boxes.shape[0] * BOX * BOX // (ROWS * COLS), ROWS, COLS]
    return reinterpret(boxes, boxes.dtype, shape, BOX_LAYOUT).index(index)


# The producers' side.


@gluon.jit
def wait_empty(stages, count):
    """Wait until the stage of step `count` may be overwritten, and return its index."""
    stage, parity = ring_position(count, _STAGES)
    mbarrier.wait(stages.empty.index(stage), parity ^ 1)
    return stage


@gluon.jit
def wait_landed(stages, count):
    """For the decoder: wait until the codes of step `count` have landed, and return the index of their stage."""
    stage, parity = ring_position(count, _STAGES)
    mbarrier.wait(stages.landed.index(stage), parity)
    return stage


@gluon.jit
def load_a(stages, stage, B_BOXES: gl.constexpr, a, a_at):
    """The TMA producer arrives at `full`, which then waits for A if TMA loads that, and for B_BOXES more."""
    full = stages.full.index(stage)
    if a is None and B_BOXES == 0:
        mbarrier.arrive(full)
    else:
        mbarrier.expect(full, (B_BOXES if a is None else B_BOXES + 2) * BOX_BYTES)
    if a is not None:
        tma_load(a, a_at, full, _as_matrix(stages.a, stage, TILE_ROWS, BOX))


@gluon.jit
def load_by_tma(stages, count, b, b_first, b_second, duty, wide, a=None, a_at=None):
    """One step of the TMA producer.

    `b` is a descriptor of two boxes, and `b_first` and `b_second` are the (row, column) in it of the two halves of B.
    `duty` is as in `pairs`, and the second half is left out unless `wide`.
    `a` is a descriptor of [128, 64], read at `a_at`; or `None` if the gather producer loads A.
    """
    stage = wait_empty(stages, count)
    full = stages.full.index(stage)
    if wide:
        load_a(stages, stage, 4, a, a_at)
    else:
        load_a(stages, stage, 2, a, a_at)
    if duty == pairs.ALONE:
        tma_load(b, b_first, full, _as_matrix(stages.b, 2 * stage, *b.block_shape))
        tma_load(b, b_second, full, _as_matrix(stages.b, 2 * stage + 1, *b.block_shape), wide)
    else:
        at = gl.where(duty == 0, b_first[0], b_second[0]), gl.where(duty == 0, b_first[1], b_second[1])
        pairs.load_for_both(b, at, full, _as_matrix(stages.b, 2 * stage + duty, *b.block_shape), (duty == 0) | wide)
    if stages.landed is not None:
        mbarrier.arrive(stages.landed.index(stage))


@gluon.jit
def token_pointers(tokens, slots, box, K: gl.constexpr, WIDTH: gl.constexpr):
    """Where to gather a box from: pointers [64, 64], and a mask [64, 1] that is false for rows of padding.

    `tokens` points at [T, WIDTH], `slots` is [64] in shared memory, and `box` counts columns in units of 64.
    """
    slots = slots.load(gl.SliceLayout(1, _GATHER_LAYOUT))[:, None]
    if WIDTH & (WIDTH - 1) == 0:
        cols = box * BOX + gl.arange(0, BOX, gl.SliceLayout(0, _GATHER_LAYOUT))
        pointers = (tokens + cols)[None, :] + (slots.to(gl.uint32) // K).to(gl.int64) * WIDTH
    else:
        # 64-bit offsets would spill, and a reload waits behind the gathers. Counted in boxes, 32 bits span 512 GiB.
        boxes = slots.to(gl.uint32) // K * (WIDTH // BOX) + box
        pointers = (tokens + gl.arange(0, BOX, gl.SliceLayout(0, _GATHER_LAYOUT)))[None, :] + boxes.to(gl.int64) * BOX
    return pointers, slots >= 0


@gluon.jit
def gather(stages, stage, consumer, pointers, mask):
    """Start copying one consumer's box of A, from `token_pointers`. Masked rows are filled with zeros."""
    async_load(stages.a.index(2 * stage + consumer), pointers, mask)


@gluon.jit
def commit_gathers(stages, stage):
    """Have each thread arrive at `full` when its copies have landed. Every step needs this, even with no copies."""
    async_copy.mbarrier_arrive(stages.full.index(stage), increment_count=False)


# The consumers' side.


@gluon.jit
def wait_full(stages, count):
    """Wait until the operands of step `count` have landed, and return the index of their stage."""
    stage, parity = ring_position(count, _STAGES)
    mbarrier.wait(stages.full.index(stage), parity)
    return stage


@gluon.jit
def mma_operands(stages, stage, consumer, operands, COLS: gl.constexpr):
    """One consumer's A [64, depth] and B [depth, COLS]. Transposing a view of shared memory moves no data."""
    a = stages.a.index(2 * stage + consumer)
    if not operands.a_depth_last:
        a = a.permute((1, 0))
    if operands.b_depth_last:
        b = _as_matrix(stages.b, stage * (TILE_COLS // COLS), COLS, BOX).permute((1, 0))
    else:
        b = _as_matrix(stages.b, stage * (TILE_COLS // COLS), BOX, COLS)
    return a, b


@gluon.jit
def b_of(stages, stage):
    """[depth, 256], if that is how it lies."""
    return _as_matrix(stages.b, stage, BOX, TILE_COLS)


@gluon.jit
def release(stages, count, pred=True):
    """If `pred`, tell the producers that this consumer has finished reading the stage of step `count`."""
    barrier()  # One thread arrives for the whole warpgroup, so all four warps must have finished.
    pairs.arrive_twice(stages.empty.index(count & (_STAGES - 1)), stages.paired, pred)
