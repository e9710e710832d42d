"""Share a product out between two launches, by the number of rows that each expert has. The host never learns them."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import launch, next_power_of_2
from moepatch.cuda.tiles import ROW_TILE

_PROGRAMS = 16


class Part(NamedTuple):
    """Some of the experts. `counts` and `first_row` are those of an `Order` in which the others have no rows."""

    counts: Tensor
    first_row: Tensor
    places: Tensor | None = None
    """For each tile of that order, its number in the whole one. `None` if this is the whole."""


@triton.jit
def _fill(counts, first_row, places, rows, first_tile, E: tl.constexpr, ROW_TILE: tl.constexpr):
    experts, tiles = tl.arange(0, rows.shape[0]), (rows + ROW_TILE - 1) // ROW_TILE
    before = tl.cumsum(tiles, 0) - tiles
    if tl.program_id(0) == 0:
        tl.store(counts + experts, rows, mask=experts < E)
        tl.store(first_row + experts, before * ROW_TILE, mask=experts < E)
        tl.store(first_row + E, tl.sum(tiles, 0) * ROW_TILE)
        tl.store(first_row + E + 1, 0)
    for tile in range(tl.program_id(0), tl.max(tiles, 0), tl.num_programs(0)):
        tl.store(places + before + tile, first_tile + tile, mask=tile < tiles)


@triton.jit(do_not_specialize=["most_rows"])
def _split_kernel(
    counts, first_row, light_counts, light_first_row, light_places, heavy_counts, heavy_first_row, heavy_places,
    most_rows, E: tl.constexpr, BINS: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, BINS)
    rows = tl.load(counts + experts, mask=experts < E, other=0)
    first_tile = tl.load(first_row + experts, mask=experts < E, other=0) // ROW_TILE
    _fill(light_counts, light_first_row, light_places, tl.where(rows <= most_rows, rows, 0), first_tile, E, ROW_TILE)
    _fill(heavy_counts, heavy_first_row, heavy_places, tl.where(rows > most_rows, rows, 0), first_tile, E, ROW_TILE)


def split(order: Order, most_rows: int) -> tuple[Part, Part]:
    """The experts with at most this many rows, and those with more."""
    whole, experts = (order.counts, order.first_row, order.expert_of_tile), order.counts.numel()
    light, heavy = (Part(*[tensor.new_empty(tensor.shape) for tensor in whole]) for _ in range(2))
    launch(
        _split_kernel, (_PROGRAMS,), order.counts, order.first_row, *light, *heavy, most_rows,
        experts, next_power_of_2(experts), ROW_TILE,
    )  # fmt: skip
    return light, heavy
