"""Routing in plain device ops. torch_npu's fused top-k gates document no order for ties; a stable sort has one."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count
from moepatch.ops.router import reference


def route(target: str, logits: Tensor, k: int, renormalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    count(target)
    return reference(logits, k, renormalize, dtype)
