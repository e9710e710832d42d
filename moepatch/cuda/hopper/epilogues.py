"""The epilogues: what a consumer does with its finished 64 x 256 tile.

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
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from moepatch.cuda.hopper.aliases import barrier, tma_load, tma_store
from moepatch.cuda.hopper.boxes import BOX, BOX_BYTES, TILE_COLS
from moepatch.cuda.hopper.registers import (
    FRAGMENT_COLS,
    FRAGMENT_LAYOUT,
    ROW_LAYOUT,
    even_and_odd,
    opaque_i32,
    pack,
    shift_boxes,
    shift_halves,
    to_fp32,
    unpack_box,
)


@dataclass(frozen=True)  # Not a NamedTuple, since `gl.constexpr` would turn that into a plain tuple.
class Epilogue:
    """How often an epilogue's function is called for one tile."""

    rounds: int
    phases: int


STORE = gl.constexpr(Epilogue(rounds=4, phases=1))
SWIGLU = gl.constexpr(Epilogue(rounds=2, phases=4))
SWIGLU_BACKWARD = gl.constexpr(Epilogue(rounds=4, phases=8))


class State(NamedTuple):
    """The registers that pass from one phase to the next. Only `swiglu_backward` uses the last two."""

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
    """Descriptor of the product; or, for SwiGLU and its backward, of the activation [rows, I], if that is wanted."""
    z: Any = None
    """Descriptor of gate and up before the activation, [2 * rows, I]: all the gates, then all the ups."""
    height: Any = None
    """The number of rows."""
    dz: Any = None
    """Descriptor of z's gradient, [rows, 2I]: in each row the gate's, then up's."""
    scores: Any = None
    """Pointer at the routing scores [T * K]."""
    d_score_terms: Any = None
    """Pointer at fp32 [I / 256, rows]: what each tile adds to the gradient of each row's score."""
    slot_of_row: Any = None
    """Pointer at int32 [rows]."""
    width: Any = None
    """I, for `swiglu_backward`."""


@gluon.jit
def new_state(tile):
    return State(tile, gl.zeros([BOX], gl.int32, ROW_LAYOUT), gl.zeros_like(tile[0], dtype=gl.float32))


@gluon.jit
def _buffer(staging, which):
    return staging.buffers.index(staging.first + which)


@gluon.jit
def _wait_for_stores(PENDING: gl.constexpr):
    """Wait until all but the last PENDING TMA stores have read their buffers, which may then be overwritten."""
    tma.store_wait(PENDING)
    barrier()  # Only the thread that started the stores can wait for them, so the others wait for that thread.


@gluon.jit
def _start_store(target, row, col, buffer):
    """Make the warpgroup's writes to both buffers visible to TMA, and store one. The other needs only `tma_store`."""
    fence_async_shared()
    barrier()
    tma_store(target, [row, col], buffer)


@gluon.jit
def store(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """Store one box in each round. The buffers take turns, so one store is in flight while the next is prepared."""
    buffer = _buffer(staging, round_ & 1)
    _wait_for_stores(1)
    buffer.store(unpack_box(state.tile, 0, buffer.dtype))
    _start_store(tensors.out, row, col + round_ * BOX, buffer)
    return State(shift_boxes(state.tile), state.score_bits, state.d_score)


@gluon.jit
def store_transposed(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """As `store`, but the tile's element (row, col) goes to (col, row) of the output."""
    buffer = _buffer(staging, round_ & 1)
    _wait_for_stores(1)
    buffer.permute((1, 0)).store(unpack_box(state.tile, 0, buffer.dtype))
    _start_store(tensors.out, col + round_ * BOX, row, buffer)
    return State(shift_boxes(state.tile), state.score_bits, state.d_score)


@gluon.jit
def _sigmoid(x):
    """1 / (1 + 2^(-x log2 e)). Triton's own spends most of its instructions on keeping subnormal results."""
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return gl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], gl.float32, is_pure=True, pack=1)


@gluon.jit
def swiglu(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """The tile is two boxes of gate and the matching two of up. Each round takes one of each, in these phases:

    0      store both to z, if the backward will need them
    1      nothing, while those stores drain
    2, 3   compute silu(gate) * up, half a box in each; then store it to `out`
    """
    dtype: gl.constexpr = tensors.out.dtype
    tile, first, second = state.tile, _buffer(staging, 0), _buffer(staging, 1)
    col += round_ * BOX
    if PHASE == 0 and tensors.z is not None:
        _wait_for_stores(0)
        first.store(unpack_box(tile, 0, dtype))
        second.store(unpack_box(tile, 2, dtype))
        _start_store(tensors.z, row, col, first)
        tma_store(tensors.z, [tensors.height + row, col], second)
    if PHASE == 2:
        _wait_for_stores(0)
    if PHASE >= 2:
        for i in gl.static_range(4 * (PHASE - 2), 4 * (PHASE - 1)):
            gate, up = to_fp32(tile[i], dtype), to_fp32(tile[i + 16], dtype)  # Up lies two boxes to the right.
            first.slice(FRAGMENT_COLS * i, FRAGMENT_COLS, 1).store((gate * _sigmoid(gate) * up).to(dtype))
    if PHASE == 3:
        _start_store(tensors.out, row, col, first)
        tile = shift_halves(tile)
    return State(tile, state.score_bits, state.d_score)


@gluon.jit
def _to_bits(values):
    """Floats of 16 or 32 bits, as int32. A conversion to fp32 would stall until their load lands; this does not."""
    return values.to(gl.uint32 if values.dtype == gl.float32 else gl.uint16, bitcast=True).to(gl.int32)


@gluon.jit
def _from_bits(bits, source):
    """Undo `_to_bits` for values that were loaded through the pointer `source`, and give them as fp32."""
    dtype: gl.constexpr = source.dtype.element_ty
    return bits.to(gl.int32 if dtype == gl.float32 else gl.int16).to(dtype, bitcast=True).to(gl.float32)


@gluon.jit
def _swiglu_backward_fragment(tile, score, d_score, gates, ups, INDEX: gl.constexpr):
    """The backward for fragment INDEX of the tile. Returns the new tile and the new `d_score` [64, 4].

    `score` is fp32 [64], and `gates` and `ups` are [64, 64] in shared memory. To save space everything is replaced in
    place: gate and up by their gradients, and the tile's fragment by the activation.
    """
    dtype: gl.constexpr = gates.dtype
    grad = to_fp32(tile[INDEX], dtype)
    gates = gates.slice(FRAGMENT_COLS * INDEX, FRAGMENT_COLS, 1)
    ups = ups.slice(FRAGMENT_COLS * INDEX, FRAGMENT_COLS, 1)
    gate, up = gates.load(FRAGMENT_LAYOUT).to(gl.float32), ups.load(FRAGMENT_LAYOUT).to(gl.float32)
    sigmoid, weighted_grad = _sigmoid(gate), grad * score[:, None]
    silu = gate * sigmoid
    activation = silu * up
    gates.store((weighted_grad * up * gl.fma(silu, 1 - sigmoid, sigmoid)).to(dtype))
    ups.store((weighted_grad * silu).to(dtype))
    even, odd = even_and_odd(grad * activation)
    # In fp16 a small score would make the activation underflow, so it stays unweighted there: see `experts.fp16`.
    kept = activation if dtype == gl.float16 else activation * score[:, None]
    return tile[:INDEX] + (pack(kept, dtype),) + tile[INDEX + 1 :], d_score + even + odd


@gluon.jit
def swiglu_backward(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """The tile is the activation's gradient, not yet weighted by the score. Each round takes one box, in these phases:

    0        start loading the box's gate and up from z; in the first round, the rows' slots too
    1        nothing, while those loads land
    2        in the first round, start loading the slots' scores
    3 to 6   compute two fragments in each; then store the gradients of gate and up to dz
    7        store the activation, if it is wanted; in the last round, the scores' gradient too
    """
    tile, score_bits, d_score = state
    first, second = _buffer(staging, 0), _buffer(staging, 1)
    box_col = col + round_ * BOX
    if PHASE == 0:
        _wait_for_stores(0)
        mbarrier.expect(staging.loaded, 2 * BOX_BYTES)
        tma_load(tensors.z, [row, box_col], staging.loaded, first)
        tma_load(tensors.z, [tensors.height + row, box_col], staging.loaded, second)
        if round_ == 0:
            # The slots wait in the scores' registers until phase 2, so that no phase stalls on a load of its own.
            slots = tensors.slot_of_row + opaque_i32(row) + gl.arange(0, BOX, ROW_LAYOUT)
            score_bits = gl.load(slots, mask=row < tensors.height, other=-1)
    elif PHASE == 2:
        if round_ == 0:
            score_bits = _to_bits(gl.load(tensors.scores + score_bits, mask=score_bits >= 0, other=0.0))
    elif PHASE == 7:
        if tensors.out is not None:
            _wait_for_stores(0)
            first.store(unpack_box(tile, 0, first.dtype))
            _start_store(tensors.out, row, box_col, first)
        tile = shift_boxes(tile)
        if (round_ == 3) & (row < tensors.height):
            terms = tensors.d_score_terms + (opaque_i32(col) // TILE_COLS).to(gl.int64) * tensors.height
            terms += opaque_i32(row)
            term = gl.convert_layout(gl.sum(d_score, 1), ROW_LAYOUT, assert_trivial=True)
            gl.store(terms + gl.arange(0, BOX, ROW_LAYOUT), term)
    elif PHASE >= 3:
        if PHASE == 3:
            mbarrier.wait(staging.loaded, round_ & 1)  # It flips once a round, and every tile has four rounds.
        for i in gl.static_range(2 * (PHASE - 3), 2 * (PHASE - 2)):
            score = _from_bits(score_bits, tensors.scores)
            tile, d_score = _swiglu_backward_fragment(tile, score, d_score, first, second, i)
        if PHASE == 6:
            _start_store(tensors.dz, row, box_col, first)
            tma_store(tensors.dz, [row, tensors.width + box_col], second)
    return State(tile, score_bits, d_score)
