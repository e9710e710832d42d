"""Packed weights as the decoder takes them: their own codes, and one fp32 scale for every 64 values."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from moepatch.cuda.decode import arguments_of, scales_of
from moepatch.cuda.experts.operands import aligned
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.hopper.boxes import BOX, TmaArray
from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.ops import formats
from moepatch.ops.packed import WORD, Packed

_BOX_WORDS = tl.constexpr(BOX.value // WORD)
_ROWS = 64
_MOST_ROWS: dict[type, int] = {formats.Bnb4: 320, formats.Fp8Block: 448}
"""For each expert, on average. The decoder works anew for each pair of tiles, so with more, expanding is faster."""
_FLOATS = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32)
_CODES = {size: gl.NVMMASharedLayout(swizzle_byte_width=size, element_bitwidth=8) for size in (32, 64)}


class Descriptors(NamedTuple):
    codes: TmaArray
    """Of [E * rows, bytes]."""
    scales: TmaArray | None = None
    """Of [columns / 64, E * rows]. That way round, TMA can fetch those of a box."""
    table: TmaArray | None = None
    """Of bitsandbytes' [pieces, 16]."""


def is_decoded(w: Packed, dtype: torch.dtype, order: Order) -> bool:
    """bitsandbytes' formats and FP8, if a box's row has one scale, an expert one table, and a value one rounding."""
    form, size, pieces, rounding = w.encoding
    if order.rows_per_expert > _MOST_ROWS.get(type(form), -1) or (isinstance(form, formats.Bnb4) and size[0] % pieces):
        return False
    return form.group % BOX.value == 0 and rounding in (dtype, torch.float32)


@triton.jit
def _scales_kernel(
    out, counts, codes, scales, third, outer_scales, outer_table, offsets,
    E: tl.constexpr, HEIGHT: tl.constexpr, BOXES: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    if tl.load(counts + expert) > 0:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        boxes = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
        if BOXES % COLS != 0:
            boxes %= BOXES  # some are written twice, and nothing needs a mask
        parts = codes, scales, third, outer_scales, outer_table, offsets
        values = scales_of(parts, expert, (rows * BOXES + boxes) // (CODING.group // _BOX_WORDS), CODING)
        tl.store(out + boxes.to(tl.int64) * (E * HEIGHT) + expert * HEIGHT + rows, values)


def descriptors_of(packed: Packed, like: Tensor, counts: Tensor) -> Descriptors:
    """The scales of an expert whose count is 0 hold anything."""
    (count, rows, columns), (parts, coding) = packed.encoding.size, arguments_of(packed, like.dtype)
    boxes, four_bits = columns // BOX.value, isinstance(packed.encoding.format, formats.Bnb4)
    scales, cols = like.new_empty((boxes, count * rows), dtype=torch.float32), min(32, next_power_of_2(boxes))
    grid = rows // _ROWS, ceil_div(boxes, cols), count
    launch(_scales_kernel, grid, scales, counts, *parts, count, rows, boxes, coding, _ROWS, cols)
    size = BOX.value // 2 if four_bits else BOX.value
    return Descriptors(
        TmaArray(aligned(parts[0]), boxes * size, [BOX.value, size], _CODES[size]),
        TmaArray(scales, count * rows, [1, BOX.value], _FLOATS),
        TmaArray(aligned(parts[2]), 16, [1, 16], _FLOATS) if four_bits else None,
    )
