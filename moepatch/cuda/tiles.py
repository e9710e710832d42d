"""Tile sizes, as pure functions of weight shape and GPU.

Only `few_rows_tile` depends on the token count. A new batch size therefore seldom compiles anything, and a token's
numbers are summed in the same order whatever batch it is in.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from moepatch.cuda.device import Gpu
from moepatch.cuda.launch import ceil_div, next_power_of_2

ROW_TILE = 128
"""Each expert's rows are padded to a multiple of this, so that no tile holds two experts."""
_ROW_GROUP = 16
"""With this many, the tiles that run at one time make about a square, which needs the fewest loads."""


class Tile(NamedTuple):
    """One program's share of a product: a `rows` x `cols` result, reduced `depth` at a time."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    persistent: bool = False
    """A program does several tiles, and loads for the next while it stores the last."""
    run: int = 1
    """How many tiles a persistent program does. In a product of rows, 1 gives each SM one program and a fixed share."""
    pieces: int = 1
    """Weight gradients only: in how many pieces a tile is stored, if its elements are as wide as the inputs'."""
    group: int = 1
    """See `row_group`."""


class ExpertTiles(NamedTuple):
    up: Tile
    down: Tile
    activation_grad: Tile
    input_grad: Tile
    gate_up_grad: Tile
    down_grad: Tile


class LowRankTiles(NamedTuple):
    narrow: Tile
    sorted_grad: Tile
    gathered_grad: Tile


class AdapterTiles(NamedTuple):
    """For adapters on dense Linears."""

    narrow: Tile
    """Tokens x rank."""
    widen: Tile
    """Tokens x channels."""
    factor_grad: Tile
    """Channels x rank."""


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


# Measured on Qwen3-235B's experts, whose reductions are so long that one tile per program is faster.
_LARGE_EXPERTS = ExpertTiles(
    up=Tile(ROW_TILE, 256, 64, 8, 3, tma=True),
    down=Tile(ROW_TILE, 256, 64, 8, 4, tma=True),
    activation_grad=Tile(ROW_TILE, 256, 64, 8, 3, tma=True),
    input_grad=Tile(ROW_TILE, 256, 64, 8, 4, tma=True),
    gate_up_grad=Tile(128, 256, 64, 8, 6, tma=True),
    down_grad=Tile(128, 256, 64, 8, 6, tma=True),
)


@cache
def expert_tiles(gpu: Gpu, hidden: int, width: int, itemsize: int, transposed: bool) -> ExpertTiles:
    """Tiles for experts of H = `hidden` and I = `width`, multiplied in elements of `itemsize` bytes."""
    tiles = _largest_tiles(gpu, hidden, width, itemsize)

    def product(tile: Tile, cols: int, depth: int) -> Tile:
        return tile._replace(cols=_shrink(tile.cols, cols), group=row_group(gpu, cols * depth * itemsize))

    def gradient(tile: Tile, sorted_width: int, hidden_first: bool) -> Tile:
        """Tokens are gathered along H, which costs more than loading sorted rows, so that gets the short side."""
        short, long = _shrink(tile.rows, hidden), _shrink(tile.cols, sorted_width)
        rows, cols = (short, long) if hidden_first else (long, short)
        return tile._replace(rows=rows, cols=cols, group=row_group(gpu, hidden * sorted_width * itemsize))

    return ExpertTiles(
        up=product(tiles.up, 2 * width, hidden),
        down=product(tiles.down, hidden, width),
        activation_grad=product(tiles.activation_grad, width, hidden),
        input_grad=product(tiles.input_grad, hidden, 2 * width),
        gate_up_grad=gradient(tiles.gate_up_grad, 2 * width, transposed),
        down_grad=gradient(tiles.down_grad, width, not transposed),
    )


def _largest_tiles(gpu: Gpu, hidden: int, width: int, itemsize: int) -> ExpertTiles:
    # The copy engine needs every row to start on a 16-byte boundary.
    aligned = hidden * itemsize % 16 == 0 and width * itemsize % 16 == 0
    tma = aligned and gpu.has_tma
    if coarse(gpu, hidden, width):
        rows = Tile(ROW_TILE, 512, min(512, next_power_of_2(min(hidden, width))), 8, 2, tma)
        return _alike(rows, Tile(512, 512, 32, 4, 2, tma))
    if itemsize == 4:
        return _alike(Tile(ROW_TILE, 64, 32, 8, 2, tma), Tile(64, 64, 32, 4, 2, tma))
    if gpu.shared_kib < 163 or not aligned:
        if not aligned or hidden * width < 2**24:
            return _alike(Tile(ROW_TILE, 128, 64, 8, 3, tma), Tile(128, 128, 32, 8, 5, tma))
        # Large experts need a wide tile, which with TMA's buffers would not fit.
        tiles = _alike(Tile(ROW_TILE, 256, 64, 8, 3), Tile(128, 128, 32, 8, 5))
        return tiles._replace(up=Tile(ROW_TILE, 128, 64, 8, 3))
    if not tma:
        tiles = _alike(Tile(ROW_TILE, 256, 64, 8, 3), Tile(128, 256, 32, 8, 7))
    elif hidden * width > 2**21:
        tiles = _LARGE_EXPERTS
    else:
        # With more programs than SMs, an SM that NCCL holds delays none of them.
        rows = Tile(ROW_TILE, 256, 64, 8, 4, tma, persistent=True, run=4)
        # Loading the row numbers takes about half of the stages, which leaves four buffers for the rows themselves.
        tiles = _alike(rows, Tile(128, 256, 64, 8, 7, tma, persistent=True, run=2, pieces=2))
    if gpu.capability == 90:
        return tiles
    return tiles._replace(up=Tile(ROW_TILE, 128, 64, 8, 4, tma))  # on other cards a wider tile's activation spills


def _alike(rows: Tile, weight_grad: Tile) -> ExpertTiles:
    return ExpertTiles(rows, rows, rows, rows, weight_grad, weight_grad)


def for_sorted_tokens(weight_grad: Tile) -> Tile:
    """With both operands from TMA, no stage goes to row numbers. It overlaps the stores, which fill a small batch."""
    return weight_grad._replace(stages=4, persistent=True, run=4, pieces=4)


def row_group(gpu: Gpu, matrix_bytes: int) -> int:
    """How many tiles of rows go through an expert's matrix together: see `experts.blocks.place_of`.

    Row by row, each would read the whole matrix from memory, unless that stays in L2 beside the rows themselves.
    """
    return _ROW_GROUP if 2 * matrix_bytes > gpu.l2_bytes else 1


def few_rows_tile(gpu: Gpu, rows_per_expert: float, itemsize: int, packed: bool) -> Tile | None:
    """`None` if the other kernels are faster. Expanding decodes a weight once, and this for each tile of rows."""
    if gpu.interpreted or itemsize != 2:
        return None
    if rows_per_expert <= 2:
        return Tile(16, 64, 64, 4, 4)
    return Tile(64, 128, 64, 8, 3) if packed and rows_per_expert <= 128 else None


@cache
def low_rank_tiles(gpu: Gpu, rank: int, itemsize: int) -> LowRankTiles:
    """These products are bound by memory. `cols` runs along the rank."""
    ranks, depth = min(64, next_power_of_2(rank)), 128 // itemsize
    if gpu.interpreted:
        return LowRankTiles(Tile(ROW_TILE, ranks, 256, 4, 1), *[Tile(256, ranks, 64, 4, 1)] * 2)
    return LowRankTiles(
        narrow=Tile(ROW_TILE, ranks, depth, 8, 3),
        sorted_grad=Tile(128, ranks, depth, 4, 3),
        gathered_grad=Tile(128, ranks, depth, 4, 5),
    )


@cache
def adapter_tiles(gpu: Gpu, rank: int, itemsize: int) -> AdapterTiles:
    ranks, depth = min(64, next_power_of_2(rank)), 256 // itemsize
    if gpu.interpreted:
        return AdapterTiles(Tile(64, ranks, 64, 4, 1), Tile(64, 64, ranks, 4, 1), Tile(64, ranks, 64, 4, 1))
    return AdapterTiles(
        narrow=Tile(64, ranks, depth, 4, 4 if ranks == 16 else 3),
        widen=Tile(64, 128, min(ranks, depth // 2), 4, 2),
        factor_grad=Tile(64, ranks, depth, 4, 4 if ranks == 16 else 3),
    )


def coarse(gpu: Gpu, hidden: int, width: int) -> bool:
    """The interpreter's cost is per tile, so a real model's experts need far larger tiles there than fit a GPU."""
    return gpu.interpreted and hidden * width >= 2**19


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


@cache
def norm_rope_tile(gpu: Gpu, q_heads: int, k_heads: int, width: int) -> tuple[RopeTile, int]:
    """And the number of warps. With a single one, the sums over a head's channels need no barrier."""
    if gpu.interpreted:
        return rope_tile(q_heads, k_heads, width, width // 2), 8
    head_rows = max(1, 1024 // next_power_of_2(width))
    q_block, k_block = (min(head_rows, next_power_of_2(heads)) for heads in (q_heads, k_heads))
    return RopeTile(head_rows // max(q_block, k_block), q_block, k_block), max(1, next_power_of_2(width) // 1024)


@cache
def vocabulary_tile(gpu: Gpu, vocabulary: int) -> RowTile:
    cols = min(next_power_of_2(vocabulary), 2**16 if gpu.interpreted else 2**13)
    return RowTile(1, cols, min(8, max(1, cols // 512)))


def head_chunk(tokens: int, row_bytes: int) -> int:
    """How many tokens' logits the head holds at a time: about half of them at most, and at most 1.25 GiB.

    Each chunk reads and writes the whole of the head's fp32 gradient, so smaller ones are slower.
    """
    most = max(128, next_power_of_2(5 * 2**28 // row_bytes + 1) // 2)
    return ceil_div(max(1, tokens), max(2, ceil_div(tokens, most)) * 128) * 128
