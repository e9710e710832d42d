"""SwiGLU on `npu_swiglu`."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count, guarded
from moepatch.ops.swiglu import reference


def swiglu(target: str, gate: Tensor, up: Tensor) -> Tensor:
    count(target)
    if not gate.numel():  # the operator takes no empty tensor
        return reference(gate, up)
    return swiglu_of_halves(torch.cat([gate, up], -1).reshape(-1, 2 * gate.shape[-1])).view(gate.shape)


def swiglu_of_halves(z: Tensor) -> Tensor:
    """z [M, 2I], the gate half first -> [M, I]."""
    return guarded(torch.ops.npu.npu_swiglu(z.contiguous()))
