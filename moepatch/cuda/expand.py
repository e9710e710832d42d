"""Expand packed weights into floats, bit for bit as `ops.formats` defines them, for the length of one product.

The floats of the small formats are rebuilt from their bits, so no card needs instructions for FP8 or FP4.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import INTERPRETED
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import on_device
from moepatch.ops import formats
from moepatch.ops.packed import WORD, Packed

_BLOCK = 512
"""Words for each program."""
_WORD = tl.constexpr(WORD)
_NESTED_GROUP = tl.constexpr(formats.NESTED_GROUP)
_COMPILED = tl.constexpr(not INTERPRETED)
_MOST_PARTS = 6


@triton.jit
def _as_fp16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e2m1(nibbles):
    """Its exponent and mantissa become those of an fp16 number, subnormal or not, which is 2^14 times too small."""
    return _as_fp16((nibbles & 8) << 12 | (nibbles & 7) << 9) * 16384.0


@triton.jit
def _e4m3(codes):
    """As `_e2m1`. The largest code is not a number."""
    codes = codes.to(tl.int32)
    return tl.where(codes & 127 == 127, float("nan"), _as_fp16((codes & 128) << 8 | (codes & 127) << 7) * 256.0)


@triton.jit
def _power_of_two(exponents):
    """The smallest is a subnormal number in fp32."""
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _rounded_product(a, b):
    """A product that the compiler cannot fuse with the sum after it, which would skip a rounding."""
    if _COMPILED:
        product = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        product = a * b
    return product


@triton.jit
def _rounded(values, ROUNDING: tl.constexpr):
    """bf16 by its bits, since the interpreter's cast truncates."""
    if ROUNDING == "bfloat16":
        bits = values.to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, nearest, values)
    elif ROUNDING == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _nibbles(codes, word, HIGH_FIRST: tl.constexpr):
    lanes = tl.arange(0, _WORD)[None, :]
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + word)[:, None]
    return words >> 4 * (lanes ^ 1 if HIGH_FIRST else lanes) & 15


@triton.jit
def _expand_kernel(
    out, counts, codes, scales, third, outer_scales, outer_table, offsets,
    FORMAT: tl.constexpr, ROUNDING: tl.constexpr, MATRIX: tl.constexpr, PIECE: tl.constexpr, GROUP: tl.constexpr,
    SCALES: tl.constexpr, ROW: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`third` is the format's third part. A MATRIX, a GROUP and so on are counted in words, and a PIECE in groups."""
    matrix = tl.program_id(1)
    if counts is not None:
        if tl.load(counts + matrix) == 0:
            return
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = own < MATRIX
    if MATRIX % BLOCK != 0:
        own = tl.where(inside, own, 0)  # so that no load needs a mask
    word = matrix.to(tl.int64) * MATRIX + own
    group = matrix * (MATRIX // GROUP) + own // GROUP
    piece, within = group // PIECE, group % PIECE
    lanes = tl.arange(0, _WORD)[None, :]

    if FORMAT == "Bnb4":
        scale = tl.load(scales + group)
        if offsets is not None:
            outer = tl.load(outer_scales + piece * tl.cdiv(PIECE, _NESTED_GROUP) + within // _NESTED_GROUP)
            entry = tl.load(outer_table + piece * 256 + scale.to(tl.int32))
            scale = _rounded_product(entry, outer) + tl.load(offsets + piece)
        values = tl.load(third + (piece * 16)[:, None] + _nibbles(codes, word, True))
    elif FORMAT == "Mxfp4":
        values, scale = _e2m1(_nibbles(codes, word, False)), _power_of_two(tl.load(scales + group))
    elif FORMAT == "Nvfp4":
        values = _e2m1(_nibbles(codes, word, False))
        scale = tl.math.div_rn(_e4m3(tl.load(scales + group)), tl.load(third + piece))
    elif FORMAT == "Int4":
        values, scale = (_nibbles(codes, word, False) - 8).to(tl.float32), tl.load(scales + group).to(tl.float32)
    else:
        row, column = within // (ROW // GROUP), within % (ROW // GROUP) * GROUP
        block = row // BLOCK_ROWS * tl.cdiv(ROW, BLOCK_COLUMNS) + column // BLOCK_COLUMNS
        values = _e4m3(tl.load(codes + word[:, None] * _WORD + lanes))
        scale = tl.load(scales + piece * SCALES + block).to(tl.float32)
    tl.store(out + word[:, None] * _WORD + lanes, _rounded(values * scale[:, None], ROUNDING), mask=inside[:, None])


def expand(packed: Packed, dtype: torch.dtype, counts: Tensor | None = None) -> Tensor:
    """[matrices, rows, columns]. Given `counts`, a matrix whose count is 0 is skipped, and holds anything."""
    return _expand(packed.tensors[0], packed, dtype, counts)


@on_device
def _expand(like: Tensor, packed: Packed, dtype: torch.dtype, counts: Tensor | None) -> Tensor:
    encoding = packed.encoding
    form, (count, rows, columns) = encoding.format, encoding.size
    codes, *others = packed.parts()
    if codes.data_ptr() % 4:  # as a view of a mapped file may be
        codes = codes.clone()
    out, words = like.new_empty(encoding.size, dtype=dtype), rows * columns // WORD
    rounding = "" if encoding.rounding in (dtype, torch.float32) else str(encoding.rounding).removeprefix("torch.")
    blocks = 0, 0, 0, 0
    if isinstance(form, formats.Fp8Block):
        blocks = others[0].numel() // encoding.pieces, form.columns // WORD, form.block_rows, form.block_columns // WORD
    launch(
        _expand_kernel, (ceil_div(words, _BLOCK), count),
        out, counts, codes, *others, *[None] * (_MOST_PARTS - 1 - len(others)),
        type(form).__name__, rounding, words, encoding.per_piece // form.group, form.group // WORD, *blocks, _BLOCK,
    )  # fmt: skip
    return out
