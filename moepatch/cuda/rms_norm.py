"""RMSNorm. A program takes one wide row or many narrow ones; the second grid axis walks a row's groups.

A row is held in registers. One that is too wide for that is read twice, if the norm has neither weight nor gate.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.cuda.device import gpu_of
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.limits import MAX_NORM_WIDTH
from moepatch.cuda.opaque import UNWANTED, applied, as_rows, count, opaque, refuse_freed
from moepatch.cuda.tiles import norm_backward_tile, whole_rows
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.rms_norm import NormStyle, reference, result_dtype, weight_for_backward
from moepatch.ops.saving import can_hold, needs_backward

_PIECE = 4096
"""How many channels of a row the kernel for wide rows holds at a time."""


@triton.jit
def load_scale(weight, cols, inside, ZERO_CENTERED: tl.constexpr):
    if weight is None:
        scale = tl.full(cols.shape, 0.0 if ZERO_CENTERED else 1.0, tl.float32)
    else:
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


@triton.jit
def _read_gate(gate, gate_copy, rows, cols, inside, gate_stride, WIDTH: tl.constexpr, GATE: tl.constexpr):
    """The gate's factor. The gate is copied on the way, if there is a place for that."""
    gates = tl.load(gate + rows * gate_stride + cols, mask=inside, other=0.0)
    if gate_copy is not None:
        tl.store(gate_copy + rows * WIDTH + cols, gates, mask=inside)
    factor, _slope = _open_gate(gates.to(tl.float32), GATE)
    return factor


@triton.jit(do_not_specialize=["height"])
def forward_kernel(
    x, addend, weight, gate, out, x_copy, gate_copy, height, x_stride, gate_stride, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ROUND_FIRST: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    GATE: tl.constexpr, GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, COLS)[None, :]
    cols, inside = tl.program_id(1) * GROUP + lanes, (rows < height) & (lanes < GROUP)
    values = tl.load(x + rows * x_stride + cols, mask=inside, other=0.0)
    if addend is not None:  # contiguous. The sum is rounded, since its copy is what the backward normalises.
        more = tl.load(addend + rows * WIDTH + cols, mask=inside, other=0.0)
        values = (values.to(tl.float32) + more.to(tl.float32)).to(x.dtype.element_ty)
    if x_copy is not None:
        tl.store(x_copy + rows * WIDTH + cols, values, mask=inside)
    values = values.to(tl.float32)
    if gate is not None and GATE_FIRST:
        values *= _read_gate(gate, gate_copy, rows, cols, inside, gate_stride, WIDTH, GATE)
    unit, _ = _normalize(values, eps, GROUP)
    if ROUND_FIRST:
        unit = unit.to(x.dtype.element_ty).to(tl.float32)
    y = unit * load_scale(weight, cols, lanes < GROUP, ZERO_CENTERED)
    if gate is not None and not GATE_FIRST:
        y *= _read_gate(gate, gate_copy, rows, cols, inside, gate_stride, WIDTH, GATE)
    tl.store(out + rows * WIDTH + cols, y, mask=inside)


@triton.jit(do_not_specialize=["height"])
def backward_kernel(
    x, weight, gate, d_out, d_copy, d_x, d_weight_parts, d_gate, height, x_stride, gate_stride, d_out_stride, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ZERO_CENTERED: tl.constexpr, GATE: tl.constexpr, GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, COLS)[None, :]
    cols = tl.program_id(1) * GROUP + lanes
    scale = load_scale(weight, cols, lanes < GROUP, ZERO_CENTERED)
    d_weight = tl.zeros((ROWS, COLS), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(height, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < height) & (lanes < GROUP)
        values = tl.load(x + rows * x_stride + cols, mask=inside, other=0.0).to(tl.float32)
        grad = tl.load(d_out + rows * d_out_stride + cols, mask=inside, other=0.0).to(tl.float32)
        if gate is not None:
            gates = tl.load(gate + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
            factor, slope = _open_gate(gates, GATE)
            if GATE_FIRST:
                by_gate = values * slope
                values *= factor
        unit, inverse = _normalize(values, eps, GROUP)
        if gate is not None and not GATE_FIRST:
            tl.store(d_gate + rows * WIDTH + cols, grad * unit * scale * slope, mask=inside)
            grad *= factor
        d_weight += tl.where(inside, grad * unit, 0.0)
        grad *= scale
        along = tl.sum(grad * unit, 1, keep_dims=True) / GROUP
        grad = (grad - unit * along) * inverse
        if gate is not None and GATE_FIRST:
            tl.store(d_gate + rows * WIDTH + cols, grad * by_gate, mask=inside)
            grad *= factor
        if d_copy is not None:  # contiguous
            grad += tl.load(d_copy + rows * WIDTH + cols, mask=inside, other=0.0).to(tl.float32)
        tl.store(d_x + rows * WIDTH + cols, grad, mask=inside)
    if d_weight_parts is not None:
        part = d_weight_parts + tl.program_id(0) * WIDTH + cols
        tl.store(part, tl.sum(d_weight, 0, keep_dims=True), mask=lanes < GROUP)


@triton.jit
def _wide_rows_kernel(x, d_out, result, x_copy, x_stride, d_out_stride, eps, WIDTH: tl.constexpr, COLS: tl.constexpr):
    """A bare norm of one row, or with `d_out` its gradient. The second read of the row finds it in the L2 cache."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, COLS)
    squares, products = tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32)
    for first in range(0, WIDTH, COLS):
        cols = first + lanes
        values = tl.load(x + row * x_stride + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
        squares += values * values
        if d_out is not None:
            products += values * tl.load(d_out + row * d_out_stride + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    along = tl.sum(products) * inverse / WIDTH
    for first in range(0, WIDTH, COLS):
        cols = first + lanes
        values = tl.load(x + row * x_stride + cols, mask=cols < WIDTH)
        if x_copy is not None:
            tl.store(x_copy + row * WIDTH + cols, values, mask=cols < WIDTH)
        y = values.to(tl.float32) * inverse
        if d_out is not None:
            y = (tl.load(d_out + row * d_out_stride + cols, mask=cols < WIDTH).to(tl.float32) - y * along) * inverse
        tl.store(result + row * WIDTH + cols, y, mask=cols < WIDTH)


def _contiguous(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.contiguous()


def _empty_results(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, dtype: torch.dtype, copy: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    gate_copy = gate.new_empty(x.shape) if copy and gate is not None else UNWANTED
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape) if copy else UNWANTED, gate_copy


@opaque("rms_norm_forward", _empty_results)
def _forward(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, dtype: torch.dtype, copy: bool, eps: float,
    round_first: bool, zero_centered: bool, group_size: int | None, gate_kind: str | None, gate_first: bool,
    target: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result and, with `copy`, copies of x and the gate, which cost a write each and no read."""
    count(target)
    results = _empty_results(x, weight, gate, dtype, copy)
    (rows, x_stride), (gate, gate_stride), width = as_rows(x), as_rows(gate), x.shape[-1]
    height, group = x.numel() // width, group_size or width
    if group > MAX_NORM_WIDTH:
        launch(_wide_rows_kernel, (height,), rows, None, *results[:2], x_stride, 0, eps, width, _PIECE, num_warps=8)
        return results
    tile = whole_rows(group)
    launch(
        forward_kernel, (ceil_div(height, tile.rows), width // group),
        rows, None, _contiguous(weight), gate, *results, height, x_stride, gate_stride, eps,
        width, group, round_first, zero_centered, gate_kind, gate_first, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return results


def _fake_backward(
    d_out: Tensor, x: Tensor, weight: Tensor | None, gate: Tensor | None, want_weight: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_weight = weight.new_empty(weight.shape) if want_weight and weight is not None else UNWANTED
    return x.new_empty(x.shape), d_weight, UNWANTED if gate is None else gate.new_empty(x.shape)


@opaque("rms_norm_backward", _fake_backward)
def _backward(
    d_out: Tensor, x: Tensor, weight: Tensor | None, gate: Tensor | None, want_weight: bool, eps: float,
    zero_centered: bool, group_size: int | None, gate_kind: str | None, gate_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if weight is not None:
        refuse_freed(weight)
    d_x, d_weight, d_gate = _fake_backward(d_out, x, weight, gate, False)
    (grads, d_out_stride), (rows, x_stride), (gate, gate_stride) = as_rows(d_out), as_rows(x), as_rows(gate)
    width = x.shape[-1]
    height, group = x.numel() // width, group_size or width
    if group > MAX_NORM_WIDTH:
        strides = x_stride, d_out_stride
        launch(_wide_rows_kernel, (height,), rows, grads, d_x, None, *strides, eps, width, _PIECE, num_warps=8)
        return d_x, d_weight, d_gate
    tile, stages, programs = norm_backward_tile(gpu_of(x), group, max(x.itemsize, d_out.itemsize))
    programs = min(programs, ceil_div(height, tile.rows))
    # Each program sums its own rows, and the parts are added in a fixed order: no atomics.
    parts = x.new_empty((programs, width), dtype=torch.float32) if want_weight else None
    launch(
        backward_kernel, (programs, width // group),
        rows, _contiguous(weight), gate, grads, None, d_x, parts, d_gate,
        height, x_stride, gate_stride, d_out_stride, eps,
        width, group, zero_centered, gate_kind, gate_first, tile.rows, tile.cols, stages, num_warps=tile.warps,
    )  # fmt: skip
    return d_x, d_weight if parts is None or weight is None else parts.sum(0).to(weight.dtype), d_gate


class _RmsNorm(torch.autograd.Function):
    """It saves copies of x and the gate, as eager code does, so that `x += f(norm(x))` works.

    The copies are also results. That ties them into the graph, which a second derivative needs.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, style: NormStyle, target: str
    ) -> tuple[Tensor, ...]:
        copy = not is_dynamo_compiling()
        results = _forward(x, weight, gate, result_dtype(x, weight, style), copy, eps, *style, target)
        ctx.eps, ctx.style, ctx.target = eps, tuple(style), target
        if not copy:
            ctx.save_for_backward(x, weight, gate)
            return results[:1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results[1], weight, results[2])
        ctx.forward_weight = None if weight is None else memory_of(weight)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, *d_copies: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Any] = [None, None, None] if d_out is None else _gradients(ctx, incoming(d_out))
        for at, d_copy in zip((0, 2), d_copies, strict=False):
            if d_copy is not None:
                grads[at] = d_copy if grads[at] is None else grads[at] + d_copy
        return *grads, None, None, None


def memory_of(weight: Tensor) -> Tensor | None:
    """For a forward to keep, and give to `weight_in_backward`."""
    return weight.data if can_hold(weight) else None


def weight_in_backward(saved: Tensor, memory: Any, x: Tensor) -> Tensor:
    """The saved weight, unless its `data` has been freed or offloaded since the forward."""
    return saved if saved.numel() == x.shape[-1] and saved.is_cuda == x.is_cuda else memory


def _gradients(ctx: Any, d_out: Tensor) -> list[Any]:
    x, weight, gate = ctx.saved_tensors
    if weight is not None and not is_dynamo_compiling():
        weight = weight_in_backward(weight, ctx.forward_weight, x)
    if needs_definition(ctx.target, d_out):

        def definition(x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
            return reference(x, weight, ctx.eps, NormStyle(*ctx.style), gate)

        return through_definition(definition, (x, weight, gate), ctx.needs_input_grad[:3], [d_out])
    want_weight = ctx.needs_input_grad[1]
    d_x, d_weight, d_gate = _backward(d_out, x, weight, gate, want_weight, ctx.eps, *ctx.style[1:])
    return [d_x, d_weight if want_weight else None, None if gate is None else d_gate]


def rms_norm(
    target: str, x: Tensor, weight: Tensor | None, eps: float, style: NormStyle, gate: Tensor | None
) -> Tensor:
    if needs_backward(x, weight, gate):
        return applied(_RmsNorm, x, weight_for_backward(weight, x, style), gate, eps, style, target)[0]
    return _forward(x, weight, gate, result_dtype(x, weight, style), False, eps, *style, target)[0]
