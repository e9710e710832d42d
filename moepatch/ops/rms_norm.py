"""RMSNorm over the last axis."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.ops.saving import private
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.site import Site


class NormStyle(NamedTuple):
    """The ways in which models differ. All take their statistics in fp32."""

    round_first: bool = True
    """Round to the input's dtype before the weight, which may then promote the result. Otherwise round last."""
    zero_centered: bool = False
    """Scale by 1 + weight."""
    group_size: int | None = None
    """Normalise each run of this many channels alone."""
    gate: str | None = None
    """"silu" or "sigmoid": multiply by this function of a second input, and return the input's dtype."""
    gate_first: bool = False
    """The gate multiplies the input before the norm, as in Mamba, and has no say in the result's dtype."""


def rms_norm(
    site: Site, x: Tensor, weight: Tensor | None, eps: float, style: NormStyle, gate: Tensor | None = None
) -> Tensor | None:
    """x [..., D], weight [D] or none, gate like x or none -> [..., D]."""
    if style.group_size is not None:
        style = style._replace(group_size=int(style.group_size))
    return run(_OP, site, (x, weight, gate), x, weight, as_float(eps), style, gate)


def weight_for_backward(weight: Tensor | None, x: Tensor, style: NormStyle) -> Tensor | None:
    """Eager code saves the parameter itself, unless it scales by 1 + weight or needs no gradient for x."""
    return private(weight) if weight is not None and (style.zero_centered or not x.requires_grad) else weight


def result_dtype(x: Tensor, weight: Tensor | None, style: NormStyle) -> torch.dtype:
    if weight is None or not style.round_first or (style.gate and not style.gate_first):
        return x.dtype
    return torch.promote_types(x.dtype, weight.dtype)


def gate_factor(gate: Tensor, style: NormStyle) -> Tensor:
    return torch.nn.functional.silu(gate) if style.gate == "silu" else torch.sigmoid(gate)


def reference(x: Tensor, weight: Tensor | None, eps: float, style: NormStyle, gate: Tensor | None = None) -> Tensor:
    exact = torch.promote_types(x.dtype, torch.float32)
    values = x.to(exact)
    if gate is not None and style.gate_first:
        values = values * gate_factor(gate.to(exact), style)
    groups = values.unflatten(-1, (-1, style.group_size or x.shape[-1]))
    unit = (groups * torch.rsqrt(groups.pow(2).mean(-1, keepdim=True) + eps)).flatten(-2)
    y = unit.to(x.dtype) if style.round_first else unit
    if weight is not None:
        y = (1 + weight.to(exact) if style.zero_centered else weight) * y
    if gate is not None and not style.gate_first:
        y = y * gate_factor(gate.to(exact), style)
    return y.to(result_dtype(x, weight, style))


def why_invalid(
    x: Tensor, weight: Tensor | None, eps: float | None, style: NormStyle, gate: Tensor | None
) -> str | None:
    if eps is None:
        return not_a_number("epsilon")
    if not x.ndim or not x.shape[-1] or x.shape[-1] % (style.group_size or 1):
        return "the input's last axis is missing, is empty or does not split into the groups"
    if weight is not None and weight.shape != x.shape[-1:]:
        return "the weight does not match the input's last axis (partitioned?)"
    if gate is not None and (gate.shape != x.shape or style.gate not in ("silu", "sigmoid")):
        return "the gate is not SiLU or sigmoid of a tensor shaped like the input"
    return None


_OP = Op("rms_norm", reference, why_invalid)
