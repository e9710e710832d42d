"""The experts op: sort the slots by expert, run two grouped products with the activation between, and combine."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count
from moepatch.npu.products import grouped_linear, low_rank
from moepatch.npu.slots import combine, scatter
from moepatch.npu.swiglu import swiglu_of_halves
from moepatch.ops import Adapters, ExpertWeights, LowRank
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.experts import _activate


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters) -> Tensor:
    count(target)
    rows, slots = scatter(x.to(product_dtype(x)), ids, scores, len(weights.down))
    rows = _project(rows, slots.ends, [weights.gate_up], adapters.gate_up, weights.gate_up_bias, weights.transposed)
    rows = _activation(rows, weights).to(product_dtype(x))  # as in stock, an fp32 bias lifts it out of autocast
    rows = _project(rows, slots.ends, [weights.down], adapters.down, weights.down_bias, weights.transposed)
    return combine(rows, slots).to(x.dtype)


def listed_experts(
    target: str, x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters
) -> Tensor:
    count(target)
    rows, slots = scatter(x.to(product_dtype(x)), ids, scores, len(matrices) // 3)
    rows = _project(rows, slots.ends, [matrix for i, matrix in enumerate(matrices) if i % 3 != 2], adapters.gate_up)
    rows = _project(swiglu_of_halves(rows), slots.ends, matrices[2::3], adapters.down)
    return combine(rows, slots).to(x.dtype)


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
