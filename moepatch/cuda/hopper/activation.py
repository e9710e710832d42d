"""The up projection's epilogues, which store the activation and what its backward needs. See `epilogues`."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.activation import activate, apply_function
from moepatch.cuda.hopper.aliases import tma_store
from moepatch.cuda.hopper.boxes import BOX, TILE_COLS
from moepatch.cuda.hopper.epilogues import Epilogue, State, buffer_of, start_store, wait_for_stores
from moepatch.cuda.hopper.registers import (
    FRAGMENT_COLS,
    opaque_i32,
    separate,
    shift_boxes,
    shift_halves,
    to_fp32,
    unpack_box,
)

GATED = gl.constexpr(Epilogue(rounds=2, phases=4))
GATED_SLOWLY = gl.constexpr(Epilogue(rounds=2, phases=6))
UNGATED = gl.constexpr(Epilogue(rounds=4, phases=2))


class Constants(NamedTuple):
    """An `ops.Activation`, and how the up projection's columns lie."""

    function: str
    limit: float | None
    cap_last: bool
    alpha: float
    up_offset: float
    gated: bool
    interleaved: bool


@gluon.jit
def sigmoid(x):
    """1 / (1 + 2^(-x log2 e)). Triton's own spends most of its instructions on keeping subnormal results."""
    code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return gl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], gl.float32, is_pure=True, pack=1)


@gluon.jit
def value_and_slopes(gate, up, constants):
    """In fp32: the activation, and its derivatives by gate and by up. Without a gate, `up` is ignored."""
    FUNCTION: gl.constexpr = constants.function
    if constants.gated:
        value, by_gate, by_up = activate(
            gate, up, FUNCTION, constants.limit, constants.cap_last, constants.alpha, constants.up_offset,
            sigmoid_of=sigmoid,
        )  # fmt: skip
    else:
        value, by_gate = apply_function(gate, FUNCTION, constants.alpha, sigmoid)
        by_up = by_gate
    return value, by_gate, by_up


@gluon.jit
def mark_clamped(tile, constants):
    """Put infinity for each value of the fp32 tile that is past the limit. Rounded, it could land on the limit."""
    lanes = gl.arange(0, TILE_COLS, gl.SliceLayout(0, tile.type.layout))[None, :]
    is_up = (lanes & (1 if constants.interleaved else TILE_COLS // 2)) != 0
    past = gl.where(is_up, gl.abs(tile), 0.0 if constants.cap_last else tile) > constants.limit
    return gl.where(past, tile * float("inf"), tile)


@gluon.jit
def _gated(round_, PHASE: gl.constexpr, state, row, col, staging, tensors, FRAGMENTS: gl.constexpr):
    """The tile is two boxes of gate and then the matching two of up, or the columns of both in turns.

    Each round takes one box of each, in these phases:

    0      separate them, if they are in turns; store both to z, if the backward will need them
    1      nothing, while those stores drain
    2 on   compute the activation, FRAGMENTS of the box's eight in each; then store it to `out`
    """
    dtype: gl.constexpr = tensors.out.dtype
    INTERLEAVED: gl.constexpr = tensors.activation.interleaved
    tile, first, second = state.tile, buffer_of(staging, 0), buffer_of(staging, 1)
    col += round_ * BOX
    UP_BOX: gl.constexpr = 1 if INTERLEAVED else 2
    if PHASE == 0 and INTERLEAVED:
        tile = separate(tile[:16]) + tile[16:]
    if PHASE == 0 and tensors.z is not None:
        wait_for_stores(0)
        first.store(unpack_box(tile, 0, dtype))
        second.store(unpack_box(tile, UP_BOX, dtype))
        start_store(tensors.z, row, col, first)
        tma_store(tensors.z, [tensors.height + row, col], second)
    if PHASE == 2:
        wait_for_stores(0)
    if PHASE >= 2:
        for i in gl.static_range(FRAGMENTS * (PHASE - 2), FRAGMENTS * (PHASE - 1)):
            gate, up = tile[i], tile[i + 8 * UP_BOX]
            if INTERLEAVED and dtype == gl.float16:  # LLVM would keep them unpacked between phases, and spill.
                gate, up = opaque_i32(gate), opaque_i32(up)
            gate, up = to_fp32(gate, dtype), to_fp32(up, dtype)
            value = value_and_slopes(gate, up, tensors.activation)[0]
            first.slice(FRAGMENT_COLS * i, FRAGMENT_COLS, 1).store(value.to(dtype))
    if FRAGMENTS * (PHASE - 1) == 8:
        start_store(tensors.out, row, col, first)
        tile = tile[16:] + tile[16:] if INTERLEAVED else shift_halves(tile)
    return State(tile, state.score_bits, state.d_score)


@gluon.jit
def gated(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    return _gated(round_, PHASE, state, row, col, staging, tensors, 4)


@gluon.jit
def gated_slowly(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """In more and shorter phases. Clamps double the instructions, and half a box would then outlast a step."""
    return _gated(round_, PHASE, state, row, col, staging, tensors, 2)


@gluon.jit
def ungated(round_, PHASE: gl.constexpr, state, row, col, staging, tensors):
    """Each round takes one box. Phase 0 stores it to z, if the backward will need it, and phase 1 its activation."""
    dtype: gl.constexpr = tensors.out.dtype
    tile, first, second = state.tile, buffer_of(staging, 0), buffer_of(staging, 1)
    col += round_ * BOX
    if PHASE == 0 and tensors.z is not None:
        wait_for_stores(1)
        first.store(unpack_box(tile, 0, dtype))
        start_store(tensors.z, row, col, first)
    if PHASE == 1:
        wait_for_stores(0 if tensors.z is None else 1)
        for i in gl.static_range(8):
            z = to_fp32(tile[i], dtype)
            value = value_and_slopes(z, z, tensors.activation)[0]
            second.slice(FRAGMENT_COLS * i, FRAGMENT_COLS, 1).store(value.to(dtype))
        start_store(tensors.out, row, col, second)
        tile = shift_boxes(tile)
    return State(tile, state.score_bits, state.d_score)
