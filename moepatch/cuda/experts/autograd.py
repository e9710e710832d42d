"""Tie the experts' passes into autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.cuda.experts import passes
from moepatch.cuda.experts.low_rank import pack, unpack
from moepatch.cuda.experts.sort import Order, ids_of
from moepatch.cuda.opaque import applied
from moepatch.ops import Adapters, Clamp, ExpertWeights, LowRank
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.experts import reference_in, stack
from moepatch.ops.saving import needs_backward, private

Form = tuple[bool, bool, float | None, float | None]
"""The passes' description of the experts: transposed, interleaved, and the clamped activation's alpha and limit."""
_SWIGLU: Form = (False, False, None, None)


class _Call(NamedTuple):
    """All of a call but its tensors, which are the input, the scores, the ids, the factors and then the weights."""

    form: Form
    listed: bool
    """The weights are a list's matrices, and not `ExpertWeights.tensors`."""
    up_scale: float | None
    """`None` without an adapter, which then has no factors among the tensors."""
    down_scale: float | None
    dtype: torch.dtype
    target: str


def _split(call: _Call, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """What belongs to the up projection's factors, to the down projection's, and to the weights."""
    up = 0 if call.up_scale is None else 2
    both = up if call.down_scale is None else up + 2
    return list(items[:up]), list(items[up:both]), list(items[both:])


def _projection(call: _Call, weights: list[Any], *, down: bool) -> tuple[Tensor, Tensor | None]:
    """Its matrices and biases. A list is stacked for each pass, rather than keep a second copy of the model."""
    if call.listed:
        return stack(weights, down=down), None
    return (weights[1], weights[3]) if down else (weights[0], weights[2])


def _forward(call: _Call, x: Tensor, scores: Tensor, ids: Tensor, rest: Sequence[Any], save: bool) -> list[Tensor]:
    up_factors, down_factors, weights = _split(call, rest)
    gate_up, gate_up_bias = _projection(call, weights, down=False)
    down, down_bias = _projection(call, weights, down=True)
    return passes.forward(
        x, ids, scores, gate_up, down, gate_up_bias, down_bias, up_factors, down_factors,
        call.up_scale or 0.0, call.down_scale or 0.0, *call.form, call.dtype, save, call.target,
    )  # fmt: skip


class _Experts(torch.autograd.Function):
    """`uncast` is the input that autocast made `x` of, if it did. It takes the gradient, unrounded."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, uncast: Tensor | None, x: Tensor, scores: Tensor, ids: Tensor, *rest: Tensor | None
    ) -> Tensor:
        out, *kept = _forward(call, x, scores, ids, rest, True)
        # The weights are saved as given, never a cast or a stack: ZeRO-3 and FSDP refill them before backward.
        ctx.save_for_backward(x, scores, *rest, *kept)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out = incoming(d_out)
        call: _Call = ctx.call
        _, want_uncast, want_x, want_scores, _, *wanted = ctx.needs_input_grad
        x, scores, *rest = ctx.saved_tensors
        rest, (z, *kept) = rest[: len(wanted)], rest[len(wanted) :]
        order, narrow = kept[: len(Order._fields)], kept[len(Order._fields) :]
        if needs_definition(call.target, d_out):
            definition = functools.partial(_definition, call, ids_of(Order(*order), scores.shape[1]))
            grads = through_definition(definition, (x, scores, *rest), (want_x, want_scores, *wanted), [d_out])
            return None, None, *grads[:2], None, *grads[2:]
        if not is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `del z` below then frees it
        up_factors, down_factors, weights = _split(call, rest)
        want_up_factors, want_down_factors, want = _split(call, wanted)
        by_stack = [any(want[0::3]) or any(want[1::3]), any(want[2::3]), False, False] if call.listed else want

        matrices, bias = _projection(call, weights, down=True)
        dz, d_scores, d_down, d_down_bias, *d_down_factors = passes.backward_down(
            d_out, z, scores, matrices, bias, order,
            down_factors + narrow[-1:] if down_factors else [], call.down_scale or 0.0, *call.form,
            by_stack[1], by_stack[3], any(want_down_factors),
        )  # fmt: skip
        del z, matrices
        matrices, bias = _projection(call, weights, down=False)
        dx, d_gate_up, d_gate_up_bias, *d_up_factors = passes.backward_up(
            dz, x, matrices, bias, order,
            up_factors + narrow[:1] if up_factors else [], call.up_scale or 0.0, scores.shape[1], call.form[0],
            call.dtype, want_x, by_stack[0], by_stack[2], any(want_up_factors),
        )  # fmt: skip
        d_weights: list[Any] = [d_gate_up, d_down, d_gate_up_bias, d_down_bias]
        if call.listed:
            d_weights = _unstack(d_gate_up if by_stack[0] else None, d_down if by_stack[1] else None, len(want) // 3)
        # A factor stands in for its own gradient where that is not wanted.
        pairs = zip([*(d_up_factors or up_factors), *(d_down_factors or down_factors), *d_weights], wanted, strict=True)
        return (
            None,
            dx if want_uncast else None,
            dx if want_x and not want_uncast else None,
            d_scores if want_scores else None,
            None,
            *[g if w else None for g, w in pairs],
        )


def _definition(call: _Call, ids: Tensor, x: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    up_factors, down_factors, weights = _split(call, rest)
    (gate_up, gate_up_bias), (down, down_bias) = (_projection(call, weights, down=down) for down in (False, True))
    transposed, interleaved, alpha, limit = call.form
    clamp = None if alpha is None or limit is None else Clamp(alpha, limit)
    described = ExpertWeights(gate_up, down, gate_up_bias, down_bias, transposed, interleaved, clamp)
    adapters = Adapters(
        unpack(up_factors, call.up_scale, transposed), unpack(down_factors, call.down_scale, transposed)
    )
    return reference_in(x.dtype, x.to(call.dtype), ids, scores, described, adapters)


def _unstack(d_gate_up: Tensor | None, d_down: Tensor | None, count: int) -> list[Tensor | None]:
    halves = [None] * (2 * count) if d_gate_up is None else d_gate_up.view(2 * count, -1, d_gate_up.shape[2]).unbind()
    downs = [None] * count if d_down is None else d_down.unbind()
    return [grad for e in range(count) for grad in (halves[2 * e], halves[2 * e + 1], downs[e])]


def _run(
    target: str, x: Tensor, ids: Tensor, scores: Tensor, weights: Sequence[Tensor | None], adapters: Adapters,
    form: Form, listed: bool,
) -> Tensor:  # fmt: skip
    call = _Call(form, listed, _scale(adapters.gate_up), _scale(adapters.down), x.dtype, target)
    dtype = product_dtype(x)
    rest = [*pack(adapters.gate_up, dtype, form[0]), *pack(adapters.down, dtype, form[0]), *weights]
    if not needs_backward(x, scores, *rest):
        return _forward(call, x.to(dtype), scores, ids, rest, False)[0]
    # Eager code saves gathered rows, so its caller is free to overwrite x, the scores and the biases.
    if not listed:
        rest[-2:] = [None if bias is None else private(bias) for bias in rest[-2:]]
    return applied(_Experts, call, None if x.dtype == dtype else x, private(x, dtype), private(scores), ids, *rest)


def _scale(adapter: LowRank | None) -> float | None:
    return None if adapter is None else float(adapter.scale)


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters) -> Tensor:
    alpha, limit = weights.clamp or (None, None)
    form = (weights.transposed, weights.interleaved, alpha, limit)
    return _run(target, x, ids, scores, weights.tensors, adapters, form, False)


def listed_experts(
    target: str, x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters
) -> Tensor:
    return _run(target, x, ids, scores, matrices, adapters, _SWIGLU, True)
