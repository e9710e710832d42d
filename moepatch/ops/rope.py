"""Rotary position embedding of queries and keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.patching.site import Site


class RopeStyle(NamedTuple):
    """The ways in which models differ. Channel j of the rotated part always leaves paired with channel j + R/2."""

    half_tables: bool = False
    """cos and sin are R/2 wide and serve both halves."""
    adjacent: bool = False
    """The pairs arrive as channels 2j and 2j + 1."""
    keep_dtype: bool = False
    """Return the input's dtype, rather than its promotion with the tables'."""


def rope(
    site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle
) -> tuple[Tensor, Tensor | None] | None:
    """q, k [B, heads, S, D] with any strides; cos, sin [B or 1, S, R]. Channels past R pass through."""
    return run(_OP, site, (q, k, cos, sin), q, k, cos, sin, style)


def result_dtype(x: Tensor, cos: Tensor, style: RopeStyle) -> torch.dtype:
    return x.dtype if style.keep_dtype else torch.promote_types(x.dtype, cos.dtype)


def reference(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle) -> tuple[Tensor, Tensor | None]:
    return _rotate(q, cos, sin, style), None if k is None else _rotate(k, cos, sin, style)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Tensor:
    dtype = result_dtype(x, cos, style)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    (cos1, cos2), (sin1, sin2) = _halves(cos, style), _halves(sin, style)
    rotated, rest = x[..., : 2 * cos1.shape[-1]], x[..., 2 * cos1.shape[-1] :]
    x1, x2 = (rotated[..., 0::2], rotated[..., 1::2]) if style.adjacent else rotated.chunk(2, -1)
    return torch.cat([x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, rest], -1).to(dtype)


def rotate_back(grad: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Tensor:
    """The gradient of q or k, given that of its rotation, which is linear and so needs neither."""
    (cos1, cos2), (sin1, sin2) = _halves(cos, style), _halves(sin, style)
    half, grad = cos1.shape[-1], grad.to(torch.promote_types(grad.dtype, torch.float32))
    first, second, rest = grad.split([half, half, grad.shape[-1] - 2 * half], -1)
    pairs = [first * cos1 + second * sin2, second * cos2 - first * sin1]
    if style.adjacent:
        pairs = [torch.stack(pairs, -1).reshape(*grad.shape[:-1], 2 * half)]
    return torch.cat([*pairs, rest], -1)


def _halves(table: Tensor, style: RopeStyle) -> tuple[Tensor, ...]:
    return (table[:, None], table[:, None]) if style.half_tables else table[:, None].chunk(2, -1)


def _why_invalid(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle) -> str | None:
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


_OP = Op("rope", reference, _why_invalid)
