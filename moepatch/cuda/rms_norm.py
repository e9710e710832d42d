"""RMSNorm. A program takes one wide row or many narrow ones; the second grid axis walks a row's groups."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.guards import incoming, needs_backward, refuse_overwritten, watch
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import UNWANTED, as_rows, count, opaque
from moepatch.cuda.tiles import norm_backward_tile, whole_rows
from moepatch.ops.rms_norm import NormStyle, result_dtype


@triton.jit
def _scale(weight, cols, inside, ZERO_CENTERED: tl.constexpr):
    scale = tl.load(weight + cols, mask=inside, other=0.0).to(tl.float32)
    return scale + 1 if ZERO_CENTERED else scale


@triton.jit
def _normalize(x, eps, GROUP: tl.constexpr):
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / GROUP + eps)
    return x * inverse, inverse


@triton.jit
def _open_gate(gate, GATE: tl.constexpr):
    """The gate's factor and its derivative."""
    sigmoid = tl.sigmoid(gate)
    if GATE == "silu":
        factor, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    else:
        factor, slope = sigmoid, sigmoid * (1 - sigmoid)
    return factor, slope


@triton.jit(do_not_specialize=["height"])
def _forward_kernel(
    x, weight, gate, out, height, x_stride, gate_stride, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ROUND_FIRST: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    GATE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, COLS)[None, :]
    cols, inside = tl.program_id(1) * GROUP + lanes, (rows < height) & (lanes < GROUP)
    unit, _ = _normalize(tl.load(x + rows * x_stride + cols, mask=inside, other=0.0).to(tl.float32), eps, GROUP)
    if ROUND_FIRST:
        unit = unit.to(x.dtype.element_ty).to(tl.float32)
    y = unit * _scale(weight, cols, lanes < GROUP, ZERO_CENTERED)
    if gate is not None:
        factor, _slope = _open_gate(tl.load(gate + rows * gate_stride + cols, mask=inside).to(tl.float32), GATE)
        y *= factor
    tl.store(out + rows * WIDTH + cols, y, mask=inside)


@triton.jit(do_not_specialize=["height"])
def _backward_kernel(
    x, weight, gate, d_out, d_x, d_weight_parts, d_gate, height, x_stride, gate_stride, d_out_stride, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ZERO_CENTERED: tl.constexpr, GATE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, COLS)[None, :]
    cols = tl.program_id(1) * GROUP + lanes
    scale = _scale(weight, cols, lanes < GROUP, ZERO_CENTERED)
    d_weight = tl.zeros((ROWS, COLS), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(height, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < height) & (lanes < GROUP)
        values = tl.load(x + rows * x_stride + cols, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(d_out + rows * d_out_stride + cols, mask=inside, other=0.0).to(tl.float32)
        unit, inverse = _normalize(values, eps, GROUP)
        if gate is not None:
            gates = tl.load(gate + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
            factor, slope = _open_gate(gates, GATE)
            tl.store(d_gate + rows * WIDTH + cols, grad * unit * scale * slope, mask=inside)
            grad *= factor
        d_weight += tl.where(inside, grad * unit, 0.0)
        grad *= scale
        along = tl.sum(grad * unit, 1, keep_dims=True) / GROUP
        tl.store(d_x + rows * WIDTH + cols, (grad - unit * along) * inverse, mask=inside)
    if d_weight_parts is not None:
        part = d_weight_parts + tl.program_id(0) * WIDTH + cols
        tl.store(part, tl.sum(d_weight, 0, keep_dims=True), mask=lanes < GROUP)


def _empty_result(x: Tensor, weight: Tensor, gate: Tensor | None, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@opaque("rms_norm_forward", _empty_result)
def _forward(
    x: Tensor, weight: Tensor, gate: Tensor | None, dtype: torch.dtype, eps: float,
    round_first: bool, zero_centered: bool, group_size: int | None, gate_kind: str | None, target: str,
) -> Tensor:  # fmt: skip
    count(target)
    out = _empty_result(x, weight, gate, dtype)
    (rows, x_stride), (gate, gate_stride), width = as_rows(x), as_rows(gate), x.shape[-1]
    height, group = x.numel() // width, group_size or width
    tile = whole_rows(group)
    launch(
        _forward_kernel, (ceil_div(height, tile.rows), width // group),
        rows, weight.contiguous(), gate, out, height, x_stride, gate_stride, eps,
        width, group, round_first, zero_centered, gate_kind, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out


def _fake_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None, want_weight: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_weight = weight.new_empty(weight.shape) if want_weight else UNWANTED
    return x.new_empty(x.shape), d_weight, UNWANTED if gate is None else gate.new_empty(x.shape)


@opaque("rms_norm_backward", _fake_backward)
def _backward(
    d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None, want_weight: bool, eps: float,
    zero_centered: bool, group_size: int | None, gate_kind: str | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_x, d_weight, d_gate = _fake_backward(d_out, x, weight, gate, False)
    (grads, d_out_stride), (rows, x_stride), (gate, gate_stride) = as_rows(d_out), as_rows(x), as_rows(gate)
    width = x.shape[-1]
    height, group = x.numel() // width, group_size or width
    tile, stages, programs = norm_backward_tile(gpu_of(x), group, max(x.itemsize, d_out.itemsize))
    programs = min(programs, ceil_div(height, tile.rows))
    # Each program sums its own rows, and the parts are added in a fixed order: no atomics.
    parts = x.new_empty((programs, width), dtype=torch.float32) if want_weight else None
    launch(
        _backward_kernel, (programs, width // group),
        rows, weight.contiguous(), gate, grads, d_x, parts, d_gate, height, x_stride, gate_stride, d_out_stride, eps,
        width, group, zero_centered, gate_kind, tile.rows, tile.cols, stages, num_warps=tile.warps,
    )  # fmt: skip
    return d_x, d_weight if parts is None else parts.sum(0).to(weight.dtype), d_gate


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, style: NormStyle, target: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight, gate)
        watch(ctx, x, gate)
        ctx.settings = (eps, style.zero_centered, style.group_size, style.gate)
        return _forward(x, weight, gate, result_dtype(x, weight, style), eps, *style, target)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out = incoming(d_out)
        refuse_overwritten(ctx)
        x, weight, gate = ctx.saved_tensors
        want_weight = ctx.needs_input_grad[1]
        d_x, d_weight, d_gate = _backward(d_out, x, weight, gate, want_weight, *ctx.settings)
        return d_x, d_weight if want_weight else None, None if gate is None else d_gate, None, None, None


def rms_norm(target: str, x: Tensor, weight: Tensor, eps: float, style: NormStyle, gate: Tensor | None) -> Tensor:
    if needs_backward(x, weight, gate):
        return _RmsNorm.apply(x, weight, gate, float(eps), style, target)
    return _forward(x, weight, gate, result_dtype(x, weight, style), float(eps), *style, target)
