"""transformers 4 hands stacked experts their scores as [T, E], with zeros for the experts that a token did not choose.

In eval mode it weighs every expert by them, chosen or not. The op reads only the chosen ones, so the others must still
be zero.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

_MARK = "_moepatch_spread_from"


def spread(like: Tensor, ids: Tensor, scores: Tensor, maker: nn.Module | None = None) -> Tensor:
    """[T, K] -> [T, E], marked so that `only_chosen` need not read it. `maker` is the module that will return it."""
    if torch.compiler.is_compiling():  # which keeps no versions, so only a hook gives a write away
        dense = torch.zeros_like(like).scatter_(1, ids, scores)
        if maker is None or not maker._forward_hooks:
            setattr(dense, _MARK, (ids, None))
        return dense
    if torch.is_inference_mode_enabled():  # whose tensors do not count the writes to them
        with torch.inference_mode(False), torch.no_grad():
            return spread(like, ids, scores)
    dense = torch.zeros_like(like).scatter_(1, ids, scores)
    setattr(dense, _MARK, (ids, _versions(dense, ids)))
    return dense


def only_chosen(experts: nn.Module, dense: Tensor, ids: Tensor) -> bool:
    """Waits for the device if `dense` is not as `spread` left it."""
    marked_ids, versions = getattr(dense, _MARK, (None, None))
    if torch.compiler.is_compiling():
        return marked_ids is ids and not experts._forward_pre_hooks
    if marked_ids is ids and versions == _versions(dense, ids):
        return True
    if torch.is_grad_enabled() and dense.requires_grad and not type(dense.grad_fn).__name__.startswith("Scatter"):
        return False  # even a zero has a gradient
    if dense.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return bool(dense.count_nonzero() == dense.gather(1, ids).count_nonzero())


def _versions(dense: Tensor, ids: Tensor) -> tuple[int, int]:
    return dense._version, 0 if ids.is_inference() else ids._version
