"""Read the weights out of a transformers 4 list of experts, if calling its modules would do nothing more than use them.

Hooks and wrappers come and go between calls, so every call checks several hundred modules. That is why this file
reads instance dictionaries: attribute access on an `nn.Module` costs several times as much.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from moepatch.hf.adapters import mlp
from moepatch.hf.adapters.obstacles import SILU, mlp_obstacle
from moepatch.patching.changes import owner_of
from moepatch.patching.fingerprint import definitions, fingerprint

_MIXTRAL_EXPERT = "6c723c72ad"
"""The fingerprint of the one expert class that is not also a dense MLP."""
_CAUSES = "(sharded, offloaded or partitioned by ZeRO-3?)"


def read(experts: nn.ModuleList) -> list[Tensor] | str:
    """The gate, up and down matrices of each expert in turn, or the reason why the experts must be called."""
    first = experts[0]
    kind, linear_kind = type(first), nn.Linear
    names = ("w1", "w3", "w2") if "w1" in first._modules else ("gate_proj", "up_proj", "down_proj")
    if reason := _forward_obstacle(kind.forward):
        return reason
    matrices = []
    for expert in experts:
        state = expert.__dict__
        if type(expert) is not kind or _is_intercepted(expert, state):
            return f"an expert module is wrapped or hooked {_CAUSES}"
        children = state["_modules"]
        activation = children.get("act_fn")
        if type(activation) not in SILU or _is_intercepted(activation, activation.__dict__):
            if reason := mlp_obstacle(expert):
                return reason
        for name in names:
            linear = children.get(name)
            if type(linear) is not linear_kind:
                found = f"{type(linear).__module__}.{type(linear).__name__}"
                return f"an expert's projection is a {found} (an adapter or quantised?)"
            state = linear.__dict__
            parameters = state["_parameters"]
            if parameters.get("bias", True) is not None or _is_intercepted(linear, state):
                return f"an expert's Linear has a bias or a hook {_CAUSES}"
            # FSDP1 keeps views of its flat parameter as plain attributes.
            matrices.append(parameters["weight"] if "weight" in parameters else linear.weight)  # noqa: SIM401
    return matrices


@torch.compiler.assume_constant_result
def _forward_obstacle(forward: Callable[..., Any]) -> str | None:
    return _recognise(forward)


@functools.lru_cache(maxsize=64, typed=True)
def _recognise(forward: Any) -> str | None:
    """The block was recognised when it was patched, but the class of its experts is known only now."""
    from moepatch.hf.adapters import ADAPTERS
    from moepatch.hf.replace import is_replacement

    if is_replacement(forward):
        forward = forward.__wrapped__
    try:
        defined = definitions(textwrap.dedent(inspect.getsource(forward.__code__)))
        digest = fingerprint(defined, "forward").digest
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        digest = ""
    # A wrapt proxy shows the code of the function inside it.
    if (digest == _MIXTRAL_EXPERT or ADAPTERS.get(digest) is mlp.gated) and not hasattr(forward, "__wrapped__"):
        return None
    return f"the experts' forward, from {owner_of(forward)}, is not one that moepatch knows"


def _is_intercepted(module: nn.Module, state: dict[str, Any]) -> bool:
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]:
        return True
    if state["_backward_pre_hooks"]:
        return True
    return "forward" in state and not _only_calls_its_class(module, state)


def _only_calls_its_class(module: nn.Module, state: dict[str, Any]) -> bool:
    """Whether a `forward` on the instance adds nothing to the class's.

    `device_map` wraps every module that has weights. Unless they are offloaded, the wrapper only moves the input to
    their device, and the ops decline an input that is elsewhere. Removing the wrapper leaves a bound method behind.
    """
    forward, hook = state["forward"], state.get("_hf_hook")
    if hook is not None:
        if type(hook).__name__ != "AlignDevicesHook" or hook.offload or hook.no_grad:
            return False
        if not isinstance(forward, functools.partial) or forward.func.__module__ != "accelerate.hooks":
            return False
        forward = state.get("_old_forward")
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    function = type(module).forward
    return forward.__func__ is function or forward.__func__ is getattr(function, "__wrapped__", None)
