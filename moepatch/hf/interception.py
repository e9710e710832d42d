"""Whether calling a module would do more than its class's `forward` does, and so must not be skipped."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

from torch import nn


def is_intercepted(module: nn.Module, state: dict[str, Any]) -> bool:
    """`state` is the module's `__dict__`, which callers that check hundreds of modules have at hand."""
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]:
        return True
    if state["_backward_pre_hooks"]:
        return True
    if "forward" not in state:
        return False
    found, function = instance_function(module, state), type(module).forward
    return found is None or (found is not function and found is not getattr(function, "__wrapped__", None))


def instance_function(module: nn.Module, state: dict[str, Any]) -> Any:
    """The function of the method that a `forward` on the instance calls, or `None` if it does more than that.

    `device_map` wraps every module that has weights. Unless they are offloaded, the wrapper only moves the input to
    their device, and the ops decline an input that is elsewhere. Removing the wrapper leaves a bound method behind.
    """
    forward, hook = state["forward"], state.get("_hf_hook")
    if hook is not None:
        if type(hook).__name__ != "AlignDevicesHook" or hook.offload or hook.no_grad:
            return None
        if not isinstance(forward, functools.partial) or forward.func.__module__ != "accelerate.hooks":
            return None
        forward = state.get("_old_forward")
    return forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else None
