"""The weight gradients of a few large experts, off the Gluon kernels.

Our plain kernel gathers tokens inside its loop, once for every tile. For experts this large it is faster to gather
them once. The product is then PyTorch's grouped one, which loops over cuBLAS, except where our tile has TMA. On those
cards PyTorch's kernel gives each SM a fixed share, so an SM that NCCL holds would double its time.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.cuda.experts import weight_grads
from moepatch.cuda.experts.combine import to_rows
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.tiles import Tile, for_sorted_tokens
from moepatch.ops.experts import ExpertsSpec

_MOST_EXPERTS = 16
_LEAST_WEIGHTS = 2**24
"""In one expert's down projection."""


def is_few_and_large(spec: ExpertsSpec) -> bool:
    aligned = all(side % 8 == 0 for side in (spec.hidden, spec.width, spec.up.outputs))
    few_and_large = spec.experts <= _MOST_EXPERTS and spec.hidden * spec.width >= _LEAST_WEIGHTS
    return few_and_large and aligned and spec.dtype.itemsize == 2


def _library_can_run(tokens: Tensor, dtype: torch.dtype) -> bool:
    """It came in torch 2.10. Its loop waits for the device, which a CUDA graph cannot capture."""
    capturing = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
    return hasattr(F, "grouped_mm") and dtype == tokens.dtype and not capturing


def matrix_grad(
    sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, dtype: torch.dtype, *, tile: Tile, hidden_first: bool
) -> Tensor:
    """As `weight_grads.matrix_grad`. All of the padding in `sorted_rows` must be finite."""
    if not tile.tma and not _library_can_run(tokens, dtype):
        return weight_grads.matrix_grad(sorted_rows, tokens, order, k, tile, dtype, hidden_first=hidden_first)
    gathered = to_rows(tokens, order, k)
    if tile.tma:
        tile = for_sorted_tokens(tile)
        return weight_grads.matrix_grad(sorted_rows, gathered, order, None, tile, dtype, hidden_first=hidden_first)
    left, right = (gathered, sorted_rows) if hidden_first else (sorted_rows, gathered)
    return F.grouped_mm(left.T, right, offs=order.first_row[1:-1])
