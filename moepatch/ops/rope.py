"""Rotary position embedding of queries and keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.patching.site import Site


class RopeStyle(NamedTuple):
    """The ways in which models differ. By default the first R channels are rotated, j paired with j + R/2."""

    half_tables: bool = False
    """cos and sin are R/2 wide and serve both halves."""
    adjacent: bool = False
    """The pairs arrive as channels 2j and 2j + 1."""
    keep_dtype: bool = False
    """Return the input's dtype, rather than its promotion with the tables'."""
    stay_adjacent: bool = False
    """With `adjacent`: the pairs also leave as channels 2j and 2j + 1, and tables that are R wide have that order."""
    trailing: bool = False
    """The last R channels are rotated."""


def rope(
    site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle
) -> tuple[Tensor, Tensor | None] | None:
    """q, k [B, heads, S, D] with any strides; cos, sin [B or 1, S, R]. The other D - R channels pass through."""
    return run(_OP, site, (q, k, cos, sin), q, k, cos, sin, style)


def result_dtype(x: Tensor, cos: Tensor, style: RopeStyle) -> torch.dtype:
    return x.dtype if style.keep_dtype else torch.promote_types(x.dtype, cos.dtype)


def reference(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle) -> tuple[Tensor, Tensor | None]:
    return _rotate(q, cos, sin, style), None if k is None else _rotate(k, cos, sin, style)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Tensor:
    dtype = result_dtype(x, cos, style)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    (cos1, cos2), (sin1, sin2) = _halves(cos, style), _halves(sin, style)
    rotated, rest = split_channels(x, 2 * cos1.shape[-1], style)
    x1, x2 = _members(rotated, style.adjacent)
    rotated = _paired(x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, style.stay_adjacent)
    return join_channels(rotated, rest, style).to(dtype)


def rotate_back(grad: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Tensor:
    """The gradient of q or k, given that of its rotation, which is linear and so needs neither."""
    (cos1, cos2), (sin1, sin2) = _halves(cos, style), _halves(sin, style)
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    rotated, rest = split_channels(grad, 2 * cos1.shape[-1], style)
    first, second = _members(rotated, style.stay_adjacent)
    rotated = _paired(first * cos1 + second * sin2, second * cos2 - first * sin1, style.adjacent)
    return join_channels(rotated, rest, style)


def split_channels(x: Tensor, width: int, style: RopeStyle) -> tuple[Tensor, Tensor]:
    """The `width` channels that are rotated, and the rest."""
    others = x.shape[-1] - width
    if style.trailing:
        return x.narrow(-1, others, width), x.narrow(-1, 0, others)
    return x.narrow(-1, 0, width), x.narrow(-1, width, others)


def join_channels(rotated: Tensor, rest: Tensor, style: RopeStyle) -> Tensor:
    return torch.cat([rest, rotated] if style.trailing else [rotated, rest], -1)


def _members(x: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
    """The first and the second channel of every pair."""
    return (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)


def _paired(first: Tensor, second: Tensor, adjacent: bool) -> Tensor:
    if adjacent:
        return torch.stack([first, second], -1).reshape(*first.shape[:-1], 2 * first.shape[-1])
    return torch.cat([first, second], -1)


def _halves(table: Tensor, style: RopeStyle) -> tuple[Tensor, ...]:
    return (table[:, None], table[:, None]) if style.half_tables else _members(table[:, None], style.stay_adjacent)


def why_invalid(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle) -> str | None:
    if q.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return "q is not [B, heads, S, D], or cos and sin are not alike and [B, S, R]"
    batch, _, length, width = q.shape
    if k is not None and (k.ndim != 4 or k.shape[0] != batch or k.shape[2:] != q.shape[2:]):
        return "q and k differ in batch, length or head size"
    rotated = cos.shape[2] * (2 if style.half_tables else 1)
    if (
        (cos.shape[0] != 1 and cos.shape[0] != batch)
        or cos.shape[1] != length
        or rotated % 2
        or not 0 < rotated <= width
    ):
        return "cos and sin do not match the batch, length and head size of q"
    return None


_OP = Op("rope", reference, why_invalid)
