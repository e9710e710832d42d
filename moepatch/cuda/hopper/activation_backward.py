"""The epilogue that takes the down projection's input gradient on through the activation. See `epilogues`."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moepatch.cuda.hopper.activation import sigmoid, value_and_slopes
from moepatch.cuda.hopper.aliases import tma_load, tma_store
from moepatch.cuda.hopper.boxes import BOX, BOX_BYTES, TILE_COLS
from moepatch.cuda.hopper.epilogues import OUT_OF_BOUNDS, Epilogue, State, buffer_of, start_store, wait_for_stores
from moepatch.cuda.hopper.registers import (
    FRAGMENT_COLS,
    FRAGMENT_LAYOUT,
    ROW_LAYOUT,
    even_and_odd,
    opaque_i32,
    pack,
    shift_boxes,
    to_fp32,
    unpack_box,
)

BACKWARD = gl.constexpr(Epilogue(rounds=4, phases=8))
BACKWARD_SLOWLY = gl.constexpr(Epilogue(rounds=4, phases=11))
SLOW_STEPS = gl.constexpr(4 * 11)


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
def _places(first, second, INDEX: gl.constexpr, COUNT: gl.constexpr = 1):
    """COUNT of the sixteen places for a fragment in the two buffers, from INDEX on."""
    return (first if INDEX < 8 else second).slice(INDEX % 8 * FRAGMENT_COLS, COUNT * FRAGMENT_COLS, 1)


@gluon.jit
def _two_fragments(first, second, INDEX: gl.constexpr):
    """Those in places INDEX and INDEX + 1, as [64, 8] each."""
    both = _places(first, second, INDEX, 2).load(FRAGMENT_LAYOUT)
    left, right = both.reshape(BOX, 2, FRAGMENT_COLS).permute(0, 2, 1).split()
    left = gl.convert_layout(left, FRAGMENT_LAYOUT, assert_trivial=True)
    return left, gl.convert_layout(right, FRAGMENT_LAYOUT, assert_trivial=True)


@gluon.jit
def _take_quarter(first, second, QUARTER: gl.constexpr):
    """Gate and up of two fragments. This also clears the four places that their interleaved gradients take.

    Gates that are in the way move to places that have been read. In pairs of places, the buffers hold:

        before quarter 0    g0 g1 g2 g3    u0 u1 u2 u3
        before quarter 1    d0 d0 g2 g3    g1 u1 u2 u3
        before quarter 2    d0 d0 d1 d1    g2 g3 u2 u3
        before quarter 3    d0 d0 d1 d1    d2 d2 g3 u3
    """
    gates = _two_fragments(first, second, 0 if QUARTER == 0 else 12 if QUARTER == 3 else 8)
    ups = _two_fragments(first, second, 8 + 2 * QUARTER)
    if QUARTER == 0:
        _places(first, second, 8, 2).store(_places(first, second, 2, 2).load(FRAGMENT_LAYOUT))
    elif QUARTER == 1:
        _places(first, second, 8, 4).store(_places(first, second, 4, 4).load(FRAGMENT_LAYOUT))
    elif QUARTER == 2:
        _places(first, second, 12, 2).store(_places(first, second, 10, 2).load(FRAGMENT_LAYOUT))
    return (gates[0], ups[0]), (gates[1], ups[1])


@gluon.jit
def _through_fragment(fragment, score, d_score, first, second, INDEX: gl.constexpr, constants, taken):
    """The backward for the tile's fragment INDEX. Returns the activation as a fragment, and the new `d_score` [64, 4].

    `score` is fp32 [64]. To save space, gate and up are replaced in the two buffers by their gradients.
    If they are interleaved, `taken` is the two, already read.
    """
    dtype: gl.constexpr = first.dtype
    FUNCTION: gl.constexpr = constants.function
    grad = to_fp32(fragment, dtype)
    if constants.interleaved:
        gate, up = taken[0].to(gl.float32), taken[1].to(gl.float32)
    else:
        gates, ups = _places(first, second, INDEX), _places(first, second, INDEX + 8)
        gate = gates.load(FRAGMENT_LAYOUT).to(gl.float32)
        up = ups.load(FRAGMENT_LAYOUT).to(gl.float32) if constants.gated else gate
    SILU: gl.constexpr = FUNCTION == "silu" and constants.alpha == 1 and constants.limit is None
    if SILU and constants.gated and constants.up_offset == 0 and not constants.interleaved:  # in fewer instructions
        share, weighted_grad = sigmoid(gate), grad * score[:, None]
        silu = gate * share
        activation = silu * up
        gates.store((weighted_grad * up * gl.fma(silu, 1 - share, share)).to(dtype))
        ups.store((weighted_grad * silu).to(dtype))
    else:
        activation, by_gate, by_up = value_and_slopes(gate, up, constants)
        d_gate, d_up = (grad * score[:, None] * by_gate).to(dtype), (grad * score[:, None] * by_up).to(dtype)
        if constants.interleaved:
            _places(first, second, 2 * INDEX, 2).store(gl.join(d_gate, d_up).reshape(BOX, 2 * FRAGMENT_COLS))
        else:
            gates.store(d_gate)
            if constants.gated:
                ups.store(d_up)
    even, odd = even_and_odd(grad * activation)
    # In fp16 a small score would make the activation underflow, so it stays unweighted there: see `experts.fp16`.
    kept = activation if dtype == gl.float16 else activation * score[:, None]
    return pack(kept, dtype), d_score + even + odd


@gluon.jit
def _store_dz(row, col, first, second, tensors):
    """`col` is the box's, in the activation."""
    if tensors.activation.interleaved:
        start_store(tensors.dz, row, 2 * col, first)
        tma_store(tensors.dz, [row, 2 * col + BOX], second)
    else:
        if tensors.width % TILE_COLS != 0:  # past its edge, the gate's gradient would land on up's
            col = gl.where(col < tensors.width, col, OUT_OF_BOUNDS)
        start_store(tensors.dz, row, col, first)
        if tensors.activation.gated:
            tma_store(tensors.dz, [row, tensors.width + col], second)


@gluon.jit
def _backward(
    round_, PHASE: gl.constexpr, state, row, col, staging, tensors, FIRST: gl.constexpr, FRAGMENTS: gl.constexpr
):
    """The tile is the activation's gradient, not yet weighted by the score. Each round takes one box, in these phases:

    0            start loading the box's gate and up from z; in the first round, the rows' slots too
    FIRST - 1    in the first round, start loading the slots' scores
    FIRST on     compute FRAGMENTS of the box's eight in each; then store the gradients of gate and up to dz
    LAST         store the activation, if it is wanted; in the last round, the scores' gradient too
    """
    LAST: gl.constexpr = FIRST + 8 // FRAGMENTS
    tile, score_bits, d_score = state
    first, second = buffer_of(staging, 0), buffer_of(staging, 1)
    box_col = col + round_ * BOX
    if PHASE == 0:
        wait_for_stores(0)
        mbarrier.expect(staging.loaded, (2 if tensors.activation.gated else 1) * BOX_BYTES)
        tma_load(tensors.z, [row, box_col], staging.loaded, first)
        if tensors.activation.gated:
            tma_load(tensors.z, [tensors.height + row, box_col], staging.loaded, second)
        if round_ == 0:
            # The slots wait in the scores' registers for a while, so that no phase stalls on a load of its own.
            slots = tensors.slot_of_row + opaque_i32(row) + gl.arange(0, BOX, ROW_LAYOUT)
            score_bits = gl.load(slots, mask=row < tensors.height, other=-1)
    elif PHASE == FIRST - 1:
        if round_ == 0:
            score_bits = _to_bits(gl.load(tensors.scores + score_bits, mask=score_bits >= 0, other=0.0))
    elif PHASE == LAST:
        if tensors.out is not None:
            wait_for_stores(0)
            kept = unpack_box(tile, 0, first.dtype)
            if tensors.activation.interleaved:  # In the layout of `_take_quarter`, it needs no addresses of its own.
                kept = gl.convert_layout(kept, FRAGMENT_LAYOUT)
            first.store(kept)
            start_store(tensors.out, row, box_col, first)
        tile = shift_boxes(tile)
        if (round_ == 3) & (row < tensors.height):
            terms = tensors.d_score_terms + (opaque_i32(col) // TILE_COLS).to(gl.int64) * tensors.height
            terms += opaque_i32(row)
            term = gl.convert_layout(gl.sum(d_score, 1), ROW_LAYOUT, assert_trivial=True)
            gl.store(terms + gl.arange(0, BOX, ROW_LAYOUT), term)
    elif PHASE >= FIRST:
        if PHASE == FIRST:
            mbarrier.wait(staging.loaded, round_ & 1)  # It flips once a round, and every tile has four rounds.
        for i in gl.static_range(FRAGMENTS * (PHASE - FIRST), FRAGMENTS * (PHASE - FIRST + 1)):
            if not tensors.activation.interleaved:
                own = ()
            elif i % 2 == 0:
                own, following = _take_quarter(first, second, i // 2)
                if FRAGMENTS == 1:  # Kept in registers, ptxas would move their work into this phase.
                    both = gl.join(following[0], following[1]).permute(0, 2, 1).reshape(BOX, 2 * FRAGMENT_COLS)
                    _places(first, second, 2 * i + 2, 2).store(both)
            else:
                own = _two_fragments(first, second, 2 * i) if FRAGMENTS == 1 else following
            fragment, score = tile[i], _from_bits(score_bits, tensors.scores)
            if tensors.width % TILE_COLS != 0:  # past the edge lies another expert's product, which may be NaN
                fragment = gl.where(box_col < tensors.width, fragment, 0)
            fragment, d_score = _through_fragment(fragment, score, d_score, first, second, i, tensors.activation, own)
            # Triton 3.9 would otherwise put off both until the last phase, and spill what they are made from.
            d_score = opaque_i32(d_score.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
            if tensors.out is not None:
                fragment = opaque_i32(fragment)
            tile = tile[:i] + (fragment,) + tile[i + 1 :]
        if PHASE == LAST - 1:
            _store_dz(row, box_col, first, second, tensors)
    return State(tile, score_bits, d_score)


@gluon.jit
def backward(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    return _backward(round_, PHASE, state, row, col, staging, tensors, 3, 2)


@gluon.jit
def backward_slowly(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """In more and shorter phases, for tiles that have the steps. Two fragments can outlast a step."""
    return _backward(round_, PHASE, state, row, col, staging, tensors, 2, 1)
