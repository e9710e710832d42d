"""Find the slots over capacity and zero their weights, in one launch.

A program serves one expert, and has two lists with a place for each token: `columns`, the slot in which the token chose
the expert or -1, and `queue`, the rank of that slot's weight. It bisects for the lowest rank that fits. All programs
read all the ids, so only the first pass does.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, on_device
from moepatch.cuda.router import TAKEN, rank_of
from moepatch.ops.backward import incoming
from moepatch.ops.router_controls import Capped, room_per_token
from moepatch.ops.saving import needs_backward

_IDS = 16384
"""How many ids a program holds at a time."""
_TOKENS = 4096
"""How many places of its lists it holds at a time."""
_SHARED_OUT = 512
"""The slots in a tile of `_keep_unlisted`."""


@triton.jit
def _keep_unlisted(ids, weights, kept, over, T, E: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, slots):
    """This program's share of the slots that are in no list: those without an expert, or whose row repeats theirs."""
    for start in range(tl.program_id(0) * ROWS, T, E * ROWS):
        tokens = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        places, inside = tokens * K + slots, (tokens < T) & (slots < K)
        chosen = tl.load(ids + places, mask=inside, other=0)
        unlisted = (chosen < 0) | (chosen >= E)
        for later in range(1, K):
            unlisted |= (slots < later) & (chosen == tl.load(ids + tokens * K + later, mask=tokens < T, other=0))
        unlisted &= inside
        tl.store(kept + places, tl.load(weights + places, mask=unlisted, other=0.0), mask=unlisted)
        tl.store(over + places, ~unlisted, mask=unlisted)


@triton.jit
def _count_from(queue, lowest, length, BLOCK: tl.constexpr):
    """How many of the ranks in `queue` are at least `lowest`."""
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        found += (tl.load(queue + tokens, mask=tokens < length, other=TAKEN) >= lowest).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["T", "numerator", "denominator"])
def _overflow_kernel(
    ids, weights, real, all_columns, queues, kept, over, T, length, numerator, denominator,
    E: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr,
    ROWS: tl.constexpr, SHARE: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Weights differ only in the first `BITS` bits of their fp32 value."""
    TOP: tl.constexpr = 2 ** (BITS - 1) - 1
    expert, slots = tl.program_id(0), tl.arange(0, SLOTS)[None, :]
    columns, queue = all_columns + expert.to(tl.int64) * length, queues + expert.to(tl.int64) * length
    _keep_unlisted(ids, weights, kept, over, T, E, K, SHARE, slots)
    for start in range(0, length, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        mine = tl.load(ids + rows.to(tl.int64) * K + slots, mask=(rows < T) & (slots < K), other=-1) == expert
        tl.store(columns + rows, tl.max(tl.where(mine, slots, -1), 1, keep_dims=True), mask=rows < length)
    tl.debug_barrier()  # other threads of this program read the lists

    real_tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        column, counted = tl.load(columns + tokens, mask=tokens < length, other=-1), tokens < T
        if real is not None:
            counted &= tl.load(real + tokens, mask=tokens < T, other=0) != 0
        waits = counted & (column >= 0)
        weight = tl.load(weights + tokens.to(tl.int64) * K + column, mask=waits, other=0.0).to(tl.float32)
        tl.store(queue + tokens, tl.where(waits, rank_of(weight) >> (32 - BITS), TAKEN), mask=tokens < length)
        real_tokens += counted.to(tl.int32)
    tl.debug_barrier()

    room = tl.maximum((tl.sum(real_tokens).to(tl.int64) * numerator + denominator - 1) // denominator, 1)
    lowest = tl.full((), 1 - TOP, tl.int64)
    if _count_from(queue, lowest.to(tl.int32), length, BLOCK) > room:
        highest = tl.full((), TOP, tl.int64)
        for _ in range(BITS):
            middle = (lowest + highest + 1) >> 1
            fills = _count_from(queue, middle.to(tl.int32), length, BLOCK) >= room
            lowest, highest = tl.where(fills, middle, lowest), tl.where(fills, highest, middle - 1)
        if lowest < TOP:
            room -= _count_from(queue, (lowest + 1).to(tl.int32), length, BLOCK)

    for start in range(0, length, BLOCK):  # `room` is what is left for the ranks that equal `lowest`
        tokens = start + tl.arange(0, BLOCK)
        column = tl.load(columns + tokens, mask=tokens < length, other=-1)
        queued = tl.load(queue + tokens, mask=tokens < length, other=TAKEN)
        ties = (queued == lowest).to(tl.int32)
        dropped = (queued != TAKEN) & ((queued < lowest) | ((ties != 0) & (tl.cumsum(ties, 0) > room)))
        room -= tl.sum(ties)
        places, chose = tokens.to(tl.int64) * K + column, column >= 0
        tl.store(kept + places, tl.load(weights + places, mask=chose & ~dropped, other=0.0), mask=chose)
        tl.store(over + places, dropped, mask=chose)


@on_device
def _overflow(ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Capped:
    tokens, k = ids.shape
    kept, over = weights.new_empty(ids.shape), ids.new_empty(ids.shape, dtype=torch.bool)
    length = 16 * ceil_div(tokens, 16)  # so that a thread loads several places of a list at once
    columns, queues = (ids.new_empty((experts, length), dtype=dtype) for dtype in (torch.int16, torch.int32))
    slots, bits = next_power_of_2(k), 16 if weights.dtype == torch.bfloat16 else 32
    launch(
        _overflow_kernel, (experts if tokens else 0,), ids.contiguous(), weights.contiguous(),
        None if real is None else real.contiguous(), columns, queues, kept, over, tokens, length,
        *room_per_token(factor, k, experts), experts, k,
        bits, max(1, _IDS // slots), max(1, _SHARED_OUT // slots), slots, _TOKENS, num_warps=16, num_stages=1,
    )  # fmt: skip
    return kept, over


class _Overflow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Capped:
        kept, over = _overflow(ids, weights, real, experts, factor)
        ctx.save_for_backward(over)
        ctx.mark_non_differentiable(over)
        ctx.set_materialize_grads(False)
        return kept, over

    @staticmethod
    def backward(ctx: Any, d_kept: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        d_weights = None if d_kept is None else incoming(d_kept).masked_fill(*ctx.saved_tensors, 0)
        return None, d_weights, None, None, None


def overflow(target: str, ids: Tensor, weights: Tensor, real: Tensor | None, experts: int, factor: float) -> Capped:
    if not needs_backward(weights):
        return _overflow(ids, weights, real, experts, factor)
    return applied(_Overflow, ids, weights, real, experts, factor)
