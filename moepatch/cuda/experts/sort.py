"""Sort the T*K slots by expert, on the device: a histogram, a prefix sum and a stable scatter."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.tiles import ROW_TILE

_BLOCK = 128
_MAX_CHUNKS = 128
_ONE_CHUNK = 4 * _BLOCK
"""Up to this many slots one program counts and places them all, which saves decoding a launch."""


class Order(NamedTuple):
    """Where each slot's row lies once the rows are grouped by expert. All int32, all on the device.

    With E=3, K=2, tiles of 4 rows and ids [[2, 0], [2, 3]], where 3 is no expert:

        row_of_slot     [4, 0, 5, -1]
        slot_of_row     [1, -1, -1, -1,   0, 2, -1, -1,   ...]    -1 is padding
        expert_of_tile  [0, 2, ...]
        first_row       [0, 4, 4, 8, 0]                           then the rows in use, and a counter
        counts          [1, 0, 2]

    Buffers are sized for the worst case. Rows and tiles past those in use hold anything. The Gluon kernels draw
    their tiles from the counter, and each leaves it at zero again.
    """

    row_of_slot: Tensor
    slot_of_row: Tensor
    expert_of_tile: Tensor
    first_row: Tensor
    counts: Tensor

    @property
    def rows_per_expert(self) -> float:
        """On average, if every slot has an expert that there is room for."""
        return min(self.row_of_slot.numel(), self.slot_of_row.numel()) / self.counts.numel()


@triton.jit
def _load_ids(ids, slot, end, E: tl.constexpr):
    expert = tl.load(ids + slot, mask=slot < end, other=-1)
    valid = (expert >= 0) & (expert < E)
    return tl.where(valid, expert, 0).to(tl.int32), valid


@triton.jit
def _count_span(ids, start, end, E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr):
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(start, end, BLOCK):
        expert, valid = _load_ids(ids, first + tl.arange(0, BLOCK), end, E)
        counts += tl.histogram(expert, BINS, mask=valid)
    return counts


@triton.jit(do_not_specialize=["slots", "span"])
def _count_kernel(ids, chunk_counts, slots, span, E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr):
    chunk = tl.program_id(0)
    counts = _count_span(ids, chunk * span, tl.minimum((chunk + 1) * span, slots), E, BINS, BLOCK)
    tl.store(chunk_counts + chunk * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["slots", "span"])
def _place_kernel(
    ids, chunk_counts, row_of_slot, slot_of_row, expert_of_tile, first_row, counts_out, slots, span,
    E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    start, end = chunk * span, tl.minimum((chunk + 1) * span, slots)
    experts, step = tl.arange(0, BINS), tl.arange(0, STEP)

    # Every program works out the whole layout for itself, which is cheaper than another launch.
    counts, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    if chunks == 1:
        counts = _count_span(ids, start, end, E, BINS, BLOCK)
    else:
        for first in range(0, chunks, STEP):
            other = first + step[:, None]
            theirs = tl.load(chunk_counts + other * BINS + experts[None, :], mask=other < chunks, other=0)
            counts += tl.sum(theirs, 0)
            earlier += tl.sum(tl.where(other < chunk, theirs, 0), 0)
    padded = (counts + ROW_TILE - 1) // ROW_TILE * ROW_TILE
    ends = tl.cumsum(padded, 0)
    starts = ends - padded
    used = tl.sum(padded, 0)
    if chunk == 0:
        tl.store(first_row + experts, starts, mask=experts < E)
        tl.store(first_row + E, used)
        tl.store(first_row + E + 1, 0)
        tl.store(counts_out + experts, counts, mask=experts < E)

    # The programs share out the padding rows and the tiles.
    for first in range(chunk * STEP, ROW_TILE, chunks * STEP):
        padding = (starts + counts)[None, :] + first + step[:, None]
        tl.store(slot_of_row + padding, -1, mask=padding < ends[None, :])
    for first in range(chunk * STEP, used // ROW_TILE, chunks * STEP):
        tile = first + step
        owner = tl.sum((ends[None, :] <= tile[:, None] * ROW_TILE).to(tl.int32), 1)
        tl.store(expert_of_tile + tile, owner, mask=tile * ROW_TILE < used)

    cursor = starts + earlier
    lane = tl.arange(0, BLOCK)
    for first in range(start, end, BLOCK):
        slot = first + lane
        expert, valid = _load_ids(ids, slot, end, E)
        key = tl.where(valid, expert, -1)
        ahead = (key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])
        row = tl.gather(cursor, expert, 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(row_of_slot + slot, tl.where(valid, row, -1), mask=slot < end)
        tl.store(slot_of_row + row, slot, mask=valid)
        cursor += tl.histogram(expert, BINS, mask=valid)


def ids_of(order: Order, k: int) -> Tensor:
    """[T, K]: the ids that gave this order, with -1 for no expert."""
    rows = order.row_of_slot.view(-1, k)
    return torch.where(rows < 0, -1, order.expert_of_tile[rows.clamp(min=0) // ROW_TILE])


def most_rows(slots: int, experts: int) -> int:
    """The padded rows that any routing can need. The last tile keeps it above zero, as descriptors require."""
    busy = min(slots, experts) if isinstance(slots, int) else torch.sym_min(slots, experts)  # which is slow
    return ((slots + busy * (ROW_TILE - 1)) // ROW_TILE + 1) * ROW_TILE


def empty_order(ids: Tensor, experts: int, routed: int | None = None) -> Order:
    slots = ids.numel()
    rows = most_rows(slots if routed is None else routed, experts)
    sizes = (slots, rows, rows // ROW_TILE, experts + 2, experts)
    return Order(*[ids.new_empty(size, dtype=torch.int32) for size in sizes])


def sort_slots(ids: Tensor, experts: int, routed: int | None = None) -> Order:
    """ids [T, K], contiguous. Slots keep their order within an expert; ids outside [0, E) get no row.

    If at most `routed` slots have an expert, only those get room, here and in every buffer of sorted rows.
    """
    slots = ids.numel()
    order = empty_order(ids, experts, routed)
    span = _ONE_CHUNK if slots <= _ONE_CHUNK else ceil_div(slots, _MAX_CHUNKS * _BLOCK) * _BLOCK
    chunks = max(1, ceil_div(slots, span))
    bins = max(32, next_power_of_2(experts))
    chunk_counts = ids.new_empty((chunks, bins), dtype=torch.int32)
    if chunks > 1:
        launch(_count_kernel, (chunks,), ids, chunk_counts, slots, span, experts, bins, _BLOCK)
    launch(
        _place_kernel, (chunks,), ids, chunk_counts, *order, slots, span,
        experts, bins, _BLOCK, min(ROW_TILE, 8192 // bins), ROW_TILE, num_warps=8,
    )  # fmt: skip
    return order
