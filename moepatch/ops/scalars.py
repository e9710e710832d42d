"""A module's settings, such as epsilon or top-k, as the Python numbers that kernels take."""

from __future__ import annotations

from numbers import Integral, Real

from torch import Tensor
from torch.compiler import is_dynamo_compiling


def not_a_number(name: str) -> str:
    return f"{name} is not a constant number (it is trained, is on the device, or has a shape)"


def as_float(value: object) -> float | None:
    """`None` for what only PyTorch's own operators can use."""
    if type(value) is float:
        return value
    value = _unboxed(value)
    return float(value) if isinstance(value, (float, int, Real)) else None


def as_int(value: object) -> int | None:
    if type(value) is int:
        return value
    value = _unboxed(value)
    return int(value) if isinstance(value, (int, Integral)) else None


def _unboxed(value: object) -> object:
    """Reading a tensor on the device would stall, and one that is trained must stay in the graph."""
    if isinstance(value, Tensor) and not is_dynamo_compiling():
        if value.ndim == 0 and value.is_cpu and not value.requires_grad:
            return value.item()
    return value
