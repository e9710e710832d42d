"""Tie the experts' passes into autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.experts import passes
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.guards import incoming, needs_backward, refuse_overwritten, watch
from moepatch.ops import Adapters, ExpertWeights
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.experts import stack

Form = tuple[bool, bool, float | None, float | None]
"""The passes' description of the experts: transposed, interleaved, and the clamped activation's alpha and limit."""
_SWIGLU: Form = (False, False, None, None)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
        down_bias: Tensor | None, ids: Tensor, form: Form, dtype: torch.dtype, target: str,
    ) -> Tensor:  # fmt: skip
        parameters = (gate_up, down, gate_up_bias, down_bias)
        out, *kept = passes.forward(x, ids, scores, *parameters, *form, dtype, True, target)
        # The parameters themselves are saved, never a cast or a view: ZeRO-3 and FSDP refill them before backward.
        ctx.save_for_backward(x, scores, *parameters, *kept)
        watch(ctx, x, scores)
        ctx.form = form
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out = incoming(d_out)
        refuse_overwritten(ctx)
        x, scores, gate_up, down, gate_up_bias, down_bias, z, *order = ctx.saved_tensors
        form: Form = ctx.form
        wanted = ctx.needs_input_grad[:6]
        want_x, _, want_gate_up, want_down, want_gate_up_bias, want_down_bias = wanted
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `del z` below then frees it
        dz, d_scores, d_down, d_down_bias = passes.backward_down(
            d_out, z, scores, down, down_bias, order, *form, want_down, want_down_bias
        )
        del z
        dx, d_gate_up, d_gate_up_bias = passes.backward_up(
            dz, x, gate_up, gate_up_bias, order, scores.shape[1], form[0], want_x, want_gate_up, want_gate_up_bias
        )
        grads = (dx, d_scores, d_gate_up, d_down, d_gate_up_bias, d_down_bias)
        return *[grad if want else None for grad, want in zip(grads, wanted, strict=True)], None, None, None, None


class _ListedExperts(torch.autograd.Function):
    """Stacks the matrices for the forward and again for the backward, rather than keep a second copy of the model."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scores: Tensor, ids: Tensor, dtype: torch.dtype, target: str, *matrices: Tensor
    ) -> Tensor:
        out, *kept = _listed_forward(x, ids, scores, list(matrices), dtype, True, target)
        ctx.save_for_backward(x, scores, *kept, *matrices)
        watch(ctx, x, scores)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out = incoming(d_out)
        refuse_overwritten(ctx)
        x, scores, z, *rest = ctx.saved_tensors
        order, matrices = rest[: len(Order._fields)], rest[len(Order._fields) :]
        want_x, wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[5:]
        want_gate_up, want_down = any(wanted[0::3]) or any(wanted[1::3]), any(wanted[2::3])
        dz, d_scores, d_down, _ = passes.backward_down(
            d_out, z, scores, stack(matrices, down=True), None, order, *_SWIGLU, want_down, False
        )
        dx, d_gate_up, _ = passes.backward_up(
            dz, x, stack(matrices, down=False), None, order, scores.shape[1], False, want_x, want_gate_up, False
        )
        gates_and_ups = d_gate_up.view(-1, *matrices[0].shape).unbind() if want_gate_up else ()
        downs = d_down.unbind() if want_down else ()
        grads = [
            None if not want else downs[i // 3] if i % 3 == 2 else gates_and_ups[i - i // 3]
            for i, want in enumerate(wanted)
        ]
        return dx if want_x else None, d_scores, None, None, None, *grads


def _listed_forward(
    x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], dtype: torch.dtype, save: bool, target: str
) -> list[Tensor]:
    gate_up, down = stack(matrices, down=False), stack(matrices, down=True)
    return passes.forward(x, ids, scores, gate_up, down, None, None, *_SWIGLU, dtype, save, target)


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters) -> Tensor:
    assert not adapters.tensors
    alpha, limit = weights.clamp or (None, None)
    form = (weights.transposed, weights.interleaved, alpha, limit)
    dtype, x = x.dtype, x.to(product_dtype(x))
    if needs_backward(x, scores, *weights.tensors):
        return _Experts.apply(x, scores, *weights.tensors, ids, form, dtype, target)
    return passes.forward(x, ids, scores, *weights.tensors, *form, dtype, False, target)[0]


def listed_experts(
    target: str, x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters
) -> Tensor:
    assert not adapters.tensors
    dtype, x = x.dtype, x.to(product_dtype(x))
    if needs_backward(x, scores, *matrices):
        return _ListedExperts.apply(x, scores, ids, dtype, target, *matrices)
    return _listed_forward(x, ids, scores, matrices, dtype, False, target)[0]
