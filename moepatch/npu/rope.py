"""RoPE on `npu_rotary_mul`, in its `half` mode and its [B, S, heads, D] layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.npu.calls import count
from moepatch.ops import RopeStyle
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.rope import join_channels, result_dtype, split_channels


def rope(
    target: str, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle
) -> tuple[Tensor, Tensor | None]:
    count(target)
    if style.half_tables:
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    elif style.stay_adjacent:
        cos, sin = _pairs_to_halves(cos), _pairs_to_halves(sin)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return _rotate_heads(target, q, cos, sin, style), None if k is None else _rotate_heads(target, k, cos, sin, style)


def _rotate_heads(target: str, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Tensor:
    dtype, width = result_dtype(x, cos, style), cos.shape[3]
    # Attention's q and k are transposed views, so this layout usually costs no copy.
    x, rest = x.transpose(1, 2), None
    if width < x.shape[3]:
        x, rest = split_channels(x, width, style)
    if style.adjacent:
        x = _pairs_to_halves(x)
    # The operator would round wider tables to the dtype of x.
    exact = torch.promote_types(x.dtype, cos.dtype)
    y = _Rotation.apply(x.to(exact), cos.to(exact), sin.to(exact), target).to(dtype)
    if style.stay_adjacent:
        y = y.unflatten(3, (2, width // 2)).mT.flatten(3)
    return (y if rest is None else join_channels(y, rest.to(dtype), style)).transpose(1, 2)


def _pairs_to_halves(x: Tensor) -> Tensor:
    """Channels 2j and 2j + 1 become j and j + R/2."""
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).mT.flatten(-2)


class _Rotation(torch.autograd.Function):
    """torch_npu's own derivative keeps x, which stock does not. The transposed rotation needs only the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, target: str) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.target = target
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None, None]:
        d_y, (cos, sin) = incoming(d_y), ctx.saved_tensors
        sin = -torch.cat(sin.chunk(2, 3)[::-1], 3)
        if needs_definition(ctx.target, d_y):
            first, second = d_y.chunk(2, 3)
            return d_y * cos + torch.cat([-second, first], 3) * sin, None, None, None
        return _rotate(d_y, cos, sin), None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not x.numel():  # the operator is not documented for empty tensors
        return x.new_empty(x.shape)
    return torch.ops.npu.npu_rotary_mul(x.contiguous(), cos.contiguous(), sin.contiguous())
