"""Routing in plain device ops. torch_npu's fused top-k gates document no order for ties; a stable sort has one."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count
from moepatch.ops.router import RouterSpec, reference


def route(
    target: str, logits: Tensor, spec: RouterSpec, dtype: torch.dtype, bias: Tensor | None, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    count(target)
    return reference(logits, spec, dtype, bias, keys)
