"""A module's settings, such as epsilon or top-k, as the Python numbers that kernels take."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

Settings = TypeVar("Settings", bound=tuple[Any, ...])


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


def with_constant_floats(settings: Settings) -> Settings:
    """For a named tuple of a kernel's constants, while `torch.compile` traces.

    With dynamic shapes its floats would be symbols, and Dynamo fails on one that two autograd functions share.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # late: it imports sympy

    values = [with_constant_floats(v) if isinstance(v, tuple) else v for v in settings]
    kind: Any = type(settings)
    return kind(*[guard_scalar(value) if isinstance(value, float) else value for value in values])


def _unboxed(value: object) -> object:
    """Reading a tensor on the device would stall, and one that is trained must stay in the graph."""
    if isinstance(value, Tensor) and not is_dynamo_compiling():
        if value.ndim == 0 and value.is_cpu and not value.requires_grad:
            return value.item()
    return value
