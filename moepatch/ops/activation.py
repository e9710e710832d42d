"""The activations that the kernels compute themselves, as one description and its definition."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2")


class Activation(NamedTuple):
    """`function(gate) * (up + up_offset)`, or `function(gate)` alone where there is no up. The default is SwiGLU.

    gpt-oss's is `Activation(limit=7.0, alpha=1.702, up_offset=1.0)`.
    """

    function: str = "silu"
    """One of `FUNCTIONS`. "relu2" is the square of ReLU."""
    limit: float | None = None
    """The gate is capped at this, and up is clamped to between it and its negative."""
    cap_last: bool = False
    """The cap applies to the function's value, and not to its argument."""
    alpha: float = 1.0
    """For "silu", which becomes `gate * sigmoid(alpha * gate)`."""
    up_offset: float = 0.0


SWIGLU = Activation()


def activate(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    limit = activation.limit
    if limit is None:
        value = _function(gate, activation)
    elif activation.cap_last:
        value = _function(gate, activation).clamp(max=limit)
    else:
        value = _function(gate.clamp(max=limit), activation)
    if up is None:
        return value
    if limit is not None:
        up = up.clamp(-limit, limit)
    return value * (up + activation.up_offset if activation.up_offset else up)


def _function(x: Tensor, activation: Activation) -> Tensor:
    if activation.function == "silu":
        return F.silu(x) if activation.alpha == 1 else x * torch.sigmoid(x * activation.alpha)
    if activation.function == "relu2":
        return F.relu(x).square()
    return F.gelu(x, approximate="tanh" if activation.function == "gelu_tanh" else "none")
