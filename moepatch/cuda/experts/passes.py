"""The experts' passes, each a few launches. They allocate and launch; `plan` has chosen the kernels.

Between forward and backward only the inputs and `Saved` are kept. The backward is in two passes, so that z can be freed
before the larger weight gradient is allocated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts import fp16
from moepatch.cuda.experts.combine import combine
from moepatch.cuda.experts.low_rank import Update, factor_grad, narrow_rows
from moepatch.cuda.experts.operands import (
    Grads,
    Needs,
    Operand,
    Saved,
    aligned,
    dense,
    empty_grads,
    empty_narrow,
    matrices_of,
)
from moepatch.cuda.experts.places import Numbered, by_place
from moepatch.cuda.experts.plan import Multiply, ProjectionPlan, Weights, plan
from moepatch.cuda.experts.sort import Order, empty_order, sort_slots
from moepatch.cuda.experts.weight_grads import bias_grad
from moepatch.cuda.opaque import UNWANTED, count, on_device, opaque
from moepatch.ops.experts import ExpertsSpec


class Call(NamedTuple):
    """All of a call but its tensors."""

    spec: ExpertsSpec
    choices: int
    """K: how many slots share a row of the input."""
    dtype: torch.dtype
    """That of the output, and of the input's gradient."""
    target: str


class Forward(NamedTuple):
    out: Tensor
    saved: Saved


class DownGrads(NamedTuple):
    grads: Grads
    """Its `input` is dz [rows, 2I or I], the gradient of the up projection's output."""
    scores: Tensor


def weights_for(
    source: Tensor, operand: Operand, order: Order, transposed: bool, k: int | None, scores: Tensor | None = None
) -> tuple[Weights, Tensor]:
    """The right-hand side of a forward product, and the narrow rows that its adapter's gradient will need."""
    update, kept = None, UNWANTED
    if operand.a is not None:
        a = aligned(operand.a)
        rows, kept = narrow_rows(source, a, operand.scale, order, rank_last=transposed, k=k, scores=scores)
        update = Update(rows, aligned(operand.b))
    return Weights(matrices_of(operand, source.dtype), aligned(operand.bias), update), kept


def _fake_forward(
    x: Tensor, ids: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call, save: bool, *_: Tensor | None
) -> Forward:
    spec, order = call.spec, empty_order(ids, call.spec.experts)
    height = order.slot_of_row.shape[0]
    z = x.new_empty((2 if spec.gated else 1, height, spec.width)) if save else UNWANTED
    narrow = empty_narrow(x, height, up, spec.up.transposed), empty_narrow(x, height, down, spec.down.transposed)
    return Forward(x.new_empty((scores.shape[0], x.shape[1]), dtype=call.dtype), Saved(z, order, *narrow))


@opaque("experts_forward", _fake_forward)
def forward(
    x: Tensor, ids: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call, save: bool, residual: Tensor | None
) -> Forward:
    """x [T, H] in the products' dtype, ids [T, K] and scores [T, K] give [T, H]. z is kept only if `save`.

    With scores [T * K, 1], each slot is weighted alone and nothing is summed, which gives [T * K, H].
    """
    saved, rest = start_forward(x, ids, scores, up, down, call, save)
    return Forward(rest.run(None, residual), saved)


class RestOfForward:
    """The down product and the sum. No backward reads their results."""

    def __init__(self, down: Multiply, a: Tensor, weights: Weights, order: Order, scores: Tensor, call: Call) -> None:
        self._down, self._operands = down, (a, weights, order, None)
        self._order, self._scores, self._dtype = order, scores, call.dtype

    def run(self, out: Tensor | None, residual: Tensor | None) -> Tensor:
        y = self._down(*self._operands)
        del self._operands
        return combine(y, self._scores, self._order, self._scores.shape[1], self._dtype, out, residual)


def start_forward(
    x: Tensor, ids: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call, save: bool,
    routed: int | None = None, numbered: Numbered | None = None,
) -> tuple[Saved, RestOfForward]:  # fmt: skip
    """`forward`, as far as a backward needs it. `routed` is as in `sort_slots`.

    If the ids are already `numbered`, the scores and the result have a row for each place.
    """
    count(call.target)
    order = sort_slots(aligned(ids), call.spec.experts, routed) if numbered is None else numbered.order
    of_output = order if numbered is None else by_place(order, *numbered.places)
    return activate(x, scores, up, down, call, save, order, of_output)


def activate(
    x: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call, save: bool, order: Order, of_output: Order
) -> tuple[Saved, RestOfForward]:
    """`start_forward`, on slots that are sorted."""
    spec, k = call.spec, call.choices
    kernels = plan(spec, gpu_of(x)).fused
    assert kernels is not None
    x, scores = dense(x, x.dtype), aligned(scores)
    z = x.new_empty((2 if spec.gated else 1, order.slot_of_row.numel(), spec.width)) if save else UNWANTED
    weights, up_narrow = weights_for(x, up, order, spec.up.transposed, k)
    a = kernels.activate_up(x, weights, order, k, z)
    del weights  # under autocast, a copy
    weights, down_narrow = weights_for(a, down, of_output, spec.down.transposed, None, scores)
    return Saved(z, order, up_narrow, down_narrow), RestOfForward(kernels.down, a, weights, of_output, scores, call)


def _fake_backward_down(
    d_out: Tensor, scores: Tensor, down: Operand, saved: Saved, call: Call, needs: Needs
) -> DownGrads:
    dz = saved.z.new_empty((saved.z.shape[1], call.spec.up.outputs))
    return DownGrads(empty_grads(dz, down, needs), scores.new_empty(scores.shape))


@opaque("experts_backward_down", _fake_backward_down)
def backward_down(d_out: Tensor, scores: Tensor, down: Operand, saved: Saved, call: Call, needs: Needs) -> DownGrads:
    """Back through the sum, the down projection and the activation."""
    dtype, transposed, order, k = call.spec.dtype, call.spec.down.transposed, saved.order, scores.shape[1]
    kernels = plan(call.spec, gpu_of(d_out)).fused
    assert kernels is not None
    in_fp16, d_out, scores = dtype == torch.float16, aligned(d_out), aligned(scores)
    if in_fp16:
        grad, scaled, factor = fp16.normalised(d_out, scores)
    else:
        grad, scaled = dense(d_out, dtype), scores
    update = None
    if down.a is not None:  # a gradient passes an adapter the other way round: through b onto the rank, then through a
        back, narrow = narrow_rows(
            grad, aligned(down.b), down.scale, order, rank_last=not transposed, k=k, scores=scaled if in_fp16 else None
        )
        update = Update(back, aligned(down.a))
    dz, d_scores, activation = kernels.through_activation(
        grad, Weights(matrices_of(down, dtype, in_backward=True), aligned(down.bias), update), order,
        dense(saved.z, dtype), scaled, needs.matrices or needs.factors,
    )  # fmt: skip
    if in_fp16:
        d_scores = (d_scores * factor).to(scores.dtype)
    d_matrices = d_bias = d_a = d_b = UNWANTED
    if needs.matrices and activation is not None:
        gathered = (*fp16.weighted_rows(d_out, scores, order), 1) if in_fp16 else (grad, order, k)
        d_matrices = kernels.down_grad(activation, *gathered, down.matrices.dtype)
    if needs.bias and down.bias is not None:
        d_bias = bias_grad(d_out, scores, order, down.bias.dtype)
    if needs.factors and activation is not None:
        d_a = factor_grad(narrow, activation, order, rank_last=transposed).to(dtype)
        d_b = factor_grad(saved.down_narrow, d_out if in_fp16 else grad, order, rank_last=not transposed, k=k).to(dtype)
    return DownGrads(Grads(dz, d_matrices, d_bias, d_a, d_b), d_scores)


def fake_backward_up(
    dz: Tensor, x: Tensor, up: Operand, order: Order, kept: Tensor | None, call: Call, needs: Needs
) -> Grads:
    return empty_grads(x.new_empty(x.shape, dtype=call.dtype) if needs.input else UNWANTED, up, needs)


@opaque("experts_backward_up", fake_backward_up)
def backward_up(
    dz: Tensor, x: Tensor, up: Operand, order: Order, kept: Tensor | None, call: Call, needs: Needs
) -> Grads:
    return through_projection(plan(call.spec, gpu_of(x)).up, dz, x, up, order, kept, call, needs)


@on_device
def backward_up_sending(
    dz: Tensor, x: Tensor, up: Operand, order: Order, kept: Tensor | None, call: Call, needs: Needs,
    send_back: Callable[[Tensor], None],
) -> Grads:  # fmt: skip
    return through_projection(plan(call.spec, gpu_of(x)).up, dz, x, up, order, kept, call, needs, send_back)


def through_projection(
    kernels: ProjectionPlan, d_rows: Tensor, x: Tensor, operand: Operand, order: Order, kept: Tensor | None,
    call: Call, needs: Needs, send_back: Callable[[Tensor], None] | None = None,
) -> Grads:  # fmt: skip
    """Back through a projection that gathered x, from its output's gradient as sorted rows.

    `kept` is the narrow rows of its forward, if it has an adapter. `send_back` is as in `Received`.
    """
    x, k, transposed = dense(x, x.dtype), call.choices, kernels.transposed
    update = None
    if operand.a is not None and (needs.input or needs.factors):
        back, narrow = narrow_rows(d_rows, aligned(operand.b), operand.scale, order, rank_last=not transposed)
        update = Update(back, aligned(operand.a))
        if needs.input and x.dtype == torch.float16:
            update = fp16.split_update(narrow, update.factor, rank_last=transposed)
    dx = d_matrices = d_bias = d_a = d_b = UNWANTED
    if needs.input:
        by_row = kernels.input_grad(
            d_rows, Weights(matrices_of(operand, x.dtype, in_backward=True), None, update), order, None
        )
        dx = combine(by_row, None, order, k, call.dtype)
        del by_row
        if send_back is not None:
            send_back(dx)
    bias = operand.bias if needs.bias else None
    if needs.matrices and bias is not None:
        d_matrices, d_bias = kernels.matrix_and_bias_grads(d_rows, x, order, k, operand.matrices.dtype, bias.dtype)
    elif needs.matrices:
        d_matrices = kernels.matrix_grad(d_rows, x, order, k, operand.matrices.dtype)
    elif bias is not None:
        d_bias = bias_grad(d_rows, None, order, bias.dtype)
    if needs.factors and kept is not None:
        d_a = factor_grad(narrow, x, order, rank_last=transposed, k=k).to(x.dtype)
        d_b = factor_grad(kept, d_rows, order, rank_last=not transposed).to(x.dtype)
    return Grads(dx, d_matrices, d_bias, d_a, d_b)
