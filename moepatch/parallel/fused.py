"""The `fused` dispatcher: a token goes to a rank once, with all its ids and scores, and comes back as one row."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.parallel.exchange import Link, RowMap, number, swap_counts
from moepatch.parallel.share import Share


def dispatch(x: Tensor, ids: Tensor, scores: Tensor, share: Share) -> Tensor:
    layout, (tokens, choices), triton = share.layout, ids.shape, share.has_triton(x)
    blocks = torch.arange(layout.ranks, device=x.device) // layout.slices
    slots = (ids // layout.per_rank == blocks[:, None, None]).sum(2)  # [ranks, T]
    wanted = slots > 0
    counts = swap_counts(torch.stack([wanted.sum(1), slots.sum(1)], 1), share.group)

    # The device idles after the sync, so all that does not need the sizes is queued before it.
    copies = min(layout.ranks, choices * layout.slices)
    row, index = number(wanted, tokens * copies)
    rows_of_token = (row.T if copies == layout.ranks else row.T.topk(copies).values).contiguous()
    token_of_row = index % max(tokens, 1)
    # Ids are exact in fp32, and one exchange carries them with the scores.
    exact = torch.promote_types(scores.dtype, torch.float32)
    labels = torch.cat([ids.to(exact), scores.to(exact)], 1)

    sent, received = counts.tolist()
    link = Link(share.group, [rows for rows, _ in sent], [rows for rows, _ in received])
    row_map = RowMap(token_of_row[: sum(link.sent)], rows_of_token, triton)
    x, labels = link.there(row_map.spread(x)), link.there(row_map.spread(labels))
    ids, scores = labels.detach()[:, :choices].long() - share.first, labels[:, choices:]
    if _few_ranks(share, triton):
        out = share.run(x, ids, scores)
    else:
        out = _run_own_slots(x, ids, scores, share, sum(own for _, own in received))
    return row_map.collect(link.back(out))


def _few_ranks(share: Share, triton: bool) -> bool:
    """Slots of other ranks cost the Triton kernels only memory, and the other backends time as well.

    The choice does not depend on the batch, because the two ways round differently.
    """
    return share.layout.ranks // share.layout.slices <= (2 if triton else 1)


def _run_own_slots(x: Tensor, ids: Tensor, scores: Tensor, share: Share, count: int) -> Tensor:
    """`share.run`, with each of the `count` slots of this rank's experts as a token of its own.

    The op sizes its buffers by the slots that it is given, and among many ranks most of those are for the others.
    """
    row, slot = number((ids >= 0) & (ids < share.layout.per_rank), count)
    share = share._replace(experts=share.experts._replace(all_local=True))
    row_map, single = RowMap(slot // ids.shape[1], row, share.has_triton(x)), RowMap(slot, row.view(-1, 1))
    return row_map.collect(share.run(row_map.spread(x), ids.reshape(-1, 1)[slot], single.spread(scores.reshape(-1, 1))))
