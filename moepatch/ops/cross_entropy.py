"""A linear head and its cross-entropy loss, without all the logits at once."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.ops import log_probs
from moepatch.ops.dispatch import Op, run
from moepatch.patching.site import Site


def cross_entropy(
    site: Site, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int,
    cap: float | None = None,
) -> Tensor | None:  # fmt: skip
    """hidden [..., H], weight [V, H], labels [...] -> the fp32 sum of the losses under logits / `temperature`.

    Tokens whose label is `ignore_index` cost no work, for which the host waits for the device once. Any other label
    outside [0, V) raises `OptionError`, or gives NaN where the host cannot wait. `cap` is as in `token_log_probs`.
    """
    return run(_OP, site, (hidden, weight), hidden, weight, labels, temperature, ignore_index, cap)


def reference(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int, cap: float | None = None
) -> Tensor:
    x, ids = labelled(hidden, labels, len(weight), ignore_index)
    return -log_probs.reference(x, weight, ids, temperature, ignore_index, False, cap)[0].sum()


def keeps_ignored(ids: Tensor) -> bool:
    """In a graph, whose shapes cannot depend on data."""
    return is_dynamo_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing())


def labelled(hidden: Tensor, labels: Tensor, vocabulary: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """As [T, H] and [T], less the ignored tokens unless `keeps_ignored`."""
    x, ids = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).long()
    if keeps_ignored(ids):
        return x, ids
    ignored = ids == ignore_index
    order = ignored.float().argsort(stable=True)
    skipped, unknown = torch.stack([ignored, log_probs.unknown_labels(ids, vocabulary, ignore_index)]).sum(1).tolist()
    if unknown:
        log_probs.refuse_unknown_labels(ids, vocabulary, ignore_index)
    kept = order[: len(ids) - skipped]
    return x.index_select(0, kept), ids.index_select(0, kept)


_OP = Op("cross_entropy", reference, log_probs.why_head_invalid)
