"""Tile sizes, as pure functions of weight shape and GPU.

Nothing here depends on the token count. A new batch size therefore compiles nothing, and a token's numbers are
summed in the same order whatever batch it is in.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from moepatch.cuda.device import Gpu
from moepatch.cuda.launch import next_power_of_2

ROW_TILE = 128
"""Each expert's rows are padded to a multiple of this, so that no tile holds two experts."""


class Tile(NamedTuple):
    """One program's share of a product: a `rows` x `cols` result, reduced `depth` at a time."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    persistent: bool = False
    run: int = 1
    pieces: int = 1


class ExpertTiles(NamedTuple):
    up: Tile
    down: Tile
    activation_grad: Tile
    input_grad: Tile
    gate_up_grad: Tile
    down_grad: Tile


class RowTile(NamedTuple):
    """One program's share of a memory-bound pass."""

    rows: int
    cols: int
    warps: int


class RopeTile(NamedTuple):
    """The tokens of one program, and how many heads it rotates at a time."""

    tokens: int
    q_heads: int
    k_heads: int


@cache
def expert_tiles(gpu: Gpu, hidden: int, width: int, itemsize: int, transposed: bool) -> ExpertTiles:
    """Tiles for experts of H = `hidden` and I = `width`, multiplied in elements of `itemsize` bytes."""
    # The copy engine needs every row to start on a 16-byte boundary.
    tma = gpu.capability == 90 and hidden * itemsize % 16 == 0 and width * itemsize % 16 == 0
    if itemsize == 4:
        rows = Tile(ROW_TILE, 64, 32, 8, 2, tma)
        weight_grad = Tile(64, 64, 32, 4, 2, tma)
    elif tma:
        rows = Tile(ROW_TILE, 256, 64, 8, 4, tma, persistent=True)
        # Loading the row numbers takes half of the stages, which leaves three buffers for the rows themselves.
        weight_grad = Tile(128, 256, 64, 8, 7, tma, True, 2, 2)
    else:
        # Fits the 99 KiB of shared memory on Ada and on consumer Ampere and Blackwell cards.
        rows = Tile(ROW_TILE, 128, 64, 8, 3)
        weight_grad = Tile(128, 128, 32, 8, 5)

    def product(cols: int) -> Tile:
        return rows._replace(cols=_shrink(rows.cols, cols))

    def gradient(sorted_width: int, hidden_first: bool) -> Tile:
        """Tokens are gathered along H, which costs more than loading sorted rows, so that gets the short side."""
        short, long = _shrink(weight_grad.rows, hidden), _shrink(weight_grad.cols, sorted_width)
        return weight_grad._replace(rows=short if hidden_first else long, cols=long if hidden_first else short)

    return ExpertTiles(
        up=product(2 * width),
        down=product(hidden),
        activation_grad=product(width),
        input_grad=product(hidden),
        gate_up_grad=gradient(2 * width, transposed),
        down_grad=gradient(width, not transposed),
    )


def _shrink(size: int, extent: int) -> int:
    return min(size, max(64, next_power_of_2(extent)))


@cache
def whole_rows(width: int, elements: int = 2048) -> RowTile:
    """For passes that reduce along a row: as many whole rows as make about `elements`."""
    cols = next_power_of_2(width)
    rows = max(1, elements // cols)
    return RowTile(rows, cols, min(16, max(1, rows * cols // 512)))


@cache
def row_pieces(width: int, elements: int = 2048, widest: int = 2048) -> RowTile:
    """For passes that can cut a row anywhere: the widest cut that wastes under an eighth of the lanes."""
    cols = min(widest, next_power_of_2(width))
    while cols > 64 and -width % cols * 8 > width:
        cols //= 2
    return RowTile(elements // cols, cols, 4)


@cache
def norm_backward_tile(gpu: Gpu, width: int, itemsize: int) -> tuple[RowTile, int, int]:
    """The tile, the pipeline stages and the number of programs, each of which walks its share of the rows."""
    tile = whole_rows(width, 4096)
    if tile.cols > 4096:
        return tile, 1, gpu.processors
    return tile, 3 if itemsize == 2 else 2, gpu.processors * 16 // tile.warps


@cache
def rope_tile(q_heads: int, k_heads: int, width: int, half: int) -> RopeTile:
    head_rows = max(1, 4096 // max(2 * next_power_of_2(half), next_power_of_2(width)))
    q_block, k_block = (min(head_rows, next_power_of_2(heads)) for heads in (q_heads, k_heads))
    return RopeTile(head_rows // max(q_block, k_block), q_block, k_block)
