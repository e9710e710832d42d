"""Put given ids in the place of what a router has chosen: one launch, and one for the gradient."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, on_device
from moepatch.cuda.router import gradient, load_rows, store_gradient, weigh
from moepatch.cuda.tiles import whole_rows
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.router import RouterSpec
from moepatch.ops.router_controls import Forced
from moepatch.ops.saving import needs_backward, private


@triton.jit(do_not_specialize=["T"])
def _force_kernel(
    scores, free_weights, free, given, weights, ids, differs, T, E: tl.constexpr, K: tl.constexpr,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, slots = tl.arange(0, COLS)[None, :], tl.arange(0, SLOTS)[None, :]
    places, inside = tokens * K + slots, (tokens < T) & (slots < K)
    wanted = tl.load(given + places, mask=inside, other=-1).to(tl.int32)
    missing = wanted >= 0
    for slot in range(K):
        missing &= wanted != tl.load(free + tokens * K + slot, mask=tokens < T, other=0).to(tl.int32)
    replaced = tl.max(missing.to(tl.int32), 1, keep_dims=True) > 0

    x = load_rows(scores, tokens, experts, experts < E, T, E)
    weight = weigh(x, tl.maximum(wanted, 0), slots < K, replaced, SCORE, RENORMALIZE, EPS, MIN_SUM, SCALE)
    weight = tl.where(replaced, weight, tl.load(free_weights + places, mask=inside, other=0.0).to(tl.float32))
    chosen = tl.where(replaced, wanted.to(tl.int64), tl.load(free + places, mask=inside, other=0))
    tl.store(weights + places, weight, mask=inside)
    tl.store(ids + places, chosen, mask=inside)
    tl.store(differs + tokens, replaced, mask=tokens < T)


@triton.jit(do_not_specialize=["T"])
def _force_backward_kernel(
    scores, ids, differs, d_weights, d_scores, d_free, T, E: tl.constexpr, K: tl.constexpr,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A token's gradient goes to the scores if its experts were replaced, and else to the router's own weights."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slots = tl.arange(0, SLOTS)[None, :]
    places, inside = tokens * K + slots, (tokens < T) & (slots < K)
    differ = tl.load(differs + tokens, mask=tokens < T, other=0).to(tl.int32)
    tl.store(d_free + places, tl.load(d_weights + places, mask=inside & (differ == 0), other=0.0), mask=inside)
    store_gradient(
        scores, ids, d_weights, d_scores, tokens, differ != 0, T, E, K,
        SCORE, RENORMALIZE, EPS, MIN_SUM, SCALE, ROWS, COLS,
    )  # fmt: skip


@on_device
def _force(scores: Tensor, spec: RouterSpec, free_weights: Tensor, free: Tensor, given: Tensor) -> Forced:
    tokens, experts = scores.shape
    weights, ids = free_weights.new_empty(free.shape), free.new_empty(free.shape)
    differs, tile = free.new_empty(tokens, dtype=torch.bool), whole_rows(experts, 1024)
    launch(
        _force_kernel, (ceil_div(tokens, tile.rows),), scores.contiguous(), free_weights.contiguous(),
        free.contiguous(), given.contiguous(), weights, ids, differs, tokens, experts, *spec[:-1],
        tile.rows, tile.cols, next_power_of_2(spec.k), num_warps=tile.warps,
    )  # fmt: skip
    return weights, ids, differs


@on_device
def _force_backward(
    scores: Tensor, spec: RouterSpec, ids: Tensor, differs: Tensor, d_weights: Tensor
) -> tuple[Tensor, Tensor]:
    (tokens, experts), tile = scores.shape, whole_rows(scores.shape[1], 1024)
    d_scores, d_free = scores.new_empty(scores.shape), d_weights.new_empty(ids.shape)
    launch(
        _force_backward_kernel, (ceil_div(tokens, tile.rows),), scores.contiguous(), ids.contiguous(),
        differs.contiguous(), d_weights.contiguous(), d_scores, d_free, tokens, experts, *spec[:-1],
        tile.rows, tile.cols, next_power_of_2(spec.k), num_warps=tile.warps,
    )  # fmt: skip
    return d_scores, d_free


class _Force(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, free_weights: Tensor, spec: RouterSpec, free: Tensor, given: Tensor, target: str
    ) -> Forced:
        weights, ids, differs = _force(scores, spec, free_weights, free, given)
        ctx.save_for_backward(scores, ids, differs)
        ctx.mark_non_differentiable(ids, differs)
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.target = spec, target
        return weights, ids, differs

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if d_weights is None:
            return (None,) * 6
        scores, ids, differs = ctx.saved_tensors
        d_weights = incoming(d_weights)
        if ctx.needs_input_grad[0] and not needs_definition(None, d_weights):
            return *_force_backward(scores, ctx.spec, ids, differs, d_weights), None, None, None, None
        d_free = d_weights.masked_fill(differs[:, None], 0)
        d_scores = gradient(ctx.target, scores, ids, d_weights - d_free, ctx.spec) if ctx.needs_input_grad[0] else None
        return d_scores, d_free, None, None, None, None


def force(target: str, scores: Tensor, spec: RouterSpec, weights: Tensor, ids: Tensor, given: Tensor) -> Forced:
    if not needs_backward(scores, weights):
        return _force(scores, spec, weights, ids, given)
    return applied(_Force, scores if spec.score == "given" else private(scores), weights, spec, ids, given, target)
