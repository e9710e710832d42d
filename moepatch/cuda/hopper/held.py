"""A finished tile of 64 x 256, held in registers: four boxes of eight parts, with two 16-bit values to a word.

Unpacked, each value would take a whole register, and the next tile's sums would not fit beside them.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.hopper.ring import BOX

PART = gl.constexpr(8)
PART_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
ROW_LAYOUT = gl.constexpr(gl.SliceLayout(1, PART_LAYOUT))


@gluon.jit
def pairs(part):
    """The even and the odd columns, of which each thread has one."""
    return gl.convert_layout(part, PART_LAYOUT, assert_trivial=True).reshape(BOX, PART // 2, 2).split()


@gluon.jit
def pack(part, dtype: gl.constexpr):
    """fp32 [64, 8] -> int32 [64, 4]"""
    even, odd = pairs(part)
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _interleave(even, odd, dtype: gl.constexpr):
    values = gl.join(even, odd).reshape(BOX, PART).to(dtype, bitcast=True)
    return gl.convert_layout(values, PART_LAYOUT, assert_trivial=True)


@gluon.jit
def _unpack(packed, dtype: gl.constexpr):
    return _interleave(packed.to(gl.int16), (packed >> 16).to(gl.int16), dtype)


@gluon.jit
def widen(packed, dtype: gl.constexpr):
    """int32 [64, 4] -> fp32 [64, 8]"""
    if dtype == gl.bfloat16:
        part = _interleave(packed << 16, packed & -65536, gl.float32)
    else:
        part = _unpack(packed, dtype).to(gl.float32)
    return part


@gluon.jit
def hold(tile, dtype: gl.constexpr):
    if tile.shape[1] == PART:
        parts = (pack(tile, dtype),)
    else:
        left, right = tile.reshape(BOX, 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        parts = hold(left, dtype) + hold(right, dtype)
    return parts


@gluon.jit
def unpack(parts, dtype: gl.constexpr):
    """Parts side by side, as one matrix."""
    if len(parts) == 1:
        matrix = _unpack(parts[0], dtype)
    else:
        left, right = unpack(parts[: len(parts) // 2], dtype), unpack(parts[len(parts) // 2 :], dtype)
        matrix = gl.join(left, right).permute(0, 2, 1).reshape(BOX, len(parts) * PART)
    return matrix


@gluon.jit
def move_up(parts):
    """Registers cannot be indexed at run time, so the next box moves to the front. What is left behind is stale."""
    return parts[8:] + parts[24:]


@gluon.jit
def afresh(number):
    """The same number, but the compilers cannot tell.

    Else LLVM works out a loop's addresses ahead, and they spill; and Triton 3.6 crashes on a loop of one round.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, is_pure=False, pack=1)
