"""A module's settings, such as epsilon or top-k, as the Python numbers that kernels take."""

from __future__ import annotations

from numbers import Integral, Real

import torch
from torch import Tensor


def not_a_number(name: str) -> str:
    return f"{name} is not a constant number (it is trained, is on the device, or has a shape)"


def as_float(value: object) -> float | None:
    """`None` for what only PyTorch's own operators can use."""
    value = _unboxed(value)
    return float(value) if isinstance(value, (float, int, Real)) else None


def as_int(value: object) -> int | None:
    value = _unboxed(value)
    return int(value) if isinstance(value, (int, Integral)) else None


def _unboxed(value: object) -> object:
    """Reading a tensor on the device would stall, and one that is trained must stay in the graph."""
    if isinstance(value, Tensor) and not torch.compiler.is_compiling():
        if value.ndim == 0 and value.is_cpu and not value.requires_grad:
            return value.item()
    return value
