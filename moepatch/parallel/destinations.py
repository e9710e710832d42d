"""Which ranks want each token: all that `fused` can work out about its exchanges before it knows their sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.ops.dispatch import _unreadable
from moepatch.parallel.exchange import number
from moepatch.parallel.sharding import Layout

SplitLabels = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""(labels, first) -> the ids, counted from the expert `first`, and the scores."""


class Outgoing(NamedTuple):
    """One stage's rows, by rank and then by token. There is room for the most rows that there can be."""

    token_of_row: Tensor
    rows_of_token: Tensor
    """As in `RowMap`."""
    labels: Tensor
    """[rows, 2K]: the token's ids and then its scores. At least fp32, in which ids are exact."""


class Destinations(NamedTuple):
    counts: Tensor
    """int64 [ranks, stages, 3]: the tokens and the slots for that stage of that rank, and `gradients_wanted`."""
    stages: list[Outgoing]
    split_labels: SplitLabels


def destinations(
    ids: Tensor, scores: Tensor, gradients: int, layout: Layout, stages: int, kernels_on: torch.device | None
) -> Destinations:
    """From int64 ids and scores without a gradient. The kernels give the same counts and rows as the definition."""
    per_stage = layout.per_rank // stages
    if type(ids) is not Tensor or not ids.device == scores.device == kernels_on or _unreadable([scores]):
        return _definition(ids, scores, gradients, layout, stages)
    from moepatch.cuda import destinations as kernels

    ids, scores, counts = ids.contiguous(), scores.contiguous(), ids.new_empty((layout.ranks, stages, 3))
    outgoing = [
        Outgoing(*kernels.place_tokens(ids, scores, counts, stage, per_stage, layout.slices, gradients))
        for stage in range(stages)
    ]
    return Destinations(counts, outgoing, kernels.split_labels)


def _definition(ids: Tensor, scores: Tensor, gradients: int, layout: Layout, stages: int) -> Destinations:
    (tokens, choices), ranks = ids.shape, layout.ranks
    runs = torch.arange(ranks * stages, device=ids.device) // layout.slices
    slots = (ids // (layout.per_rank // stages) == runs.view(ranks, stages, 1, 1)).sum(3)
    wanted = slots > 0
    counts = torch.stack([wanted.sum(2), slots.sum(2), slots.new_full(slots.shape[:2], gradients)], 2)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    labels, copies, outgoing = torch.cat([ids.to(dtype), scores.to(dtype)], 1), min(ranks, choices * layout.slices), []
    for of_stage in wanted.unbind(1):
        row, index = number(of_stage, tokens * copies)
        rows_of_token = (row.T if copies == ranks else row.T.topk(copies).values).contiguous()
        token_of_row = index % max(tokens, 1)
        outgoing.append(Outgoing(token_of_row, rows_of_token, labels.index_select(0, token_of_row)))
    return Destinations(counts, outgoing, _split_labels)


def _split_labels(labels: Tensor, first: int) -> tuple[Tensor, Tensor]:
    ids, scores = labels.chunk(2, 1)
    return (ids - first).long(), scores
