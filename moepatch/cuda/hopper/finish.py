"""What becomes of a held tile, in rounds of phases. A phase runs beside one step of the next tile, and should fit it.

Each of these takes the round, the phase, the state, the tile's place, the multiplier's desk and what to write to, and
returns the state. The state is the held parts, the bits of each row's score, and each thread's share of its gradient.
The desk is two boxes of shared memory, through which everything leaves, and a barrier.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from moepatch.cuda.hopper.held import PART, PART_LAYOUT, ROW_LAYOUT, afresh, move_up, pack, pairs, unpack, widen
from moepatch.cuda.hopper.names import barrier, tma_load, tma_store
from moepatch.cuda.hopper.ring import BOX, BOX_BYTES


@gluon.jit
def _box(desk, which):
    return desk[0].index(desk[1] + which)


@gluon.jit
def _wait_for_stores(PENDING: gl.constexpr):
    """Until all but the last PENDING have left the desk. Only the thread that started them knows."""
    tma.store_wait(PENDING)
    barrier()


@gluon.jit
def _send(target, row, col, box):
    """The fence also covers the desk's other box."""
    fence_async_shared()
    barrier()
    tma_store(target, [row, col], box)


@gluon.jit
def store(turn, PHASE: gl.constexpr, state, row, col, desk, targets):
    """A round of one phase for each of the four boxes."""
    box = _box(desk, turn & 1)
    _wait_for_stores(1)
    box.store(unpack(state[0][:8], box.dtype))
    _send(targets[0], row, col + turn * BOX, box)
    return move_up(state[0]), state[1], state[2]


@gluon.jit
def store_transposed(turn, PHASE: gl.constexpr, state, row, col, desk, targets):
    box = _box(desk, turn & 1)
    _wait_for_stores(1)
    box.permute((1, 0)).store(unpack(state[0][:8], box.dtype))
    _send(targets[0], col + turn * BOX, row, box)
    return move_up(state[0]), state[1], state[2]


@gluon.jit
def _sigmoid(x):
    """Triton's, less the instructions that keep subnormal results, which are most of them."""
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return gl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], gl.float32, is_pure=True, pack=1)


@gluon.jit
def activation(turn, PHASE: gl.constexpr, state, row, col, desk, targets):
    """Two rounds of four phases, for two boxes of gate and two of up: a pair goes to z, and then its SwiGLU to a."""
    a, z, height = targets[:3]
    held, first, second = state[0], _box(desk, 0), _box(desk, 1)
    col += turn * BOX
    if PHASE == 0 and z is not None:
        _wait_for_stores(0)
        first.store(unpack(held[:8], a.dtype))
        second.store(unpack(held[16:24], a.dtype))
        _send(z, row, col, first)
        tma_store(z, [height + row, col], second)
    if PHASE == 2:
        _wait_for_stores(0)
    if PHASE >= 2:
        for part in gl.static_range(4 * PHASE - 8, 4 * PHASE - 4):
            gate, up = widen(held[part], a.dtype), widen(held[part + 16], a.dtype)
            first.slice(PART * part, PART, 1).store((gate * _sigmoid(gate) * up).to(a.dtype))
    if PHASE == 3:
        _send(a, row, col, first)
        held = held[8:16] + held[8:16] + held[24:] + held[24:]
    return held, state[1], state[2]


@gluon.jit
def _as_bits(values):
    """Unlike a conversion, this need not wait for values that are still being loaded."""
    return values.to(gl.uint32 if values.dtype == gl.float32 else gl.uint16, bitcast=True).to(gl.int32)


@gluon.jit
def _as_number(bits, source):
    dtype: gl.constexpr = source.dtype.element_ty
    return bits.to(gl.int32 if dtype == gl.float32 else gl.int16).to(dtype, bitcast=True).to(gl.float32)


@gluon.jit
def _through_swiglu(held, score, d_score, gates, ups, AT: gl.constexpr):
    """Overwrites a part of gate and up with their gradients, and the held part with the kept activation."""
    dtype: gl.constexpr = gates.dtype
    grad, gates, ups = widen(held[AT], dtype), gates.slice(PART * AT, PART, 1), ups.slice(PART * AT, PART, 1)
    gate, up = gates.load(PART_LAYOUT).to(gl.float32), ups.load(PART_LAYOUT).to(gl.float32)
    sigmoid, scaled = _sigmoid(gate), grad * score[:, None]
    glu = gate * sigmoid
    a = glu * up
    gates.store((scaled * up * gl.fma(glu, 1 - sigmoid, sigmoid)).to(dtype))
    ups.store((scaled * glu).to(dtype))
    even, odd = pairs(grad * a)
    kept = a if dtype == gl.float16 else a * score[:, None]  # `experts.fp16` says why
    return held[:AT] + (pack(kept, dtype),) + held[AT + 1 :], d_score + even + odd


@gluon.jit
def activation_grad(turn, PHASE: gl.constexpr, state, row, col, desk, targets):
    """A round of eight phases for each of the four boxes: ask for z, wait twice, work through its parts, store."""
    weighted, z, height, dz, scores, d_score_terms, slot_of_row, I = targets
    held, score, d_score = state
    first, second, arrived = _box(desk, 0), _box(desk, 1), desk[2]
    at = col + turn * BOX
    if PHASE == 0:
        _wait_for_stores(0)
        mbarrier.expect(arrived, 2 * BOX_BYTES)
        tma_load(z, [row, at], arrived, first)
        tma_load(z, [height + row, at], arrived, second)
        if turn == 0:  # the slots borrow the scores' registers, so that neither load is waited for
            score = gl.load(slot_of_row + afresh(row) + gl.arange(0, BOX, ROW_LAYOUT), mask=row < height, other=-1)
    elif PHASE == 2:
        if turn == 0:
            score = _as_bits(gl.load(scores + score, mask=score >= 0, other=0.0))
    elif PHASE == 7:
        if weighted is not None:
            _wait_for_stores(0)
            first.store(unpack(held[:8], z.dtype))
            _send(weighted, row, at, first)
        held = move_up(held)
        if (turn == 3) & (row < height):
            terms = d_score_terms + (afresh(col) // (4 * BOX)).to(gl.int64) * height + afresh(row)
            term = gl.convert_layout(gl.sum(d_score, 1), ROW_LAYOUT, assert_trivial=True)
            gl.store(terms + gl.arange(0, BOX, ROW_LAYOUT), term)
    elif PHASE >= 3:
        if PHASE == 3:
            mbarrier.wait(arrived, turn & 1)
        for part in gl.static_range(2 * PHASE - 6, 2 * PHASE - 4):
            held, d_score = _through_swiglu(held, _as_number(score, scores), d_score, first, second, part)
        if PHASE == 6:
            _send(dz, row, at, first)
            tma_store(dz, [row, I + at], second)
    return held, score, d_score
