"""The experts op: sort the slots by expert, run two grouped products with the activation between, and combine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moepatch.npu.calls import count, with_definition
from moepatch.npu.products import grouped_linear, low_rank
from moepatch.npu.slots import combine, scatter
from moepatch.npu.swiglu import swiglu_of_halves
from moepatch.ops import Adapters, ExpertWeights, LowRank
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.experts import _activate, reference_in, stack
from moepatch.ops.saving import private


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters) -> Tensor:
    count(target)
    rows, slots = scatter(x.to(product_dtype(x)), ids, scores, len(weights.down))
    rows = _project(rows, slots.ends, [weights.gate_up], adapters.gate_up, weights.gate_up_bias, weights.transposed)
    rows = _activation(rows, weights).to(product_dtype(x))  # as in stock, an fp32 bias lifts it out of autocast
    rows = _project(rows, slots.ends, [weights.down], adapters.down, weights.down_bias, weights.transposed)
    out, form = combine(rows, slots).to(x.dtype), list[Any](weights[4:])
    if not out.requires_grad:
        return out
    tensors = [*weights.tensors[:2], *(None if bias is None else private(bias) for bias in weights.tensors[2:])]
    return _with_definition(target, out, x, ids, scores, adapters, tensors, lambda given: ExpertWeights(*given, *form))


def listed_experts(
    target: str, x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters
) -> Tensor:
    count(target)
    rows, slots = scatter(x.to(product_dtype(x)), ids, scores, len(matrices) // 3)
    rows = _project(rows, slots.ends, [matrix for i, matrix in enumerate(matrices) if i % 3 != 2], adapters.gate_up)
    rows = _project(swiglu_of_halves(rows), slots.ends, matrices[2::3], adapters.down)
    out = combine(rows, slots).to(x.dtype)
    return _with_definition(target, out, x, ids, scores, adapters, matrices, _stacked) if out.requires_grad else out


def _stacked(matrices: list[Tensor]) -> ExpertWeights:
    return ExpertWeights(stack(matrices, down=False), stack(matrices, down=True))


def _with_definition(
    target: str, out: Tensor, x: Tensor, ids: Tensor, scores: Tensor, adapters: Adapters,
    tensors: Sequence[Tensor | None], describe: Callable[[Any], ExpertWeights],
) -> Tensor:  # fmt: skip
    """`describe` makes the weights of `tensors`. The definition holds no tensor itself, so a checkpoint frees them."""
    dtype, scales = product_dtype(x), [None if adapter is None else adapter.scale for adapter in adapters]

    def definition(x: Tensor, ids: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        given = iter(rest)
        adapters = Adapters(*[None if scale is None else LowRank(next(given), next(given), scale) for scale in scales])
        return reference_in(dtype, x, ids, scores, describe(list(given)), adapters)

    copies = [private(tensor) for tensor in (x, ids, scores, *adapters.tensors)]
    return with_definition(target, out, definition, *copies, *tensors)


def _project(
    rows: Tensor,
    ends: Tensor,
    weight: list[Tensor],
    adapter: LowRank | None,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    out = grouped_linear(rows, ends, weight, bias, transposed=transposed)
    return out if adapter is None else out + low_rank(rows, ends, adapter)


def _activation(z: Tensor, weights: ExpertWeights) -> Tensor:
    """z [M, 2I] -> [M, I]."""
    if weights.clamp is None and not weights.interleaved:
        return swiglu_of_halves(z)
    gate, up = z.unflatten(1, (-1, 2)).unbind(2) if weights.interleaved else z.chunk(2, 1)
    if weights.clamp is None:
        return swiglu_of_halves(torch.cat([gate, up], 1))
    # npu_clipped_swiglu computes this, but has no derivative.
    return _activate(gate, up, weights.clamp).contiguous()
