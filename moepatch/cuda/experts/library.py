"""The weight gradients of a few large experts, by PyTorch's grouped product.

Our plain kernel gathers tokens inside its loop, once for every tile. For experts this large it is faster to gather
them once, and leave the product to cuBLAS or CUTLASS.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.cuda.experts.combine import to_rows
from moepatch.cuda.experts.sort import Order
from moepatch.ops.experts import ExpertsSpec

_MOST_EXPERTS = 16
"""On most cards PyTorch loops over them."""
_LEAST_WEIGHTS = 2**24
"""In one expert's down projection."""


def supports(spec: ExpertsSpec) -> bool:
    aligned = all(side % 8 == 0 for side in (spec.hidden, spec.width, spec.up.outputs))
    few_and_large = spec.experts <= _MOST_EXPERTS and spec.hidden * spec.width >= _LEAST_WEIGHTS
    return few_and_large and aligned and spec.dtype.itemsize == 2 and hasattr(F, "grouped_mm")  # torch 2.10


def can_run(tokens: Tensor, dtype: torch.dtype) -> bool:
    """Its loop waits for the device, which a CUDA graph cannot capture."""
    return dtype == tokens.dtype and not (tokens.is_cuda and torch.cuda.is_current_stream_capturing())


def matrix_grad(sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, *, hidden_first: bool) -> Tensor:
    """As `weight_grads.matrix_grad`. All of the padding in `sorted_rows` must be finite."""
    gathered = to_rows(tokens, order, k)
    left, right = (gathered, sorted_rows) if hidden_first else (sorted_rows, gathered)
    return F.grouped_mm(left.T, right, offs=order.first_row[1:-1])
