"""Each token's K outputs, summed by score in fp32: the last step of experts that run some of the model's own code."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.operands import aligned
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import applied, opaque
from moepatch.cuda.tiles import row_pieces
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.saving import needs_backward


@triton.jit
def _rows_of(slots, real, place_of_slot):
    """Each slot's row among the outputs, and whether it has one."""
    if place_of_slot is not None:
        slots = tl.load(place_of_slot + slots, mask=real, other=-1).to(tl.int64)
        real = slots >= 0
    return slots, real


@triton.jit(do_not_specialize=["T"])
def _forward_kernel(
    by_slot, scores, place_of_slot, out, T, K: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    ACROSS: tl.constexpr = (H + COLS - 1) // COLS
    tokens = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    inside = (tokens < T) & (cols < H)
    acc = tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.static_range(K):
        slots = tokens * K + choice
        rows, real = _rows_of(slots, tokens < T, place_of_slot)
        score = tl.load(scores + slots, mask=real, other=0.0).to(tl.float32)
        acc += tl.load(by_slot + rows * H + cols, mask=real & (cols < H), other=0.0).to(tl.float32) * score
    tl.store(out + tokens * H + cols, acc, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _backward_kernel(
    d_out, by_slot, scores, place_of_slot, d_by_slot, d_scores, count,
    K: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, real = _rows_of(slots, slots < count, place_of_slot)
    score = tl.load(scores + slots, mask=real, other=0.0).to(tl.float32)
    d_score = tl.zeros((ROWS, COLS), tl.float32)
    for col in range(0, H, COLS):
        cols = col + tl.arange(0, COLS)[None, :]
        inside = real & (cols < H)
        grad = tl.load(d_out + slots // K * H + cols, mask=inside, other=0.0).to(tl.float32)
        d_score += grad * tl.load(by_slot + rows * H + cols, mask=inside, other=0.0).to(tl.float32)
        tl.store(d_by_slot + rows * H + cols, grad * score, mask=inside)
    tl.store(d_scores + slots, tl.sum(d_score, 1, keep_dims=True), mask=slots < count)


def _empty_sum(by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None, dtype: torch.dtype) -> Tensor:
    return by_slot.new_empty((scores.shape[0], by_slot.shape[1]), dtype=dtype)


@opaque("weighted_sum_forward", _empty_sum)
def _forward(by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None, dtype: torch.dtype) -> Tensor:
    (tokens, k), hidden, out = scores.shape, by_slot.shape[1], _empty_sum(by_slot, scores, place_of_slot, dtype)
    tile = row_pieces(hidden, elements=1024, widest=1024)
    launch(
        _forward_kernel, (ceil_div(tokens, tile.rows) * ceil_div(hidden, tile.cols),),
        aligned(by_slot), aligned(scores), place_of_slot, out, tokens, k, hidden, tile.rows, tile.cols,
        num_warps=tile.warps,
    )  # fmt: skip
    return out


def _empty_grads(d_out: Tensor, by_slot: Tensor, scores: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return by_slot.new_empty(by_slot.shape), scores.new_empty(scores.shape)


@opaque("weighted_sum_backward", _empty_grads)
def _backward(d_out: Tensor, by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None) -> tuple[Tensor, Tensor]:
    slots, hidden, grads = scores.numel(), by_slot.shape[1], _empty_grads(d_out, by_slot, scores)
    tile = row_pieces(hidden, elements=2048, widest=1024)
    launch(
        _backward_kernel, (ceil_div(slots, tile.rows),), aligned(d_out), aligned(by_slot), aligned(scores),
        place_of_slot, *grads, slots, scores.shape[1], hidden, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return grads


def _definition(by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None, dtype: torch.dtype) -> Tensor:
    if place_of_slot is not None:
        by_slot = F.pad(by_slot, (0, 0, 1, 0))[place_of_slot + 1]
        scores = scores.masked_fill(place_of_slot.view_as(scores) < 0, 0)
    return (by_slot.view(*scores.shape, by_slot.shape[1]).float() * scores[:, :, None]).sum(1).to(dtype)


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None, dtype: torch.dtype, target: str
    ) -> Tensor:
        ctx.save_for_backward(by_slot, scores, place_of_slot)
        ctx.dtype, ctx.target = dtype, target
        return _forward(by_slot, scores, place_of_slot, dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out, (by_slot, scores, place_of_slot) = incoming(d_out), ctx.saved_tensors
        if needs_definition(ctx.target, d_out):
            inputs = by_slot, scores, place_of_slot, ctx.dtype
            return *through_definition(_definition, inputs, ctx.needs_input_grad[:4], [d_out]), None
        return *_backward(d_out, by_slot, scores, place_of_slot), None, None, None


def weighted_sum(
    by_slot: Tensor, scores: Tensor, place_of_slot: Tensor | None, dtype: torch.dtype, target: str
) -> Tensor:
    """[T * K or places, H] and [T, K] -> [T, H]. Both are saved as they are, so nobody else may hold them."""
    if needs_backward(by_slot, scores):
        return applied(_WeightedSum, by_slot, scores, place_of_slot, dtype, target)
    return _forward(by_slot, scores, place_of_slot, dtype)
