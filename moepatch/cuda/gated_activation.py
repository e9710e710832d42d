"""The gated activation of two separate tensors, as a dense MLP's Linear modules produce them."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.activation import activate, constants, with_gradient_limit
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import applied, as_rows, count, opaque
from moepatch.cuda.tiles import row_pieces
from moepatch.ops.activation import Activation
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.gated_activation import reference
from moepatch.ops.saving import needs_backward, private


@triton.jit(do_not_specialize=["height"])
def _gated_activation_kernel(
    gate, up, out, d_out, d_gate, d_up, height, gate_stride, up_stride, d_out_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, CAP_LAST: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
):  # fmt: skip
    """The forward if `out` is given, else the backward."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < height) & (cols < WIDTH)
    gates = tl.load(gate + rows * gate_stride + cols, mask=inside).to(tl.float32)
    ups = tl.load(up + rows * up_stride + cols, mask=inside).to(tl.float32)
    a, by_gate, by_up = activate(gates, ups, FUNCTION, LIMIT, CAP_LAST, ALPHA, UP_OFFSET, gate.dtype.element_ty)
    if out is not None:
        tl.store(out + rows * WIDTH + cols, a, mask=inside)
    else:
        grad = tl.load(d_out + rows * d_out_stride + cols, mask=inside).to(tl.float32)
        tl.store(d_gate + rows * WIDTH + cols, grad * by_gate, mask=inside)
        tl.store(d_up + rows * WIDTH + cols, grad * by_up, mask=inside)


def _launch(
    gate: Tensor, up: Tensor, activation: Activation, *, out: Tensor | None = None,
    d_out: Tensor | None = None, d_gate: Tensor | None = None, d_up: Tensor | None = None,
) -> None:  # fmt: skip
    width = gate.shape[-1]
    height, tile = gate.numel() // width, row_pieces(width)
    (gates, gate_stride), (ups, up_stride), (d_out, d_out_stride) = as_rows(gate), as_rows(up), as_rows(d_out)
    launch(
        _gated_activation_kernel, (ceil_div(height, tile.rows) * ceil_div(width, tile.cols),),
        gates, ups, out, d_out, d_gate, d_up, height, gate_stride, up_stride, d_out_stride,
        width, tile.rows, tile.cols, *constants(activation), num_warps=tile.warps,
    )  # fmt: skip


def _empty_result(gate: Tensor, up: Tensor, *_: Any) -> Tensor:
    return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))


@opaque("gated_activation_forward", _empty_result)
def _forward(
    gate: Tensor, up: Tensor, function: str, limit: float | None, cap_last: bool, alpha: float, up_offset: float,
    target: str,
) -> Tensor:  # fmt: skip
    count(target)
    out = _empty_result(gate, up)
    _launch(gate, up, Activation(function, limit, cap_last, alpha, up_offset), out=out)
    return out


def _empty_grads(gate: Tensor, up: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), up.new_empty(up.shape)


@opaque("gated_activation_backward", _empty_grads)
def _backward(
    gate: Tensor, up: Tensor, d_out: Tensor,
    function: str, limit: float | None, cap_last: bool, alpha: float, up_offset: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    d_gate, d_up = _empty_grads(gate, up)
    activation = with_gradient_limit(Activation(function, limit, cap_last, alpha, up_offset))
    _launch(gate, up, activation, d_out=d_out, d_gate=d_gate, d_up=d_up)
    return d_gate, d_up


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation, target: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation, ctx.target = tuple(activation), target
        return _forward(gate, up, *activation, target)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out = incoming(d_out)
        gate, up = ctx.saved_tensors
        if needs_definition(ctx.target, d_out):
            inputs = gate, up, Activation(*ctx.activation)
            return *through_definition(reference, inputs, ctx.needs_input_grad[:3], [d_out]), None
        return *_backward(gate, up, d_out, *ctx.activation), None, None


def gated_activation(target: str, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if not needs_backward(gate, up):
        return _forward(gate, up, *activation, target)
    if not gate.requires_grad:  # eager code then saves neither
        gate, up = private(gate), private(up)
    return applied(_GatedActivation, gate, up, activation, target)
