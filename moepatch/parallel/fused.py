"""The `fused` dispatcher: a token goes to a rank once, with all its ids and scores, and comes back as one row.

With several stages, each equal run of a rank's experts counts as a rank of its own, and one stage's rows travel while
another's are multiplied. An expert still meets all its rows at once, so neither its padding nor its gradient grows.
The collectives start in the same order on all ranks, whatever the routing:

    forward   counts; each stage's labels and rows; after each stage's experts, their results
    backward  the results' gradients, last stage first; as each stage's experts have them, those of rows and scores
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.parallel.exchange import Link, RowMap, as_others_want, gradients_wanted, number, read_later, swap_counts
from moepatch.parallel.share import Share
from moepatch.parallel.transfer import Results, Route, Tokens


def dispatch(x: Tensor, ids: Tensor, scores: Tensor, share: Share) -> Tensor:
    ids = ids.long()  # a narrow type would wrap below, and the kernels trust these counts
    own_bits = gradients_wanted(x, scores)
    wanted, counts = _count(ids, own_bits, share)

    # The device idles from the sync until the first product, so all that needs no sizes comes first.
    triton, first, per_stage = share.has_triton(x), share.first, share.per_stage
    takes_all_slots = _takes_all_slots(share, x.dtype, triton)
    maps = [_row_map(of_stage, ids.shape[1] * share.layout.slices, triton) for of_stage in wanted.unbind(1)]
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))  # ids are exact in fp32
    labels = torch.cat([ids.to(scores.dtype), scores.detach()], 1)
    arriving, returning = [Tokens(x, scores, labels) for _ in maps], list[Results]()

    sent, received = counts()
    if any(rank[0][2] & ~own_bits for rank in received):
        x, scores = as_others_want([rank[0][2] for rank in received], x, scores)
        arriving = [Tokens(x, scores, labels) for _ in maps]
    try:
        routes = []
        for stage, (tokens, (token_of_row, rows_of_token, _)) in enumerate(zip(arriving, maps, strict=True)):
            link = Link(share.group, [rank[stage][0] for rank in sent], [rank[stage][0] for rank in received])
            routes.append(Route(link, RowMap(token_of_row[: sum(link.sent)], rows_of_token, triton)))
            tokens.start(routes[-1])
        for stage, (tokens, layer) in enumerate(zip(arriving, share.stages, strict=True)):
            rows, their_scores, their_ids = tokens.result(first + stage * per_stage)
            slots = sum([rank[stage][1] for rank in received])
            if takes_all_slots:
                layer = layer._replace(received=ops.Received(slots, tokens.sender_of_gradient(rows)))
                out = share.run(rows, their_ids, their_scores, layer)
            else:
                out = _run_own_slots(rows, their_ids, their_scores, share, layer, slots)
            returning.append(Results(out, routes[stage]))
            del rows, out
        if share.meanwhile is not None:
            share.meanwhile()
        total, *others = [results.result() for results in returning]
    finally:
        for transfer in (*arriving, *returning):
            transfer.land()
    return sum(others, total)


def _count(ids: Tensor, gradients: int, share: Share) -> tuple[Tensor, Callable[[], list[Any]]]:
    """Which tokens each stage of each rank wants, bool [ranks, stages, T]; and the host sync.

    That gives what is sent and what is received, each as [ranks, stages, (tokens, slots, `gradients_wanted`)].
    """
    layout, count = share.layout, len(share.stages)
    runs = torch.arange(layout.ranks * count, device=ids.device)
    if layout.slices > 1:
        runs = runs // layout.slices
    slots = (ids // share.per_stage == runs.view(layout.ranks, count, 1, 1)).sum(3)
    wanted = slots > 0
    counts = torch.stack([wanted.sum(2), slots.sum(2), slots.new_full(slots.shape[:2], gradients)], 2)
    return wanted, read_later(swap_counts(counts, share.group))


def _row_map(wanted: Tensor, most_copies: int, triton: bool) -> RowMap:
    """From bool [ranks, T]. Its `token_of_row` is padded to the most rows that there can be."""
    ranks, tokens = wanted.shape
    copies = min(ranks, most_copies)
    row, index = number(wanted, tokens * copies)
    rows_of_token = (row.T if copies == ranks else row.T.topk(copies).values).contiguous()
    return RowMap(index % max(tokens, 1), rows_of_token, triton)


def _takes_all_slots(share: Share, dtype: torch.dtype, triton: bool) -> bool:
    """Whether the op gets the tokens as they arrive, although most of their slots may be for other experts.

    Such slots cost the other backends time. They cost the Triton kernels nothing, or for some experts memory.
    The choice does not depend on the batch, because the two ways round differently.
    """
    runs = share.layout.experts // share.per_stage
    if not triton:
        return runs == 1
    from moepatch.cuda.experts.op import keeps_no_room_for_remote_slots

    return runs <= 2 or keeps_no_room_for_remote_slots(share.stages[0], dtype)


def _run_own_slots(x: Tensor, ids: Tensor, scores: Tensor, share: Share, layer: ops.Experts, count: int) -> Tensor:
    """`share.run`, with each of the `count` slots of these experts as a token of its own."""
    row, slot = number(ids.clamp(0, share.per_stage - 1) == ids, count)
    row_map = RowMap(slot.floor_divide(ids.shape[1]), row, share.has_triton(x))
    rows = row_map.spread(x)  # first, since the device is waiting for work
    own_scores = RowMap(slot, row.view(-1, 1), row_map.triton).spread(scores.reshape(-1, 1))
    layer = layer._replace(all_local=True, received=ops.Received(count))
    return row_map.collect(share.run(rows, ids.reshape(-1, 1).index_select(0, slot), own_scores, layer))
