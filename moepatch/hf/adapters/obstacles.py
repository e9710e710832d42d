"""What stops a module from being fused, whatever its input. The adapters and `status(model)` both ask here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

_SILU = (nn.SiLU, getattr(activations, "SiLUActivation", nn.SiLU))
_REPLACED_BACKENDS = (None, "eager", "grouped_mm", "batched_mm", "auto")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def mlp_obstacle(module: Any) -> str | None:
    """The fused op stands in for the `act_fn` module, so that must be a SiLU which nobody listens to."""
    activation = module.act_fn
    if type(activation) not in _SILU:
        return f"the activation is {type(activation).__name__}, not SiLU"
    # ZeRO-3 hooks every module, to gather parameters that this one does not have.
    if any(not str(getattr(hook, "__module__", "")).startswith("deepspeed.") for hook in _hooks(activation)):
        return "the activation module has a hook, which fusing would skip"
    return None


def chosen_backend(module: Any) -> str | None:
    """An experts backend that the user picked by name is respected."""
    name = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return None if name in _REPLACED_BACKENDS else f"the model's config asks for experts_implementation={name}"


def projections(expert: Any) -> tuple[Any, Any, Any]:
    """The gate, up and down modules of one expert in a transformers 4 list."""
    children = expert._modules
    if "w1" in children:
        return children["w1"], children["w3"], children["w2"]
    return children.get("gate_proj"), children.get("up_proj"), children.get("down_proj")


def list_obstacle(experts: Any) -> str | None:
    """Reading `.weight` bypasses each expert's modules, which is right only if calling them would do nothing more."""
    kind = type(experts[0])
    for expert in experts:
        if type(expert) is not kind or "act_fn" not in expert._modules or _is_intercepted(expert):
            return "an expert module is wrapped or hooked (sharded, offloaded or partitioned by ZeRO-3?)"
        for linear in projections(expert):
            if type(linear) is not nn.Linear:
                return f"an expert's projection is a {type(linear).__module__}.{type(linear).__name__} (an adapter or quantised?)"
            if linear._parameters.get("bias") is not None or _is_intercepted(linear):
                return "an expert's Linear has a bias or a hook (sharded, offloaded or partitioned by ZeRO-3?)"
        if reason := mlp_obstacle(expert):
            return reason
    owner = kind.forward.__globals__["__name__"]
    if owner not in (kind.__module__, "moepatch.hf.replace"):
        return f"{owner} has replaced the experts' forward"
    return None


def experts_obstacle(module: Any) -> tuple[str, bool] | None:
    """The reason, and whether it is the user's own choice."""
    if reason := chosen_backend(module):
        return reason, True
    if isinstance(getattr(module, "experts", None), nn.ModuleList):
        reason = list_obstacle(module.experts)
    elif hasattr(module, "act_fn"):
        reason = mlp_obstacle(module)
    weight = getattr(module, "gate_up_proj", None)
    if isinstance(weight, Tensor):
        plain = type(weight) in (Tensor, nn.Parameter) or type(weight).__name__ == "DTensor"
        if weight.dtype not in _FLOATS or not plain:
            reason = f"its weights are a {type(weight).__name__} of {weight.dtype} (quantised?), and are left alone"
    return (reason, False) if reason else None


def _hooks(module: nn.Module) -> list[Any]:
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def _is_intercepted(module: nn.Module) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooked) or "forward" in module.__dict__
