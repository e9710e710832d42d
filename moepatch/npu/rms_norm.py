"""RMSNorm on `npu_rms_norm`, which takes its input and its weight in one dtype and returns that dtype."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.npu.calls import count, guarded
from moepatch.ops import NormStyle
from moepatch.ops.rms_norm import reference, result_dtype


def rms_norm(target: str, x: Tensor, weight: Tensor, eps: float, style: NormStyle, gate: Tensor | None) -> Tensor:
    count(target)
    if not x.numel():  # the operator is not documented for empty tensors
        return reference(x, weight, eps, style, gate)
    group = style.group_size or x.shape[-1]
    # Arithmetic before or after the operator runs in fp32, as stock's does: bf16 would round a small weight off 1 + w.
    alone = x.dtype == weight.dtype and gate is None and group == x.shape[-1] and not style.zero_centered
    dtype = x.dtype if alone else torch.float32
    scale = 1 + weight.to(dtype) if style.zero_centered else weight.to(dtype)
    if group == x.shape[-1]:
        y = _normalise(x.to(dtype), scale, eps)
    else:
        y = _normalise(x.to(dtype), scale.new_ones(group), eps) * scale
    if gate is not None:
        y = y * (F.silu if style.gate == "silu" else torch.sigmoid)(gate.to(dtype))
    return y.to(result_dtype(x, weight, style))


def _normalise(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Each run of `len(scale)` channels alone."""
    y, _ = torch.ops.npu.npu_rms_norm(x.contiguous().view(-1, len(scale)), scale.contiguous(), float(eps))
    return guarded(y).view(x.shape)
