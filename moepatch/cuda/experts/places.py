"""Number the slots that have an expert, so that a tensor with a row for each needs none for those of other ranks."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.operands import aligned
from moepatch.cuda.experts.sort import Order, sort_slots
from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import on_device
from moepatch.cuda.tiles import ROW_TILE

_BLOCK = 1024


class Places(NamedTuple):
    """A slot's place is its sorted row, less the padding before that. For the example in `Order`:

    row_of_place  [0, 4, 5]
    place_of_row  [0, -1, -1, -1,   1, 2, -1, -1,   ...]
    """

    row_of_place: Tensor
    place_of_row: Tensor


class Numbered(NamedTuple):
    order: Order
    places: Places
    place_of_slot: Tensor
    """-1 for a slot without an expert."""


@triton.jit(do_not_specialize=["slots"])
def _number_kernel(
    row_of_slot, slot_of_row, expert_of_tile, first_row, counts, row_of_place, place_of_row, place_of_slot, slots,
    E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    """Each index stands for a slot, and also for a row that may be padding."""
    experts, index = tl.arange(0, BINS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sizes = tl.load(counts + experts, mask=experts < E, other=0)
    padding_before = tl.load(first_row + experts, mask=experts < E, other=0) - (tl.cumsum(sizes, 0) - sizes)
    row = tl.load(row_of_slot + index, mask=index < slots, other=-1)
    real = row >= 0
    place = row - tl.gather(padding_before, tl.load(expert_of_tile + row // ROW_TILE, mask=real, other=0), 0)
    tl.store(place_of_slot + index, tl.where(real, place, -1), mask=index < slots)
    tl.store(row_of_place + place, row, mask=real)
    tl.store(place_of_row + row, place, mask=real)
    is_padding = tl.load(slot_of_row + index, mask=index < tl.load(first_row + E), other=0) < 0
    tl.store(place_of_row + index, -1, mask=is_padding)


@on_device
def number_slots(ids: Tensor, experts: int, count: int) -> Numbered:
    """Sort ids [T, K], of which exactly `count` lie in [0, E)."""
    order = sort_slots(aligned(ids), experts, count)
    slots, height = ids.numel(), order.slot_of_row.numel()
    *places, place_of_slot = [ids.new_empty(size, dtype=torch.int32) for size in (count, height, slots)]
    launch(
        _number_kernel, (ceil_div(max(slots, height), _BLOCK),), *order, *places, place_of_slot, slots,
        experts, max(32, next_power_of_2(experts)), _BLOCK, ROW_TILE,
    )  # fmt: skip
    return Numbered(order, Places(*places), place_of_slot)


def by_place(order: Order, row_of_place: Tensor | None, place_of_row: Tensor | None) -> Order:
    """The same rows, with each place as a slot. Without places, that is the order itself."""
    if row_of_place is None or place_of_row is None:
        return order
    return Order(row_of_place, place_of_row, *order[2:])


def rows_by_place(x: Tensor, order: Order, row_of_place: Tensor, k: int) -> Tensor:
    """For a definition: x [T, H] -> each place's token."""
    return x[order.slot_of_row[row_of_place] // k]
