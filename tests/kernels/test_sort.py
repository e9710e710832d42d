import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moepatch.cuda.experts.sort import sort_slots
from moepatch.cuda.tiles import ROW_TILE
from tests.machine import DEVICE, GPU


def check_order(ids, experts):
    order = sort_slots(ids.to(DEVICE), experts)
    row_of_slot, slot_of_row, expert_of_tile, first_row, counts = (part.tolist() for part in order)
    slots = [[] for _ in range(experts)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < experts:
            slots[expert].append(slot)
    rows, tiles, starts = [], [], [0]
    for expert, own in enumerate(slots):
        rows += own + [-1] * (-len(own) % ROW_TILE)
        tiles += [expert] * (len(rows) // ROW_TILE - len(tiles))
        starts.append(len(rows))
    assert counts == [len(own) for own in slots]
    assert first_row == [*starts, 0]
    assert slot_of_row[: len(rows)] == rows
    assert expert_of_tile[: len(tiles)] == tiles
    placed = {slot: row for row, slot in enumerate(rows)}
    assert row_of_slot == [placed.get(slot, -1) for slot in range(ids.numel())]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    tokens=st.integers(0, 400),
    choices=st.integers(1, 5),
    experts=st.sampled_from([1, 8, 33, 128]),
    skew=st.sampled_from([1, 8]),
    strays=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_sort_is_stable_and_complete(tokens, choices, experts, skew, strays, seed):
    uniform = torch.rand(tokens, choices, generator=torch.Generator().manual_seed(seed))
    ids = (uniform**skew * (experts + 4 * strays)).long() - 2 * strays
    check_order(ids, experts)


def test_ids_far_out_of_range_get_no_row():
    check_order(torch.tensor([[0, 2**32], [2**32 + 1, -(2**40)], [2**31, 1]]), 4)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_programs_that_place_several_blocks(dtype):
    tokens, experts = (40000, 512) if GPU else (4200, 8)
    check_order(torch.randint(experts + 1, (tokens, 8), dtype=dtype), experts)
