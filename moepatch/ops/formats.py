"""The formats of quantised weights, each with its definition in plain PyTorch.

A *piece* is what was quantised in one go: usually one expert's matrix, or its gate or up half. Its values run row by
row, and each `group` of them shares one scale. A format's tensors, its *parts*, hold P pieces of n values each.

- `parts(n)` gives each part's length for one piece, and the dtypes that it may have.
- `decode` takes the parts as [P, length] and gives fp32 [P, n], with the roundings of the format's own library.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BYTES, _FP32 = (torch.uint8,), (torch.float32,)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
NESTED_GROUP = 256
"""Under bitsandbytes' double quantisation, this many scales share one outer scale."""


class Part(NamedTuple):
    length: int
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Bnb4:
    """bitsandbytes' NF4 and FP4: an entry of a table of 16 values, times its group's scale. The high nibble is first.

    Parts: codes, scales, table. If `nested`, the scales are bytes that are themselves coded in that way, and these
    follow: their outer scales, their table of 256 values, and an offset.
    """

    group: int
    nested: bool

    def parts(self, n: int) -> tuple[Part, ...]:
        groups = n // self.group
        parts = Part(n // 2, _BYTES), Part(groups, _BYTES if self.nested else _FP32), Part(16, _FP32)
        outer = Part(math.ceil(groups / NESTED_GROUP), _FP32), Part(256, _FP32), Part(1, _FP32)
        return parts + outer if self.nested else parts

    def decode(self, codes: Tensor, scales: Tensor, table: Tensor, *nested: Tensor) -> Tensor:
        if self.nested:
            outer_scales, outer_table, offset = nested
            outer = outer_scales.repeat_interleave(NESTED_GROUP, 1)[:, : scales.shape[1]]
            scales = outer_table.gather(1, scales.long()) * outer + offset
        return _scaled(table.gather(1, _nibbles(codes, high_first=True)), scales)


@dataclass(frozen=True)
class Mxfp4:
    """An E2M1 float, times its group's power of two. Parts: codes, and exponents with a bias of 127."""

    group = 32

    def parts(self, n: int) -> tuple[Part, ...]:
        return Part(n // 2, _BYTES), Part(n // self.group, _BYTES)

    def decode(self, codes: Tensor, exponents: Tensor) -> Tensor:
        return _scaled(_e2m1(codes), exponents.view(torch.float8_e8m0fnu).float())


@dataclass(frozen=True)
class Nvfp4:
    """An E2M1 float, times its group's E4M3 scale, over the piece's own scale. Parts: codes, and those two."""

    group = 16

    def parts(self, n: int) -> tuple[Part, ...]:
        return Part(n // 2, _BYTES), Part(n // self.group, _BYTES), Part(1, _FP32)

    def decode(self, codes: Tensor, scales: Tensor, divisor: Tensor) -> Tensor:
        return _scaled(_e2m1(codes), _e4m3(scales) / divisor)


@dataclass(frozen=True)
class Int4:
    """compressed-tensors' symmetric integers: the nibble less 8, times its group's scale. Parts: codes and scales."""

    group: int

    def parts(self, n: int) -> tuple[Part, ...]:
        return Part(n // 2, _BYTES), Part(n // self.group, _FLOATS)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _scaled(_nibbles(codes).float() - 8, scales.float())


@dataclass(frozen=True)
class Fp8Block:
    """An E4M3 float, times the scale of its block of rows and columns. Blocks at the edges may be smaller.

    Parts: codes, and the scales row by row.
    """

    columns: int
    """Of a piece."""
    block_rows: int
    block_columns: int

    @property
    def group(self) -> int:
        return math.gcd(self.columns, self.block_columns)

    @property
    def blocks_across(self) -> int:
        return math.ceil(self.columns / self.block_columns)

    def parts(self, n: int) -> tuple[Part, ...]:
        return Part(n, _BYTES), Part(math.ceil(n // self.columns / self.block_rows) * self.blocks_across, _FLOATS)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        values = _e4m3(codes).unflatten(1, (-1, self.columns))
        scales = scales.float().unflatten(1, (-1, self.blocks_across))
        scales = scales.repeat_interleave(self.block_rows, 1).repeat_interleave(self.block_columns, 2)
        return (values * scales[:, : values.shape[1], : self.columns]).flatten(1)


Format = Bnb4 | Mxfp4 | Nvfp4 | Int4 | Fp8Block


def _nibbles(codes: Tensor, *, high_first: bool = False) -> Tensor:
    low, high = codes & 15, codes >> 4
    return torch.stack([high, low] if high_first else [low, high], 2).flatten(1).long()


def _e2m1(codes: Tensor) -> Tensor:
    """The top bit of a nibble is its sign."""
    magnitudes = torch.tensor(_E2M1, dtype=torch.float32, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[_nibbles(codes)]


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """[P, n] times [P, groups]"""
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)
