"""RoPE on `npu_rotary_mul`, in its `half` mode and its [B, S, heads, D] layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.npu.calls import count
from moepatch.ops import RopeStyle
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.rope import join_channels, result_dtype, split_channels

_MANTISSA = 2**23 - 1
"""Its bits in an fp32 number."""


def rope(
    target: str, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle
) -> tuple[Tensor, Tensor | None]:
    count(target)
    scale = _table_scale(cos, sin)[:, :, None]
    if style.half_tables:
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    elif style.stay_adjacent:
        cos, sin = _pairs_to_halves(cos), _pairs_to_halves(sin)
    tables = cos[:, :, None], sin[:, :, None], scale
    return _rotate_heads(target, q, *tables, style), None if k is None else _rotate_heads(target, k, *tables, style)


def _table_scale(cos: Tensor, sin: Tensor) -> Tensor:
    """[B, S, R] -> [B, S, 1]: the least of 1, 2, 4, ... that divides a position's cos and sin into [-1, 1].

    The operator is documented for that range alone, and YaRN's tables exceed it. Only the device knows whether these
    do, so all tables are divided and all results multiplied. A power of two adds no rounding.
    """
    peak = torch.cat([cos, sin], 2).detach().abs().amax(2, keepdim=True).float().clamp(min=1)
    # Any bit of the mantissa carries into the exponent. Unlike log2 and exp2, this is exact on every device.
    return ((peak.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32)


def _rotate_heads(target: str, x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, style: RopeStyle) -> Tensor:
    dtype, width = result_dtype(x, cos, style), cos.shape[3]
    # Attention's q and k are transposed views, so this layout usually costs no copy.
    x, rest = x.transpose(1, 2), None
    if width < x.shape[3]:
        x, rest = split_channels(x, width, style)
    if style.adjacent:
        x = _pairs_to_halves(x)
    # The operator would round wider tables to the dtype of x.
    exact = torch.promote_types(x.dtype, cos.dtype)
    y = _Rotation.apply(x.to(exact), cos.to(exact), sin.to(exact), scale.to(exact), target).to(dtype)
    if style.stay_adjacent:
        y = y.unflatten(3, (2, width // 2)).mT.flatten(3)
    return (y if rest is None else join_channels(y, rest.to(dtype), style)).transpose(1, 2)


def _pairs_to_halves(x: Tensor) -> Tensor:
    """Channels 2j and 2j + 1 become j and j + R/2."""
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).mT.flatten(-2)


class _Rotation(torch.autograd.Function):
    """torch_npu's own derivative keeps x, which stock does not. The transposed rotation needs only the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor, target: str) -> Tensor:
        ctx.save_for_backward(cos, sin, scale)  # all layers share the tables, and would not share divided ones
        ctx.target = target
        return _rotate(x, cos, sin, scale)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None, None, None]:
        d_y, (cos, sin, scale) = incoming(d_y), ctx.saved_tensors
        sin = -torch.cat(sin.chunk(2, 3)[::-1], 3)
        if needs_definition(ctx.target, d_y):
            first, second = d_y.chunk(2, 3)
            return d_y * cos + torch.cat([-second, first], 3) * sin, None, None, None, None
        return _rotate(d_y, cos, sin, scale), None, None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, scale: Tensor) -> Tensor:
    if not x.numel():  # the operator is not documented for empty tensors
        return x.new_empty(x.shape)
    cos, sin = (cos / scale).contiguous(), (sin / scale).contiguous()
    return torch.ops.npu.npu_rotary_mul(x.contiguous(), cos, sin).mul_(scale)
