"""A consumer's finished 64 x 256 tile, rounded to 16 bits and packed two values to a register.

The fp32 accumulator takes 128 of a thread's registers. The packed tile takes 64 more, so it can wait for its epilogue
while the accumulator already sums the next tile. Unpacked, each 16-bit value would take a register, and they would
spill.

The packed tile is a tuple of 32 fragments, from left to right, so eight fragments make a box. A fragment is 64 x 8
values, held as int32 [64, 4]. wgmma leaves each thread with pairs of neighbouring columns, so only `separate` moves
data between threads.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moepatch.cuda.hopper.boxes import BOX

FRAGMENT_COLS = gl.constexpr(8)
FRAGMENT_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
ROW_LAYOUT = gl.constexpr(gl.SliceLayout(1, FRAGMENT_LAYOUT))
"""For a vector [64] with one value for each row of a fragment."""


@gluon.jit
def even_and_odd(values):
    """[64, 8] -> its even and its odd columns, [64, 4] each."""
    values = gl.convert_layout(values, FRAGMENT_LAYOUT, assert_trivial=True)
    return values.reshape(BOX, FRAGMENT_COLS // 2, 2).split()


@gluon.jit
def pack_pair(low, high, dtype: gl.constexpr):
    """Two fp32 values, rounded to `dtype`, in one word."""
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def pack(values, dtype: gl.constexpr):
    """fp32 [64, 8] -> a fragment of `dtype`, with the even columns in the low halves of its words."""
    even, odd = even_and_odd(values)
    return pack_pair(even, odd, dtype)


@gluon.jit
def _interleave(even, odd, dtype: gl.constexpr):
    """The bits of the even and the odd columns, [64, 4] each -> `dtype` [64, 8]."""
    values = gl.join(even, odd).reshape(BOX, FRAGMENT_COLS).to(dtype, bitcast=True)
    return gl.convert_layout(values, FRAGMENT_LAYOUT, assert_trivial=True)


@gluon.jit
def _unpack_fragment(fragment, dtype: gl.constexpr):
    """A fragment -> `dtype` [64, 8]."""
    return _interleave(fragment.to(gl.int16), (fragment >> 16).to(gl.int16), dtype)


@gluon.jit
def to_fp32(fragment, dtype: gl.constexpr):
    """A fragment of `dtype` -> fp32 [64, 8]."""
    if dtype == gl.bfloat16:  # A bf16 is the high half of an fp32, so a shift or a mask converts it.
        values = _interleave(fragment << 16, fragment & -65536, gl.float32)
    else:
        values = _unpack_fragment(fragment, dtype).to(gl.float32)
    return values


@gluon.jit
def pack_tile(tile, dtype: gl.constexpr):
    """fp32 [64, 8 * n] -> a tuple of n fragments. Registers cannot be sliced, so this halves the tile recursively."""
    if tile.shape[1] == FRAGMENT_COLS:
        fragments = (pack(tile, dtype),)
    else:
        left, right = tile.reshape(BOX, 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        fragments = pack_tile(left, dtype) + pack_tile(right, dtype)
    return fragments


@gluon.jit
def unpack(fragments, dtype: gl.constexpr):
    """A tuple of n fragments -> `dtype` [64, 8 * n]."""
    if len(fragments) == 1:
        matrix = _unpack_fragment(fragments[0], dtype)
    else:
        left = unpack(fragments[: len(fragments) // 2], dtype)
        right = unpack(fragments[len(fragments) // 2 :], dtype)
        matrix = gl.join(left, right).permute(0, 2, 1).reshape(BOX, len(fragments) * FRAGMENT_COLS)
    return matrix


@gluon.jit
def unpack_box(tile, INDEX: gl.constexpr, dtype: gl.constexpr):
    """Box INDEX of a packed tile, as `dtype` [64, 64]."""
    return unpack(tile[8 * INDEX : 8 * INDEX + 8], dtype)


@gluon.jit
def permute_bytes(low, high, selector):
    """Each of the selector's lowest four nibbles picks one of the eight bytes."""
    code: gl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, selector], gl.int32, is_pure=True, pack=1)


@gluon.jit
def separate(fragments):
    """2n fragments -> n of their even columns, and then n of their odd ones. This shuffles words within each warp."""
    evens, odds = (), ()
    for i in gl.static_range(0, len(fragments), 2):
        words = gl.join(fragments[i], fragments[i + 1]).permute(0, 2, 1).reshape(BOX, FRAGMENT_COLS)
        low, high = even_and_odd(gl.convert_layout(words, FRAGMENT_LAYOUT))
        evens += (permute_bytes(low, high, 0x5410),)
        odds += (permute_bytes(low, high, 0x7632),)
    return evens + odds


@gluon.jit
def shift_boxes(tile):
    """Boxes (0, 1, 2, 3) of a packed tile -> (1, 2, 3, 3).

    Registers cannot be indexed at run time. So a loop over the boxes always works on box 0, and shifts the next one
    there. The last box is repeated only so that the tuple keeps its length.
    """
    return tile[8:] + tile[24:]


@gluon.jit
def shift_halves(tile):
    """Boxes (0, 1, 2, 3) -> (1, 1, 3, 3): `shift_boxes` for a loop that works on boxes 0 and 2 together."""
    return tile[8:16] + tile[8:16] + tile[24:] + tile[24:]


@gluon.jit
def opaque_i32(number):
    """An optimisation barrier: returns `number`, through an instruction that the compilers cannot look into.

    It stops LLVM from hoisting the addresses that depend on a loop's counter, which would spill registers. It also
    avoids a crash of Triton 3.6 on a loop that it can prove to run only once.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, is_pure=False, pack=1)
