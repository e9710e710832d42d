"""What becomes of a held tile, in pieces that each take less time than a step of the next tile.

Each of these takes the piece's number, the state, the tile's place, the multiplier's desk and what to write to, and
returns the state. The state is the held parts and two values for each row. The desk is two boxes of shared memory,
through which everything leaves, and a barrier.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from moepatch.cuda.hopper.held import PART, PART_LAYOUT, ROW_LAYOUT, as_box, move_up, pack, widen
from moepatch.cuda.hopper.ring import BOX, BOX_BYTES


@gluon.jit
def _box(desk, which):
    return desk[0].index(desk[1] + which)


@gluon.jit
def _send(target, row, col, box):
    """The fence also covers the desk's other box."""
    fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(target, [row, col], box)


@gluon.jit
def store(piece, state, row, col, desk, targets):
    """Four pieces."""
    box = _box(desk, piece & 1)
    tma.store_wait(1)
    box.store(as_box(state[0], box.dtype))
    _send(targets[0], row, col + piece * BOX, box)
    return move_up(state[0], 1), state[1], state[2]


@gluon.jit
def store_transposed(piece, state, row, col, desk, targets):
    """Four pieces."""
    box = _box(desk, piece & 1)
    tma.store_wait(1)
    box.permute((1, 0)).store(as_box(state[0], box.dtype))
    _send(targets[0], col + piece * BOX, row, box)
    return move_up(state[0], 1), state[1], state[2]


@gluon.jit
def _sigmoid(x):
    """Triton's, less the instructions that keep subnormal results, which are most of them."""
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return gl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], gl.float32, is_pure=True, pack=1)


@gluon.jit
def activation(piece, state, row, col, desk, targets):
    """Four pieces, for a tile whose boxes are gate, up, gate and up: a pair goes to z, and then its SwiGLU to a."""
    a, z, height = targets[:3]
    held, first, second = state[0], _box(desk, 0), _box(desk, 1)
    col += piece // 2 * BOX
    if piece % 2 == 0:
        if z is not None:
            tma.store_wait(0)
            first.store(as_box(held, a.dtype))
            second.store(as_box(held[4:], a.dtype))
            _send(z, row, col, first)
            tma.async_copy_shared_to_global(z, [height + row, col], second)
    else:
        activated = ()
        for part in gl.static_range(4):
            gate, up = widen(held[part], a.dtype), widen(held[part + 4], a.dtype)
            activated += (pack(gate * _sigmoid(gate) * up, a.dtype),)
        tma.store_wait(0)
        first.store(as_box(activated, a.dtype))
        _send(a, row, col, first)
        held = move_up(held, 2)
    return held, state[1], state[2]


@gluon.jit
def _through_swiglu(held, score, d_score, gates, ups, AT: gl.constexpr):
    """Overwrites a part of gate and up with their gradients, and the held part with score * activation."""
    dtype: gl.constexpr = gates.dtype
    grad, gates, ups = widen(held[AT], dtype), gates.slice(PART * AT, PART, 1), ups.slice(PART * AT, PART, 1)
    gl.thread_barrier()  # or ptxas works on several parts at once, and spills
    gate, up = gates.load(PART_LAYOUT).to(gl.float32), ups.load(PART_LAYOUT).to(gl.float32)
    sigmoid, scaled = _sigmoid(gate), grad * score[:, None]
    glu = gate * sigmoid
    a = glu * up
    gates.store((scaled * up * gl.fma(glu, 1 - sigmoid, sigmoid)).to(dtype))
    ups.store((scaled * glu).to(dtype))
    weighted = (pack(a * score[:, None], dtype),)
    return held[:AT] + weighted + held[AT + 1 :], d_score + gl.sum(grad * a, 1)


@gluon.jit
def activation_grad(piece, state, row, col, desk, targets):
    """Six pieces for each of the four boxes: ask for z, wait twice, work through each half, and store s * a."""
    weighted, z, height, dz, scores, d_score_terms, slot_of_row, I = targets
    held, score, d_score = state
    first, second, arrived = _box(desk, 0), _box(desk, 1), desk[2]
    box, phase = piece // 6, piece % 6
    rows, at = row + gl.arange(0, BOX, ROW_LAYOUT), col + box * BOX
    if phase == 0:
        tma.store_wait(0)
        mbarrier.expect(arrived, 2 * BOX_BYTES)
        tma.async_copy_global_to_shared(z, [row, at], arrived, first)
        tma.async_copy_global_to_shared(z, [height + row, at], arrived, second)
    elif piece == 1:  # the slots borrow the scores' registers, so that neither load is waited for
        score = gl.load(slot_of_row + rows).to(gl.float32, bitcast=True)
    elif piece == 2:
        slots = score.to(gl.int32, bitcast=True)
        score = gl.load(scores + slots, mask=slots >= 0, other=0.0).to(gl.float32)
    elif phase == 3:
        mbarrier.wait(arrived, box & 1)
        for part in gl.static_range(2):
            held, d_score = _through_swiglu(held, score, d_score, first, second, part)
    elif phase == 4:
        for part in gl.static_range(2, 4):
            held, d_score = _through_swiglu(held, score, d_score, first, second, part)
        _send(dz, row, at, first)
        tma.async_copy_shared_to_global(dz, [row, I + at], second)
    elif phase == 5:
        if weighted is not None:
            tma.store_wait(0)
            first.store(as_box(held, z.dtype))
            _send(weighted, row, at, first)
        held = move_up(held, 1)
        if box == 3:
            gl.store(d_score_terms + (col // (4 * BOX)).to(gl.int64) * height + rows, d_score)
    return held, score, d_score
