"""The epilogues: what a consumer does with its finished 64 x 256 tile. Here are those that only store it.

An epilogue runs while the tensor cores work on the next tile, so it is cut into phases that each take about as long as
one step. The phases of one box (or pair of boxes) make a round. Rounds are a loop at run time, and phases are unrolled.

Every epilogue is a function that runs one phase, and returns the new state. Its arguments are:

    round_     which round, an int32
    PHASE      which phase of that round
    state      a `State`
    row, col   where the tile starts in the output
    staging    the consumer's `Staging`
    tensors    the kernel's `EpilogueTensors`
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moepatch.cuda.hopper.aliases import barrier, reinterpret, tma_store
from moepatch.cuda.hopper.boxes import BOX, FP32_LAYOUT, TILE_COLS
from moepatch.cuda.hopper.registers import ROW_LAYOUT, shift_boxes, unpack, unpack_box

OUT_OF_BOUNDS = gl.constexpr(2**30)
"""A row or a column at which TMA drops a store."""


@dataclass(frozen=True)  # Not a NamedTuple, since `gl.constexpr` would turn that into a plain tuple.
class Epilogue:
    """How often an epilogue's function is called for one tile."""

    rounds: int
    phases: int


STORE = gl.constexpr(Epilogue(rounds=4, phases=1))
STORE_FP32 = gl.constexpr(Epilogue(rounds=8, phases=1))


class State(NamedTuple):
    """The registers that pass from one phase to the next. Only the activation's backward uses the last two."""

    tile: Any
    """The packed tile: see `registers`."""
    score_bits: Any
    """int32 [64]: the bits of each row's routing score."""
    d_score: Any
    """fp32 [64, 4]: the score's gradient so far, as a partial sum in each of the four threads that share a row."""


class Staging(NamedTuple):
    """A consumer's two 64 x 64 buffers in shared memory. Results go from registers to them, and from there by TMA."""

    buffers: Any
    """[4, 64, 64], of both consumers."""
    first: Any
    """The index of this consumer's first buffer."""
    loaded: Any
    """The barrier for TMA loads into this consumer's buffers."""


class EpilogueTensors(NamedTuple):
    """What an epilogue reads and writes in global memory. The descriptors move one box at a time."""

    out: Any
    """Descriptor of the product; or of the activation [rows, I], which its backward stores only if that is wanted."""
    z: Any = None
    """Descriptor of gate and up before the activation, [2 * rows, I]: all the gates, then any ups."""
    height: Any = None
    """The number of rows."""
    dz: Any = None
    """Descriptor of z's gradient, [rows, 2I or I], with the weights' order of columns."""
    scores: Any = None
    """Pointer at the routing scores [T * K]."""
    d_score_terms: Any = None
    """Pointer at fp32 [I / 256, rows]: what each tile adds to the gradient of each row's score."""
    slot_of_row: Any = None
    """Pointer at int32 [rows]."""
    width: Any = None
    """That of the product, for one expert."""
    activation: Any = None
    """An `activation.Constants`."""
    bias: Any = None
    """Pointer at [E, width]."""
    totals: Any = None
    """Pointer at [E, width], for B's sums over the depth. The consumer of a half tile without rows computes them."""


@gluon.jit
def new_state(tile):
    return State(tile, gl.zeros([BOX], gl.int32, ROW_LAYOUT), gl.zeros_like(tile[0], dtype=gl.float32))


@gluon.jit
def buffer_of(staging, which):
    return staging.buffers.index(staging.first + which)


@gluon.jit
def wait_for_stores(PENDING: gl.constexpr):
    """Wait until all but the last PENDING TMA stores have read their buffers, which may then be overwritten."""
    tma.store_wait(PENDING)
    barrier()  # Only the thread that started the stores can wait for them, so the others wait for that thread.


@gluon.jit
def start_store(target, row, col, buffer):
    """Make the warpgroup's writes to both buffers visible to TMA, and store one. The other needs only `tma_store`."""
    fence_async_shared()
    barrier()
    tma_store(target, [row, col], buffer)


@gluon.jit
def _fp32_buffer(staging, which, ROWS: gl.constexpr, COLS: gl.constexpr):
    return reinterpret(staging.buffers, gl.float32, [4, ROWS, COLS], FP32_LAYOUT).index(staging.first + which)


@gluon.jit
def _transposed_row(col, offset, WIDTH: gl.constexpr):
    """Where a tile's columns from `offset` on go. Those past its expert's WIDTH would land on the next expert."""
    row = col + offset
    if WIDTH % TILE_COLS != 0:
        row = gl.where(col % WIDTH + offset < WIDTH, row, OUT_OF_BOUNDS)
    return row


@gluon.jit
def store(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """Store one box in each round. The buffers take turns, so one store is in flight while the next is prepared."""
    buffer = buffer_of(staging, round_ & 1)
    wait_for_stores(1)
    buffer.store(unpack_box(state.tile, 0, buffer.dtype))
    start_store(tensors.out, row, col + round_ * BOX, buffer)
    return State(shift_boxes(state.tile), state.score_bits, state.d_score)


@gluon.jit
def store_transposed(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """As `store`, but the tile's element (row, col) goes to (col, row) of the output."""
    buffer = buffer_of(staging, round_ & 1)
    wait_for_stores(1)
    buffer.permute((1, 0)).store(unpack_box(state.tile, 0, buffer.dtype))
    start_store(tensors.out, _transposed_row(col, round_ * BOX, tensors.width), row, buffer)
    return State(shift_boxes(state.tile), state.score_bits, state.d_score)


@gluon.jit
def store_fp32(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """Store half a box in each round, as fp32. The values stay rounded to 16 bits, as autocast rounds them."""
    buffer = _fp32_buffer(staging, round_ & 1, BOX, BOX // 2)
    wait_for_stores(1)
    buffer.store(unpack(state.tile[:4], staging.buffers.dtype).to(gl.float32))
    start_store(tensors.out, row, col + round_ * (BOX // 2), buffer)
    return State(state.tile[4:] + state.tile[28:], state.score_bits, state.d_score)


@gluon.jit
def store_fp32_transposed(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    buffer = _fp32_buffer(staging, round_ & 1, BOX // 2, BOX)
    wait_for_stores(1)
    buffer.permute((1, 0)).store(unpack(state.tile[:4], staging.buffers.dtype).to(gl.float32))
    start_store(tensors.out, _transposed_row(col, round_ * (BOX // 2), tensors.width), row, buffer)
    return State(state.tile[4:] + state.tile[28:], state.score_bits, state.d_score)
