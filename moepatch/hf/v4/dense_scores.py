"""transformers 4 hands stacked experts their scores as [T, E], with zeros for the experts that a token did not choose.

In eval mode it weighs every expert by them, chosen or not. The op reads only the chosen ones, so the others must still
be zero.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from moepatch.hf import interception

_MARK = "_moepatch_spread_from"


def spread(like: Tensor, ids: Tensor, scores: Tensor, maker: nn.Module | None = None) -> Tensor:
    """[T, K] -> [T, E], marked so that `only_chosen` need not read it. `maker` is the module that will return it."""
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # or the tensor would not count the writes to it
            return spread(like, ids, scores, maker)
    dense = torch.zeros_like(like).scatter_(1, ids, scores)
    if maker is None or not interception.has_listener(maker):
        setattr(dense, _MARK, (ids, _versions(dense, ids)))
    return dense


def only_chosen(experts: nn.Module, dense: Tensor, ids: Tensor) -> bool:
    """Waits for the device if anyone may have edited `dense` or `ids` since `spread`."""
    marked_ids, versions = getattr(dense, _MARK, (None, None))
    if marked_ids is ids and versions == _versions(dense, ids) and not interception.has_listener(experts):
        return True
    if is_dynamo_compiling() or (dense.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    if torch.is_grad_enabled() and dense.requires_grad and not type(dense.grad_fn).__name__.startswith("Scatter"):
        return False  # even a zero has a gradient
    times_chosen = torch.zeros_like(dense).scatter_add_(1, ids, dense.new_ones(ids.shape))
    return bool(((times_chosen == 1) | (dense == 0)).all())


def _versions(dense: Tensor, ids: Tensor) -> tuple[int, ...]:
    """Compiled code keeps none."""
    return () if is_dynamo_compiling() else tuple(0 if t.is_inference() else t._version for t in (dense, ids))
