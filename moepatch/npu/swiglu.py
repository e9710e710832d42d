"""SwiGLU on `npu_swiglu`."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.npu.calls import count, guarded, with_definition
from moepatch.ops.activation import SWIGLU, Activation
from moepatch.ops.dispatch import decline
from moepatch.ops.gated_activation import reference
from moepatch.patching.site import site_of


def gated_activation(target: str, gate: Tensor, up: Tensor, activation: Activation) -> Tensor | None:
    if activation != SWIGLU:  # the model's design, and so no cause for a warning
        return decline(site_of(target), "the npu backend fuses only SwiGLU without a clamp", expected=True)
    count(target)
    if not gate.numel():  # the operator takes no empty tensor
        return reference(gate, up)
    z = torch.cat([gate, up], -1).reshape(-1, 2 * gate.shape[-1])
    return with_definition(target, swiglu_of_halves(z), lambda z: reference(*z.chunk(2, 1)), z).view(gate.shape)


def swiglu_of_halves(z: Tensor) -> Tensor:
    """z [M, 2I], the gate half first -> [M, I]."""
    return guarded(torch.ops.npu.npu_swiglu(z.contiguous()))
