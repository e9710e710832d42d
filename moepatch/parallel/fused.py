"""The `fused` dispatcher: a token goes to a rank once, with all its ids and scores, and comes back as one row.

With several stages, each equal run of a rank's experts counts as a rank of its own, and one stage's rows travel while
another's are multiplied. An expert still meets all its rows at once, so neither its padding nor its gradient grows.
The collectives start in the same order on all ranks, whatever the routing:

    forward   counts; each stage's rows and labels; after each stage's experts, their results
    backward  the results' gradients, last stage first; as each stage's experts have them, those of rows and scores
"""

from __future__ import annotations

from torch import Tensor

from moepatch import ops
from moepatch.parallel.destinations import destinations
from moepatch.parallel.exchange import (
    Link,
    RowMap,
    as_others_want,
    gradients_wanted,
    number,
    read_later,
    ready,
    swap_counts,
)
from moepatch.parallel.share import Share
from moepatch.parallel.transfer import Results, Route, Tokens


def dispatch(x: Tensor, ids: Tensor, scores: Tensor, share: Share) -> Tensor:
    ids = ready(ids).long()  # a narrow type would wrap
    own_bits, triton, stages = gradients_wanted(x, scores), share.has_triton(x), len(share.stages)
    found = destinations(ids, ready(scores).detach(), own_bits, share.layout, stages, x.device if triton else None)
    counts = read_later(swap_counts(found.counts, share.group))

    # The device idles from the sync until the first product, so all that needs no sizes comes first.
    first, per_stage = share.first, share.per_stage
    # Slots for other experts cost the Triton kernels neither time nor memory, but they do cost the other backends.
    takes_all_slots = triton or per_stage == share.layout.experts
    runs = [share.checked_now(x, ids, scores, layer) if triton else share.run for layer in share.stages]
    arriving, returning = [Tokens(x, scores) for _ in range(stages)], list[Results]()
    if triton:  # only the first stage's, since it needs more room
        arriving[0].copy_now(found.stages[0].rows_of_token)

    sent, received = counts()
    if any(rank[0][2] & ~own_bits for rank in received):
        x, scores = as_others_want([rank[0][2] for rank in received], x, scores)
        arriving = [Tokens(x, scores) for _ in range(stages)]
    try:
        routes = []
        for stage, (token_of_row, rows_of_token, labels) in enumerate(found.stages):
            link = Link(share.group, [rank[stage][0] for rank in sent], [rank[stage][0] for rank in received])
            used = sum(link.sent)
            routes.append(Route(link, RowMap(token_of_row[:used], rows_of_token, triton)))
            arriving[stage].start(routes[-1], labels[:used])
        for stage, (tokens, layer) in enumerate(zip(arriving, share.stages, strict=True)):
            rows, their_scores, their_ids = tokens.result(found.split_labels, first + stage * per_stage)
            slots = sum([rank[stage][1] for rank in received])
            if takes_all_slots:
                layer = layer._replace(received=ops.Received(slots, tokens.sender_of_gradient(rows)))
                out = runs[stage](rows, their_ids, their_scores, layer)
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


def _run_own_slots(x: Tensor, ids: Tensor, scores: Tensor, share: Share, layer: ops.Experts, count: int) -> Tensor:
    """`share.run`, with each of the `count` slots of these experts as a token of its own."""
    row, slot = number(ids.clamp(0, share.per_stage - 1) == ids, count)
    row_map = RowMap(slot.floor_divide(ids.shape[1]), row)
    rows = row_map.spread(x)  # first, since the device is waiting for work
    own_scores = RowMap(slot, row.view(-1, 1)).spread(scores.reshape(-1, 1))
    layer = layer._replace(all_local=True)
    return row_map.collect(share.run(rows, ids.reshape(-1, 1).index_select(0, slot), own_scores, layer))
