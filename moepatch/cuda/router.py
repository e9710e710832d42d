"""Softmax, top-k and renormalisation of router logits in one kernel, and their gradient in another."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, count, opaque
from moepatch.cuda.tiles import whole_rows
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.router import scores_of
from moepatch.ops.saving import needs_backward, private


@triton.jit
def _load_logits(logits, tokens, experts, T, E: tl.constexpr):
    x = tl.load(logits + tokens * E + experts, mask=(tokens < T) & (experts < E), other=0.0).to(tl.float32)
    return tl.where(experts < E, x, -float("inf"))


@triton.jit
def _softmax(x):
    powers = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit(do_not_specialize=["T"])
def _forward_kernel(
    logits, scores, ids, T, E: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, slots = tl.arange(0, COLS)[None, :], tl.arange(0, SLOTS)[None, :]
    x = _load_logits(logits, tokens, experts, T, E)

    # Integers that sort like the logits, with NaN on top and room below -inf for the experts already taken.
    TAKEN: tl.constexpr = -0x7FFFFFFF
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    rank = tl.where(x != x, 0x7FFFFFFF, tl.where(x < 0, -magnitude, magnitude))
    rank = tl.where(experts < E, rank, TAKEN)
    chosen = tl.zeros((ROWS, SLOTS), tl.int32)
    for slot in range(K):
        best = tl.min(tl.where(rank == tl.max(rank, 1, keep_dims=True), experts, COLS), 1, keep_dims=True)
        rank = tl.where(experts == best, TAKEN, rank)
        chosen = tl.where(slots == slot, best, chosen)

    if RENORMALIZE:
        score = _softmax(tl.where(slots < K, tl.gather(x, chosen, 1), -float("inf")))
    else:
        score = tl.gather(_softmax(x), chosen, 1)
    tl.store(scores + tokens * K + slots, score, mask=(tokens < T) & (slots < K))
    tl.store(ids + tokens * K + slots, chosen, mask=(tokens < T) & (slots < K))


@triton.jit(do_not_specialize=["T"])
def _backward_kernel(
    logits, ids, d_scores, d_logits, T, E: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, COLS)[None, :]
    x = _load_logits(logits, tokens, experts, T, E)
    grad, chosen = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int1)
    for slot in range(K):
        here = experts == tl.load(ids + tokens * K + slot, mask=tokens < T, other=0)
        grad = tl.where(here, tl.load(d_scores + tokens * K + slot, mask=tokens < T, other=0.0).to(tl.float32), grad)
        chosen |= here
    if RENORMALIZE:
        x = tl.where(chosen, x, -float("inf"))
    p = _softmax(x)
    d_x = p * (grad - tl.sum(grad * p, 1, keep_dims=True))
    tl.store(d_logits + tokens * E + experts, d_x, mask=(tokens < T) & (experts < E))


def _empty_result(logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype, target: str) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], k)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


@opaque("route_forward", _empty_result)
def _forward(logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype, target: str) -> tuple[Tensor, Tensor]:
    count(target)
    tokens, experts = logits.shape
    scores, ids = _empty_result(logits, k, renormalize, dtype, target)
    tile = whole_rows(experts, 1024)
    launch(
        _forward_kernel, (ceil_div(tokens, tile.rows),), logits.contiguous(), scores, ids, tokens,
        experts, k, renormalize, tile.rows, tile.cols, next_power_of_2(k), num_warps=tile.warps,
    )  # fmt: skip
    return scores, ids


@opaque("route_backward", lambda logits, *_: logits.new_empty(logits.shape))
def _backward(logits: Tensor, ids: Tensor, d_scores: Tensor, renormalize: bool) -> Tensor:
    tokens, experts = logits.shape
    d_logits = logits.new_empty(logits.shape)
    tile = whole_rows(experts, 1024)
    launch(
        _backward_kernel, (ceil_div(tokens, tile.rows),), logits.contiguous(), ids, d_scores.contiguous(), d_logits,
        tokens, experts, ids.shape[1], renormalize, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return d_logits


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype, target: str
    ) -> tuple[Tensor, Tensor]:
        scores, ids = _forward(logits, k, renormalize, dtype, target)
        ctx.save_for_backward(logits, ids)
        ctx.mark_non_differentiable(ids)
        ctx.renormalize, ctx.dtype, ctx.target = renormalize, dtype, target
        return scores, ids

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_scores = incoming(d_scores)
        logits, ids = ctx.saved_tensors
        if needs_definition(ctx.target, d_scores):
            inputs = logits, ids, ctx.renormalize, ctx.dtype
            return *through_definition(scores_of, inputs, (True, False, False, False), [d_scores]), None
        return _backward(logits, ids, d_scores, ctx.renormalize), None, None, None, None


def route(target: str, logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if needs_backward(logits):
        # The logits go on to hooks, which may write to them.
        return applied(_Route, private(logits), k, renormalize, dtype, target)
    return _forward(logits, k, renormalize, dtype, target)
