"""RMSNorm on `npu_rms_norm`, which takes its input and its weight in one dtype and returns that dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count, guarded, with_definition
from moepatch.ops import NormStyle
from moepatch.ops.rms_norm import gate_factor, reference, result_dtype, weight_for_backward
from moepatch.ops.saving import needs_backward, private


def rms_norm(
    target: str, x: Tensor, weight: Tensor | None, eps: float, style: NormStyle, gate: Tensor | None
) -> Tensor:
    count(target)
    if not x.numel():  # the operator is not documented for empty tensors
        return reference(x, weight, eps, style, gate)
    group = style.group_size or x.shape[-1]
    # Arithmetic before or after the operator runs in fp32, as stock's does: bf16 would round a small weight off 1 + w.
    plain = weight is None or (x.dtype == weight.dtype and group == x.shape[-1] and not style.zero_centered)
    dtype = x.dtype if plain and gate is None else torch.float32
    if needs_backward(x, weight, gate):  # the operator saves its input, where eager code saves a copy
        wide, weight = private(x, dtype), weight_for_backward(weight, x, style)
    else:
        wide = x.to(dtype)
    if gate is not None and style.gate_first:
        wide = wide * gate_factor(gate.to(dtype), style)
    scale = None if weight is None else 1 + weight.to(dtype) if style.zero_centered else weight.to(dtype)
    if scale is not None and group == x.shape[-1]:
        y = _normalise(target, wide, scale, eps)
    else:
        y = _normalise(target, wide, wide.new_ones(group), eps)
        y = y if scale is None else y * scale
    if gate is not None and not style.gate_first:
        y = y * gate_factor(gate.to(dtype), style)
    return y.to(result_dtype(x, weight, style))


def _normalise(target: str, x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Each run of `len(scale)` channels alone."""
    rows, scale = x.contiguous().view(-1, len(scale)), scale.contiguous()
    y = guarded(torch.ops.npu.npu_rms_norm(rows, scale, eps)[0])
    return with_definition(target, y, lambda x, weight: reference(x, weight, eps, NormStyle()), rows, scale).view(
        x.shape
    )
