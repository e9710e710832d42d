"""Expand packed weights into floats, for the length of one product."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.decode import Coding, arguments_of, decode
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import on_device
from moepatch.ops.packed import WORD, Packed

_BLOCK = 512
"""Words for each program."""
_MOST_BYTES = 3 * 2**27
"""Of experts that are expanded at once; twice as many in a long batch. Each further turn costs two more launches."""
_LONG_BATCH = 1024
"""Rows for each expert, whose activations then take about as much memory as the buffer, or more."""
_WORD = tl.constexpr(WORD)


class Share(NamedTuple):
    """Some experts' matrices, for one launch of a product."""

    matrices: Tensor
    first: int | None = None
    """The number of the first, or `None` if these are all."""

    def of(self, tensor: Tensor | None) -> Any:
        """The part of a bias or a factor that goes with them."""
        return tensor if tensor is None or self.first is None else tensor[self.first : self.first + len(self.matrices)]


@triton.jit
def expand_block(out, parts, matrix, block, CODING: tl.constexpr, BLOCK: tl.constexpr):
    """The `block`-th BLOCK words of one matrix, whose floats start at `out`."""
    WORDS: tl.constexpr = CODING.per_matrix * CODING.group
    words = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    if WORDS % BLOCK != 0:
        words = tl.minimum(words, WORDS - 1)  # the last is written several times, and nothing needs a mask
    # Told that they are adjacent, a thread would load four words, and then have to swap three with other threads.
    words = tl.max_contiguous(words, [1, 1])
    tl.store(out + words.to(tl.int64) * _WORD + tl.arange(0, _WORD), decode(parts, matrix, words, words, CODING))


@triton.jit(do_not_specialize=["first"])
def _expand_kernel(
    out, counts, first, codes, scales, third, outer_scales, outer_table, offsets,
    CODING: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    matrix = first + tl.program_id(1)
    if counts is not None:
        if tl.load(counts + matrix) == 0:
            return
    out += tl.program_id(1).to(tl.int64) * (CODING.per_matrix * CODING.group * _WORD)
    parts = codes, scales, third, outer_scales, outer_table, offsets
    expand_block(out, parts, matrix, tl.program_id(0), CODING, BLOCK)


@on_device
def _fill(out: Tensor, counts: Tensor | None, first: int, parts: list[Tensor | None], coding: Coding) -> None:
    grid = ceil_div(coding.per_matrix * coding.group, _BLOCK), len(out)
    launch(_expand_kernel, grid, out, counts, first, *parts, coding, _BLOCK)


def expand(packed: Packed, dtype: torch.dtype) -> Tensor:
    """[matrices, rows, columns]"""
    out = packed.tensors[0].new_empty(packed.encoding.size, dtype=dtype)
    _fill(out, None, 0, *arguments_of(packed, dtype))
    return out


def fits_at_once(packed: Packed, dtype: torch.dtype, rows_per_expert: float) -> bool:
    """Whether the batch is long, and all the matrices are expanded in one turn."""
    return rows_per_expert >= _LONG_BATCH and math.prod(packed.encoding.size) * dtype.itemsize <= 2 * _MOST_BYTES


def shares_of(matrices: Tensor | Packed, like: Tensor, counts: Tensor, rows_per_expert: float) -> Iterator[Share]:
    """In the dtype of `like`. Each is valid until the next is taken, and an expert whose count is 0 holds anything."""
    if not isinstance(matrices, Packed):
        yield Share(matrices)
        return
    parts, coding = arguments_of(matrices, like.dtype)
    count, rows, columns = matrices.encoding.size
    most_bytes = _MOST_BYTES * (2 if rows_per_expert >= _LONG_BATCH else 1)
    turns = ceil_div(count, max(1, most_bytes // (rows * columns * like.itemsize)))
    buffer = like.new_empty((ceil_div(count, turns), rows, columns))  # equal shares take turns in it
    for first in range(0, count, len(buffer)):
        share = Share(buffer[: count - first], first)
        _fill(share.matrices, counts, first, parts, coding)
        yield share


def size_of(matrices: Tensor | Packed) -> Sequence[int]:
    """As they are stored."""
    return matrices.encoding.size if isinstance(matrices, Packed) else matrices.shape
