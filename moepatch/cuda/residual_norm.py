"""RMSNorm's kernels with the residual sum inside: on the way in, and again for the two gradients."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import applied, count, on_device, refuse_freed
from moepatch.cuda.rms_norm import backward_kernel, forward_kernel, memory_of, weight_in_backward
from moepatch.cuda.tiles import norm_backward_tile, whole_rows
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.rms_norm import NormStyle, reference, result_dtype, weight_for_backward
from moepatch.ops.saving import needs_backward


@on_device
def _forward(
    x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, style: NormStyle, copy: bool
) -> tuple[Tensor, Tensor]:
    """The sum, which is x itself unless there is an addend or `copy`; and its norm."""
    shape = x.shape
    width, height = shape[-1], x.numel() // shape[-1]
    total = x.new_empty(shape) if copy or addend is not None else None
    out, tile = x.new_empty(shape, dtype=result_dtype(x, weight, style)), whole_rows(width)
    launch(
        forward_kernel, (ceil_div(height, tile.rows),),
        x.contiguous(), None if addend is None else addend.contiguous(), weight.contiguous(), None, out, total, None,
        height, width, 0, eps,
        width, width, style.round_first, style.zero_centered, None, False, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return x if total is None else total, out


@on_device
def _backward(
    total: Tensor, weight: Tensor, d_total: Tensor | None, d_out: Tensor,
    eps: float, style: NormStyle, want_weight: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    refuse_freed(weight)
    width, height = total.shape[-1], total.numel() // total.shape[-1]
    tile, stages, programs = norm_backward_tile(gpu_of(total), width, max(total.itemsize, d_out.itemsize))
    programs = min(programs, ceil_div(height, tile.rows))
    d_x = total.new_empty(total.shape)
    parts = total.new_empty((programs, width), dtype=torch.float32) if want_weight else None
    launch(
        backward_kernel, (programs,),
        total.contiguous(), weight.contiguous(), None, d_out.contiguous(),
        None if d_total is None else d_total.contiguous(), d_x, parts, None, height, width, 0, width, eps,
        width, width, style.zero_centered, None, False, tile.rows, tile.cols, stages, num_warps=tile.warps,
    )  # fmt: skip
    return d_x, None if parts is None else parts.sum(0).to(weight.dtype)


class _ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, style: NormStyle, target: str
    ) -> tuple[Tensor, Tensor]:
        total, out = _forward(x, addend, weight, eps, style, True)  # x is the layer's input, and may be overwritten
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.style, ctx.target, ctx.forward_weight = eps, style, target, memory_of(weight)
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(total)
        return total, out

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        want_x, want_addend, want_weight = ctx.needs_input_grad[:3]
        d_total, d_out = incoming(d_total), incoming(d_out)
        d_x, d_weight = d_total, None
        if d_out is not None:
            total, weight = ctx.saved_tensors
            weight = weight_in_backward(weight, ctx.forward_weight, total)
            if needs_definition(ctx.target, d_total, d_out):
                norm = functools.partial(reference, eps=ctx.eps, style=ctx.style)
                d_x, d_weight = through_definition(norm, (total, weight), (want_x or want_addend, want_weight), [d_out])
                d_x = d_x if d_x is None or d_total is None else d_x + d_total
            else:
                d_x, d_weight = _backward(total, weight, d_total, d_out, ctx.eps, ctx.style, want_weight)
        return d_x if want_x else None, d_x if want_addend else None, d_weight, None, None, None


def residual_norm(
    target: str, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, style: NormStyle
) -> tuple[Tensor, Tensor]:
    count(target)
    if not needs_backward(x, addend, weight):
        return _forward(x, addend, weight, eps, style, False)
    trained = addend if addend is not None and addend.requires_grad else x
    return applied(_ResidualNorm, x, addend, weight_for_backward(weight, trained, style), eps, style, target)
