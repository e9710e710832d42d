"""A linear head and its cross-entropy loss, without all the logits at once."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.ops import log_probs
from moepatch.ops.dispatch import Op, run
from moepatch.patching.site import Site


def cross_entropy(
    site: Site, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int
) -> Tensor | None:
    """hidden [..., H], weight [V, H], labels [...] -> the fp32 sum of the losses under logits / `temperature`.

    Tokens whose label is `ignore_index` cost no work, for which the host waits for the device once. Any other label
    outside [0, V) raises `OptionError`, or gives NaN where the host cannot wait.
    """
    return run(_OP, site, (hidden, weight), hidden, weight, labels, temperature, ignore_index)


def reference(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int) -> Tensor:
    x, ids = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1).long()
    if not torch.compiler.is_compiling():
        kept = labelled(ids, len(weight), ignore_index)
        x, ids = x[kept], ids[kept]
    return -log_probs.reference(x, weight, ids, temperature, ignore_index, False)[0].sum()


def labelled(ids: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    """The positions of the labels that count, in order. This is the one wait for the device."""
    ignored = ids == ignore_index
    order = ignored.to(torch.uint8).argsort(stable=True)
    skipped, unknown = torch.stack([ignored, log_probs.unknown_labels(ids, vocabulary, ignore_index)]).sum(1).tolist()
    if unknown:
        log_probs.refuse_unknown_labels(ids, vocabulary, ignore_index)
    return order[: len(ids) - skipped]


_OP = Op("cross_entropy", reference, log_probs.head_breach)
