"""The activation of a dense gated MLP. `ops.activation.activate` is its definition."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.ops.activation import SWIGLU, Activation, activate
from moepatch.ops.dispatch import Op, run
from moepatch.ops.scalars import with_constant_floats
from moepatch.patching.site import Site


def gated_activation(site: Site, gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor | None:
    """gate, up [..., I] -> [..., I]."""
    if is_dynamo_compiling():
        activation = with_constant_floats(activation)
    return run(_OP, site, (gate, up), gate, up, activation)


def reference(gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    return activate(gate, up, activation)


def _why_invalid(gate: Tensor, up: Tensor, activation: Activation) -> str | None:
    if activation.limit is not None and not activation.limit >= 0:
        return "the activation's limit is negative"
    return None if gate.ndim and gate.shape[-1] and gate.shape == up.shape else "gate and up differ in shape"


_OP = Op("gated_activation", reference, _why_invalid)
