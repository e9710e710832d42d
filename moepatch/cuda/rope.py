"""RoPE of q and k in one launch, through their own strides. The backward is the transposed rotation."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, count, opaque
from moepatch.cuda.tiles import rope_tile
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.rope import RopeStyle, result_dtype, rotate_back
from moepatch.ops.saving import needs_backward


@triton.jit
def _load_pairs(start, inside, HALF: tl.constexpr, ADJACENT: tl.constexpr, LANES: tl.constexpr):
    """The first and the second channel of each of the HALF pairs that begin at `start` [tokens, heads, 1], in fp32."""
    if ADJACENT:
        pairs = tl.arange(0, 2 * LANES)[None, None, :]
        both = tl.load(start + pairs, mask=inside & (pairs < 2 * HALF)).to(tl.float32)
        first, second = both.reshape(both.shape[0], both.shape[1], LANES, 2).split()
    else:
        lanes = tl.arange(0, LANES)[None, None, :]
        first = tl.load(start + lanes, mask=inside & (lanes < HALF)).to(tl.float32)
        second = tl.load(start + HALF + lanes, mask=inside & (lanes < HALF)).to(tl.float32)
    return first, second


@triton.jit
def _rotate_heads(
    x, out, x_strides, out_strides, batch, position, real, cos1, cos2, sin1, sin2,
    HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, READ_ADJACENT: tl.constexpr, WRITE_ADJACENT: tl.constexpr,
    TRAILING: tl.constexpr, BACKWARD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, LANES: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """Tiles are [tokens, heads, channels]."""
    lanes, pairs = tl.arange(0, LANES)[None, None, :], tl.arange(0, 2 * LANES)[None, None, :]
    START: tl.constexpr = D - 2 * HALF if TRAILING else 0
    for first in range(0, HEADS, BLOCK_HEADS):
        heads = (first + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[None, :, None]
        source = x + batch * x_strides[0] + heads * x_strides[1] + position * x_strides[2]
        target = out + batch * out_strides[0] + heads * out_strides[1] + position * out_strides[2]
        inside = real & (heads < HEADS)
        x1, x2 = _load_pairs(source + START, inside, HALF, READ_ADJACENT, LANES)
        if BACKWARD:
            y1, y2 = x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
        else:
            y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
        if WRITE_ADJACENT:
            tl.store(target + START + pairs, tl.interleave(y1, y2), mask=inside & (pairs < 2 * HALF))
        else:
            tl.store(target + START + lanes, y1, mask=inside & (lanes < HALF))
            tl.store(target + START + HALF + lanes, y2, mask=inside & (lanes < HALF))
        if D > 2 * HALF:
            rest = (0 if TRAILING else 2 * HALF) + tl.arange(0, REST)[None, None, :]
            passing = inside & (rest < (START if TRAILING else D))
            tl.store(target + rest, tl.load(source + rest, mask=passing), mask=passing)


@triton.jit(do_not_specialize=["tokens", "length"])
def _rope_kernel(
    q, q_out, q_strides, q_out_strides, k, k_out, k_strides, k_out_strides, cos, sin, table_strides, tokens, length,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, HALF_TABLES: tl.constexpr,
    ADJACENT: tl.constexpr, STAY_ADJACENT: tl.constexpr, TRAILING: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr, LANES: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    batch, position, real = (token // length).to(tl.int64), (token % length).to(tl.int64), token < tokens
    entry = batch * table_strides[0] + position * table_strides[1]
    if HALF_TABLES:
        lanes = tl.arange(0, LANES)[None, None, :]
        cos1 = tl.load(cos + entry + lanes, mask=real & (lanes < HALF)).to(tl.float32)
        sin1 = tl.load(sin + entry + lanes, mask=real & (lanes < HALF)).to(tl.float32)
        cos2, sin2 = cos1, sin1
    else:
        cos1, cos2 = _load_pairs(cos + entry, real, HALF, STAY_ADJACENT, LANES)
        sin1, sin2 = _load_pairs(sin + entry, real, HALF, STAY_ADJACENT, LANES)
    READ_ADJACENT: tl.constexpr = STAY_ADJACENT if BACKWARD else ADJACENT
    WRITE_ADJACENT: tl.constexpr = ADJACENT if BACKWARD else STAY_ADJACENT
    _rotate_heads(
        q, q_out, q_strides, q_out_strides, batch, position, real, cos1, cos2, sin1, sin2,
        Q_HEADS, D, HALF, READ_ADJACENT, WRITE_ADJACENT, TRAILING, BACKWARD, Q_BLOCK, LANES, REST,
    )  # fmt: skip
    if k is not None:
        _rotate_heads(
            k, k_out, k_strides, k_out_strides, batch, position, real, cos1, cos2, sin1, sin2,
            K_HEADS, D, HALF, READ_ADJACENT, WRITE_ADJACENT, TRAILING, BACKWARD, K_BLOCK, LANES, REST,
        )  # fmt: skip


def outer_strides(tensor: Tensor) -> tuple[int, ...]:
    """All but the last. An axis of one gets zero: that broadcasts tables, and its own stride could be anything."""
    return tuple([0 if size == 1 else step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False)])


def adjacent_channels(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def empty_heads(x: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
    """Outputs keep the input's memory order. Gradients are token-major, as the projection before RoPE wants them."""
    _, heads, length, width = x.shape
    if backward or x.stride(1) < x.stride(2):
        return x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def _empty_results(
    q: Tensor, k: Tensor | None, q_dtype: torch.dtype, k_dtype: torch.dtype, backward: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    return empty_heads(q, q_dtype, backward), q.new_empty(0) if k is None else empty_heads(k, k_dtype, backward)


@opaque("rope", _empty_results)
def _rotate(
    q: Tensor, k: Tensor | None, q_dtype: torch.dtype, k_dtype: torch.dtype, backward: bool, cos: Tensor, sin: Tensor,
    half_tables: bool, adjacent: bool, stay_adjacent: bool, trailing: bool, target: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if not backward:
        count(target)
    q_out, k_out = _empty_results(q, k, q_dtype, k_dtype, backward)
    if cos.stride() != sin.stride() or cos.stride(2) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    q = adjacent_channels(q)
    keys: tuple[Any, ...]
    if k is None:
        keys, k_heads = (None, None, None, None), 0
    else:
        k = adjacent_channels(k)
        keys, k_heads = (k, k_out, outer_strides(k), outer_strides(k_out)), k.shape[1]
    batch, q_heads, length, width = q.shape
    half = cos.shape[2] if half_tables else cos.shape[2] // 2
    tile = rope_tile(q_heads, k_heads, width, half)
    launch(
        _rope_kernel, (ceil_div(batch * length, tile.tokens),),
        q, q_out, outer_strides(q), outer_strides(q_out), *keys, cos, sin, outer_strides(cos), batch * length, length,
        q_heads, k_heads, width, half, half_tables, adjacent, stay_adjacent, trailing, backward,
        tile.tokens, tile.q_heads, tile.k_heads, next_power_of_2(half), next_power_of_2(width - 2 * half),
    )  # fmt: skip
    return q_out, k_out


def _layout(style: RopeStyle) -> tuple[bool, bool, bool, bool]:
    """The part of the style that `_rotate` takes."""
    return style.half_tables, style.adjacent, style.stay_adjacent, style.trailing


def _forward(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle, target: str
) -> tuple[Tensor, Tensor]:
    q_dtype, k_dtype = result_dtype(q, cos, style), result_dtype(q if k is None else k, cos, style)
    return _rotate(q, k, q_dtype, k_dtype, False, cos, sin, *_layout(style), target)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle, target: str
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.dtypes, ctx.has_k = (q.dtype, q.dtype if k is None else k.dtype), k is not None
        ctx.style, ctx.target = tuple(style), target
        q_out, k_out = _forward(q, k, cos, sin, style, target)
        # As in eager code, a frozen q or k gives a result that attention need not differentiate.
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(q_out)
        elif not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(k_out)
        return q_out, k_out

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple[Tensor | None, ...]:
        d_q, d_k = incoming(d_q), incoming(d_k)
        (q_dtype, k_dtype), (cos, sin) = ctx.dtypes, ctx.saved_tensors
        style, target = RopeStyle(*ctx.style), ctx.target
        if needs_definition(target, d_q, d_k):
            d_q, d_k = rotate_back(d_q, cos, sin, style), rotate_back(d_k, cos, sin, style) if ctx.has_k else d_k
        else:
            keys = d_k if ctx.has_k else None
            d_q, d_k = _rotate(d_q, keys, q_dtype, k_dtype, True, cos, sin, *_layout(style), target)
        return d_q, d_k if ctx.has_k else None, None, None, None, None


def rope(
    target: str, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle
) -> tuple[Tensor, Tensor | None]:
    if needs_backward(q, k):
        q_out, k_out = applied(_Rope, q, k, cos.detach(), sin.detach(), style, target)  # these keep their memory
    else:
        q_out, k_out = _forward(q, k, cos, sin, style, target)
    return q_out, None if k is None else k_out
