"""The storage of quantised matrices. They are frozen, and are expanded only for as long as a product needs them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.ops.formats import Format, Part

WORD = 8
"""A kernel decodes this many values at once, so a group must be a multiple of it."""
_AT_ONCE = 2**24
"""The definition decodes about this many values at a time: it needs over 20 bytes for each."""


class Encoding(NamedTuple):
    """All of a packed storage but its tensors."""

    format: Format
    size: tuple[int, int, int]
    """Matrices, rows and columns, as the values are ordered."""
    pieces: int
    """How many equal runs of those values were each quantised alone."""
    rounding: torch.dtype
    """The format's library rounds a decoded value to this."""

    @property
    def per_piece(self) -> int:
        return math.prod(self.size) // self.pieces


class Packed(NamedTuple):
    """It has the members of every storage (see `projection`), less `split`: it gets no gradient."""

    encoding: Encoding
    tensors: tuple[Tensor, ...]
    """The format's parts, contiguous and of any shape; or those of each piece in turn, as listed Linears have them."""
    dtype: torch.dtype
    """That of the weight that it stands for."""
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int] | None:
        expected = _expected(self.encoding, len(self.tensors))
        if expected is None:
            return None
        for tensor, (length, dtypes) in zip(self.tensors, expected, strict=True):
            if tensor.numel() != length or tensor.dtype not in dtypes or not tensor.is_contiguous():
                return None
        count, rows, columns = self.encoding.size
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    def parts(self) -> Sequence[Tensor]:
        """One tensor for each of the format's parts. A list's are joined anew each time."""
        count = len(self.encoding.format.parts(0))
        if len(self.tensors) == count:
            return self.tensors
        return [torch.stack(self.tensors[index::count]) for index in range(count)]

    def stacked(self) -> Tensor:
        encoding = self.encoding
        parts = [part.view(encoding.pieces, -1) for part in self.parts()]
        out = parts[0].new_empty((encoding.pieces, encoding.per_piece), dtype=self.dtype)
        step = max(1, _AT_ONCE // encoding.per_piece)
        for first in range(0, encoding.pieces, step):
            values = encoding.format.decode(*[part[first : first + step] for part in parts])
            out[first : first + step] = values.to(encoding.rounding)
        return out.view(encoding.size)

    def holding(self, tensors: Sequence[Any]) -> Packed:
        return Packed(self.encoding, tuple(tensors), self.dtype, self.transposed)


def why_unreadable(packed: Packed, x: Tensor) -> str | None:
    """Why no product of `x` may read its memory."""
    device = x.device
    for tensor in packed.tensors:
        if tensor.device != device:
            return f"a packed weight is on {tensor.device} (offloaded?) while the input is on {device}"
    return None


def can_encode(encoding: Encoding) -> bool:
    """Whether each matrix and each piece is a whole number of groups, and each group a whole number of words.

    The kernel counts groups in 32 bits.
    """
    (count, rows, columns), group = encoding.size, encoding.format.group
    if min(count, rows, columns, encoding.pieces, group) < 1 or group % WORD or rows * columns % group:
        return False
    return count * rows * columns % (encoding.pieces * group) == 0 and count * rows * columns // group < 2**31


@functools.lru_cache(maxsize=256)
def _expected(encoding: Encoding, tensors: int) -> tuple[Part, ...] | None:
    if not can_encode(encoding):
        return None
    parts = encoding.format.parts(encoding.per_piece)
    if tensors == len(parts):
        return tuple([Part(length * encoding.pieces, dtypes) for length, dtypes in parts])
    return parts * encoding.pieces if tensors == len(parts) * encoding.pieces else None
