"""What stops a module from being fused, whatever its input. The adapters and `status(model)` both ask here."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers import activations

from moepatch.ops.dispatch import FLOATS

SILU = (nn.SiLU, getattr(activations, "SiLUActivation", nn.SiLU))
_REPLACED_BACKENDS = (None, "eager", "grouped_mm", "batched_mm", "auto")


def mlp_obstacle(module: Any) -> str | None:
    """The fused op stands in for the `act_fn` module, so that must be a SiLU which nobody listens to."""
    activation = module.act_fn
    if type(activation) not in SILU:
        return f"the activation is {type(activation).__name__}, not SiLU"
    # ZeRO-3 hooks every module, to gather parameters that this one does not have.
    if any(not str(getattr(hook, "__module__", "")).startswith("deepspeed.") for hook in _hooks(activation)):
        return "the activation module has a hook, which fusing would skip"
    return None


def chosen_backend(module: Any) -> str | None:
    """An experts backend that the user picked by name is respected."""
    name = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return None if name in _REPLACED_BACKENDS else f"the model's config asks for experts_implementation={name}"


def stacked_obstacle(module: Any) -> tuple[str, bool] | None:
    """The reason, and whether it is the user's own choice."""
    if reason := chosen_backend(module):
        return reason, True
    if hasattr(module, "act_fn"):
        reason = mlp_obstacle(module)
    weight = getattr(module, "gate_up_proj", None)
    if isinstance(weight, Tensor):
        plain = type(weight) in (Tensor, nn.Parameter) or type(weight).__name__ == "DTensor"
        if weight.dtype not in FLOATS or not plain:
            reason = f"its weights are a {type(weight).__name__} of {weight.dtype} (quantised?), and are left alone"
    return (reason, False) if reason else None


def _hooks(module: nn.Module) -> list[Any]:
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]
