"""What stops a module from being fused, whatever its input. The forwards and `status(model)` both ask here."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from moepatch.hf import interception
from moepatch.hf.forwards import activations
from moepatch.ops.dispatch import FLOATS
from moepatch.patching.changes import owner_of

_BACKENDS = "transformers.integrations.moe"
_REPLACED_BACKENDS = (None, "eager", "grouped_mm", "batched_mm", "auto")
_backend_code: dict[str, interception.BypassedCode] = {}


def why_not_silu(module: Any) -> str | None:
    if activations.function_of(module.act_fn) != "silu":
        return f"the activation is {type(module.act_fn).__name__}, not SiLU"
    return activations.why_must_run(module.act_fn)


def backend_name(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def chosen_backend(module: Any) -> str | None:
    """An experts backend that the user picked by name is respected."""
    name = backend_name(module)
    return None if name in _REPLACED_BACKENDS else f"the model's config asks for experts_implementation={name}"


def why_backend_intercepts(module: Any) -> str | None:
    """transformers 5 runs the function that is registered under the backend's name, in place of the module's code."""
    name = backend_name(module)
    if name is None or "has_gate" not in module.__dict__:
        return None
    reason = _why_backend_is_not_stock(name)
    return reason or (_backend_code[name].why_replaced() if name in _backend_code else None)


@torch.compiler.assume_constant_result
def _why_backend_is_not_stock(name: str) -> str | None:
    function = sys.modules[_BACKENDS].ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None:
        return None
    if owner_of(function) != _BACKENDS:
        return f"{owner_of(function)} has replaced the experts backend {name}"
    if name not in _backend_code:
        _backend_code[name] = interception.BypassedCode(f"{_BACKENDS}.{name}", function)
    return None


def why_experts_decline(module: Any) -> tuple[str, bool] | None:
    """The reason, and whether it is the user's own choice."""
    if reason := chosen_backend(module):
        return reason, True
    if hasattr(module, "act_fn"):
        reason = why_not_silu(module)
    reason = reason or why_backend_intercepts(module)
    weight = getattr(module, "gate_up_proj", None)
    if isinstance(weight, Tensor):
        plain = type(weight) in (Tensor, nn.Parameter) or type(weight).__name__ == "DTensor"
        if weight.dtype not in FLOATS or not plain:
            reason = f"its weights are a {type(weight).__name__} of {weight.dtype} (quantised?), and are left alone"
    return (reason, False) if reason else None
