"""The dispatcher's kernels. The first two work out where tokens go, which `parallel.destinations` defines."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.combine import combine
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import on_device
from moepatch.cuda.tiles import row_pieces

_TILE = 2048
"""Pairs of a token and a rank."""
_MAX_CHUNKS = 128
_SPLIT_BLOCK = 1024


@triton.jit
def _slots_by_rank(
    ids, tokens, end, stage, K: tl.constexpr, PER_STAGE: tl.constexpr, STAGES: tl.constexpr, SLICES: tl.constexpr,
    RANKS: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """[tokens, BINS]: how many of a token's slots are for a rank's experts of this stage."""
    ranks = tl.arange(0, BINS)[None, :]
    first = (ranks * STAGES + stage) // SLICES * PER_STAGE
    slots = tl.zeros((tokens.shape[0], BINS), tl.int32)
    for choice in range(K):
        expert = tl.load(ids + tokens.to(tl.int64) * K + choice, mask=tokens < end, other=-1)
        slots += ((expert >= first) & (expert < first + PER_STAGE) & (ranks < RANKS)).to(tl.int32)
    return slots


@triton.jit(do_not_specialize=["T", "span", "stage"])
def _count_tokens_kernel(
    ids, chunk_counts, T, span, stage,
    K: tl.constexpr, PER_STAGE: tl.constexpr, STAGES: tl.constexpr, SLICES: tl.constexpr, RANKS: tl.constexpr,
    BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    chunk, ranks = tl.program_id(0), tl.arange(0, BINS)
    end = tl.minimum((chunk + 1) * span, T)
    rows, slots = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(chunk * span, end, BLOCK):
        tokens = first + tl.arange(0, BLOCK)[:, None]
        by_rank = _slots_by_rank(ids, tokens, end, stage, K, PER_STAGE, STAGES, SLICES, RANKS, BINS)
        rows += tl.sum((by_rank > 0).to(tl.int32), 0)
        slots += tl.sum(by_rank, 0)
    tl.store(chunk_counts + 2 * chunk * BINS + ranks, rows)
    tl.store(chunk_counts + (2 * chunk + 1) * BINS + ranks, slots)


@triton.jit(do_not_specialize=["T", "span", "stage", "gradients"])
def _place_tokens_kernel(
    ids, scores, chunk_counts, counts, token_of_row, rows_of_token, labels, T, span, stage, gradients,
    K: tl.constexpr, PER_STAGE: tl.constexpr, STAGES: tl.constexpr, SLICES: tl.constexpr, RANKS: tl.constexpr,
    BINS: tl.constexpr, BLOCK: tl.constexpr, COPIES: tl.constexpr,
):  # fmt: skip
    chunk, chunks, ranks, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS), tl.arange(0, BLOCK)[:, None]

    # Every program works out the whole layout for itself, which is cheaper than another launch.
    rows, earlier, slots = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, chunks, BLOCK):
        other = first + lanes
        of_other = chunk_counts + 2 * other * BINS + ranks[None, :]
        theirs = tl.load(of_other, mask=other < chunks, other=0)
        rows += tl.sum(theirs, 0)
        earlier += tl.sum(tl.where(other < chunk, theirs, 0), 0)
        slots += tl.sum(tl.load(of_other + BINS, mask=other < chunks, other=0), 0)
    if chunk == 0:
        message = counts + (ranks * STAGES + stage) * 3
        tl.store(message, rows, mask=ranks < RANKS)
        tl.store(message + 1, slots, mask=ranks < RANKS)
        tl.store(message + 2, gradients, mask=ranks < RANKS)

    cursor, end = tl.cumsum(rows, 0) - rows + earlier, tl.minimum((chunk + 1) * span, T)
    for first in range(chunk * span, end, BLOCK):
        tokens = first + lanes
        wanted = _slots_by_rank(ids, tokens, end, stage, K, PER_STAGE, STAGES, SLICES, RANKS, BINS) > 0
        ones, token = wanted.to(tl.int32), tokens.to(tl.int64)
        row = cursor[None, :] + tl.cumsum(ones, 0) - 1
        cursor += tl.sum(ones, 0)
        tl.store(token_of_row + row, token, mask=wanted)
        tl.store(rows_of_token + token * COPIES + tl.cumsum(ones, 1) - 1, row, mask=wanted)
        unused = (tokens < end) & (ranks[None, :] >= tl.sum(ones, 1)[:, None]) & (ranks[None, :] < COPIES)
        tl.store(rows_of_token + token * COPIES + ranks[None, :], -1, mask=unused)
        label = labels + row.to(tl.int64) * (2 * K)
        for choice in range(K):
            expert = tl.load(ids + token * K + choice, mask=tokens < end, other=-1)
            score = tl.load(scores + token * K + choice, mask=tokens < end, other=0.0)
            tl.store(label + choice, expert.to(tl.float32), mask=wanted)
            tl.store(label + K + choice, score.to(tl.float32), mask=wanted)


@triton.jit(do_not_specialize=["slots", "first"])
def _split_labels_kernel(labels, ids, scores, slots, first, K: tl.constexpr, BLOCK: tl.constexpr):
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    label, inside = labels + slot // K * K + slot, slot < slots
    tl.store(ids + slot, (tl.load(label, mask=inside, other=0.0) - first).to(tl.int64), mask=inside)
    tl.store(scores + slot, tl.load(label + K, mask=inside, other=0.0), mask=inside)


@triton.jit(do_not_specialize=["T"])
def _spread_kernel(
    x, out, rows_of_token, T, COPIES: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    ACROSS: tl.constexpr = (H + COLS - 1) // COLS
    tokens = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    tile = tl.load(x + tokens * H + cols, mask=(tokens < T) & (cols < H))
    for copy in range(COPIES):
        row = tl.load(rows_of_token + tokens * COPIES + copy, mask=tokens < T, other=-1).to(tl.int64)
        tl.store(out + row * H + cols, tile, mask=(row >= 0) & (cols < H))


@on_device
def place_tokens(
    ids: Tensor, scores: Tensor, counts: Tensor, stage: int, per_stage: int, slices: int, gradients: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One stage's `token_of_row`, `rows_of_token` and labels. It also fills that stage of `counts` [ranks, stages, 3].

    ids and scores are contiguous. Rows past those in use hold anything.
    """
    (tokens, k), (ranks, stages, _) = ids.shape, counts.shape
    copies, bins = min(ranks, k * slices), max(16, next_power_of_2(ranks))
    block = max(16, _TILE // bins)
    span = max(1, ceil_div(tokens, _MAX_CHUNKS * block)) * block
    chunks, constants = max(1, ceil_div(tokens, span)), (k, per_stage, stages, slices, ranks, bins, block)
    chunk_counts = ids.new_empty((chunks, 2, bins), dtype=torch.int32)
    launch(_count_tokens_kernel, (chunks,), ids, chunk_counts, tokens, span, stage, *constants)
    results = (
        ids.new_empty(tokens * copies, dtype=torch.int64),
        ids.new_empty((tokens, copies), dtype=torch.int32),
        ids.new_empty((tokens * copies, 2 * k), dtype=torch.float32),
    )
    launch(
        _place_tokens_kernel, (chunks,), ids, scores, chunk_counts, counts, *results, tokens, span, stage, gradients,
        *constants, copies,
    )  # fmt: skip
    return results


@on_device
def split_labels(labels: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Contiguous [rows, 2K] -> the ids, counted from the expert `first`, and the scores."""
    rows, k = labels.shape[0], labels.shape[1] // 2
    ids, scores = labels.new_empty((rows, k), dtype=torch.int64), labels.new_empty((rows, k))
    launch(
        _split_labels_kernel, (ceil_div(rows * k, _SPLIT_BLOCK),), labels, ids, scores, rows * k, first, k, _SPLIT_BLOCK
    )
    return ids, scores


@on_device
def spread_tokens(x: Tensor, rows_of_token: Tensor, rows: int) -> Tensor:
    """Contiguous [T, H] -> [rows, H], which must have room for the rows in use. Any others hold anything."""
    (tokens, copies), hidden = rows_of_token.shape, x.shape[1]
    out, tile = x.new_empty((rows, hidden)), row_pieces(hidden, elements=4096, widest=1024)
    launch(
        _spread_kernel, (ceil_div(tokens, tile.rows) * ceil_div(hidden, tile.cols),),
        x, out, rows_of_token, tokens, copies, hidden, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return out


@on_device
def sum_rows(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    """Contiguous [rows, D] -> [T, D]"""
    order = Order(*[rows_of_token] * len(Order._fields))  # the sum reads `row_of_slot` alone
    return combine(rows, None, order, rows_of_token.shape[1], rows.dtype)
