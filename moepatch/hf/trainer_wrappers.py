"""Wrappers that trainers put around PEFT's code, and that have nothing to do in a fused call. Known by fingerprint."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any

import torch

from moepatch.patching.changes import owner_of
from moepatch.patching.fingerprint import digest_of

_KNOWN = {
    # 0.19: around the method in which PEFT merges an adapter, it drops a cached merged weight. Fusing merges nothing.
    "axolotl.monkeypatch.moe_quant": "b730936f16",
    # 4.6: around a factor's forward, it moves the input to the factor's device. The ops decline one that is elsewhere.
    "swift.tuners.peft": "783ae1a4c3",
}


def is_axolotls_around(method: Any, stock: Any) -> bool:
    """Whether axolotl's context manager is all that lies between `method` and `stock`."""
    return type(method) is FunctionType and type(stock) is FunctionType and _is_context_around(method, stock)


def under_swifts(forward: Any, state: dict[str, Any]) -> Any:
    """What ms-swift's `forward` on an instance calls, or `forward` if it is another. `state` is the `__dict__`."""
    if "forward_origin" in state and isinstance(forward, MethodType) and type(forward.__func__) is FunctionType:
        origin = state["forward_origin"]
        if isinstance(origin, MethodType) and origin.__self__ is forward.__self__ and _is_known(forward.__func__):
            return origin
    return forward


@torch.compiler.assume_constant_result
def _is_context_around(method: FunctionType, stock: FunctionType) -> bool:
    function = getattr(method, "__wrapped__", None)
    if owner_of(method) != "contextlib" or type(function) is not FunctionType or not _is_known(function):
        return False
    return [cell.cell_contents for cell in function.__closure__ or ()] == [stock]


@torch.compiler.assume_constant_result
def _is_known(function: FunctionType) -> bool:
    digests = _KNOWN.get(function.__globals__.get("__name__", ""))
    return digests is not None and digest_of(function) in digests.split()
