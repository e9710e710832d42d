"""The kernels that work out where tokens go, against their definition."""

import pytest
import torch

from moepatch.cuda import destinations as kernels
from moepatch.parallel.destinations import destinations
from moepatch.parallel.sharding import Layout
from tests.kernels.harness import randn
from tests.machine import DEVICE, GPU, HALF

CASES = [
    (0, 2, 8, 2, 1),
    (1, 1, 4, 1, 1),
    (300, 8, 128, 8, 2),
    (150, 3, 12, 3, 1),
    (70, 2, 2, 8, 1),
    (70, 8, 128, 64, 2),
    *[(50_001, 8, 128, ranks, 1) for ranks in (1, 8, 64, 512) if GPU],
]


def assert_like_the_definition(tokens, choices, experts, ranks, stages):
    layout, ids = Layout(experts, ranks), torch.randint(-1, experts + 1, (choices, tokens), device=DEVICE).T
    ids[2::9, 0], ids[3::9], scores = 2**32, -1, randn(choices, tokens, dtype=HALF).T
    ours, theirs = (destinations(ids, scores, 2, layout, stages, device) for device in (ids.device, None))
    assert ours.split_labels is kernels.split_labels is not theirs.split_labels
    assert torch.equal(ours.counts, theirs.counts)
    x = randn(tokens, 24, dtype=HALF)
    for stage, (got, want) in enumerate(zip(ours.stages, theirs.stages, strict=True)):
        used = int(theirs.counts[:, stage, 0].sum())
        assert torch.equal(got.token_of_row[:used], want.token_of_row[:used])
        assert torch.equal(got.rows_of_token.sort().values, want.rows_of_token.sort().values)
        assert torch.equal(got.labels[:used], want.labels[:used])
        assert torch.equal(kernels.spread_tokens(x, got.rows_of_token, used), x[want.token_of_row[:used]])
        split = ours.split_labels(got.labels[:used], 3), theirs.split_labels(want.labels[:used], 3)
        torch.testing.assert_close(*split, rtol=0, atol=0)


@pytest.mark.parametrize(("tokens", "choices", "experts", "ranks", "stages"), CASES)
def test_counts_rows_and_labels(tokens, choices, experts, ranks, stages):
    assert_like_the_definition(tokens, choices, experts, ranks, stages)


@pytest.mark.parametrize("chunks", [2, 128])
def test_several_blocks_in_a_chunk_and_more_chunks_than_a_block(chunks, monkeypatch):
    monkeypatch.setattr(kernels, "_TILE", 256)
    monkeypatch.setattr(kernels, "_MAX_CHUNKS", chunks)
    assert_like_the_definition(290, 2, 8, 4, 1)
