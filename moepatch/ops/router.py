"""From router logits to each token's experts and their scores."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.ops.scalars import as_int, not_a_number
from moepatch.patching.site import Site


def route(site: Site, logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """logits [T, E] -> scores [T, K] in `dtype` and int64 ids [T, K], best first.

    The scores are an fp32 softmax over all experts, or over the chosen ones with `renormalize`. Ties go to the
    lowest id. NaN ranks highest, as in `torch.topk`, so a token's ids are always valid and distinct.
    """
    return run(_OP, site, (logits,), logits, as_int(k), renormalize, dtype)


def reference(logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()
    return scores_of(logits, ids, renormalize, dtype), ids


def scores_of(logits: Tensor, ids: Tensor, renormalize: bool, dtype: torch.dtype) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)).to(dtype)


def _why_invalid(logits: Tensor, k: int | None, renormalize: bool, dtype: torch.dtype) -> str | None:
    if k is None:
        return not_a_number("top-k")
    return None if logits.ndim == 2 and 0 < k <= logits.shape[1] else "the logits are not [T, E] with 0 < K <= E"


_OP = Op("route", reference, _why_invalid)
