"""Additions to a module that leave nothing active in a copy or a pickle of it, and that can be taken off."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _with_side_effects
from torch.compiler import is_dynamo_compiling

from moepatch.hf.layer.steered import Planner
from moepatch.routing.compiled import CAN_TRACE

Undo = Callable[[], None]


_NOT_TRACEABLE = (
    "moepatch.routing keeps this model's tools out of compiled code, so it does not go with fullgraph=True. "
    "That needs torch 2.11, transformers 5, and an architecture that docs/routing.md does not except under "
    "torch.compile"
)


@torch.compiler.disable(reason=_NOT_TRACEABLE)
def _uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The tools keep Python state, which compiled code would freeze."""
    return function(*args, **kwargs)


class Hook:
    """Copies are inert: a reference model that was copied from a steered one must route freely."""

    def __init__(self, function: Callable[..., Any], traceable: bool = True, planner: Planner | None = None) -> None:
        """With a `planner`, a replay of the `layer` group may do the hook's work."""
        self._function, self._traceable, self.planner = function, traceable and CAN_TRACE, planner

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling() and self._traceable:
            return _with_side_effects(self._function, *args)  # the logits wait for the experts, inside a checkpoint
        return _uncompiled(self._function, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        # It takes any arguments and returns `None`, and a pickle that holds it loads without moepatch.
        return getattr, (nullcontext(), "__exit__")


# Called from uncompiled code, every hook would be one more variant of this frame, until the compiler gives up.
skip_code(Hook.__call__.__code__)


class _Inherited:
    """Leads `owner_of` to the class's method of the moment, so that `status` sees a watched block as any other."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name

    @property
    def func(self) -> Any:
        return getattr(self._kind, self._name)


def before(module: nn.Module, hook: Hook, *, first: bool = False) -> Undo:
    """`hook(module, args, kwargs)`"""
    undo = _add(hook, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
    if first:
        _put_first(module._forward_pre_hooks)
    return undo


def precede_checkpoint(pre_hooks: dict[int, Any]) -> bool:
    """Whether torch's composable `checkpoint` takes the arguments after a hook of ours, which it would run again."""
    ours = False
    for hook in pre_hooks.values():
        if ours and getattr(hook, "__module__", None) == "torch.distributed._composable.checkpoint_activation":
            return True
        ours = ours or isinstance(hook, Hook)
    return False


def after(module: nn.Module, hook: Hook, *, always: bool = False) -> Undo:
    """`hook(module, args, kwargs, output)`. It goes first, while a sharded module still has its weights."""
    flags = [module._forward_hooks_always_called] if always else []
    undo = _add(hook, module._forward_hooks, module._forward_hooks_with_kwargs, *flags)
    _put_first(module._forward_hooks)
    return undo


def _add(hook: Hook, hooks: dict[int, Any], *flags: dict[int, bool]) -> Undo:
    """Under the same key each time. Compiled code checks the keys, and torch would give each `replay` new ones."""
    key = -1
    while key in hooks:
        key -= 1
    hooks[key] = hook
    for flagged in flags:
        flagged[key] = True

    def undo() -> None:
        if hooks.get(key, hook) is hook:
            hooks.pop(key, None)
            for flagged in flags:
                flagged.pop(key, None)

    return undo


def _put_first(hooks: dict[int, Any]) -> None:
    """The newest. After `prepend=True`, the compiler of torch 2.11 takes one hook for another."""
    for key in list(hooks)[:-1] if len(hooks) > 1 else ():
        hooks[key] = hooks.pop(key)


def around(module: Any, name: str, function: Callable[..., Any]) -> Undo:
    """Have `function(original, *args, **kwargs)` stand in for a method of this one instance."""
    state = vars(module)
    key = "_old_forward" if name == "forward" and "_hf_hook" in state and "_old_forward" in state else name
    previous = state.get(key)
    active = True

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if previous is None or self is not module:
            original = getattr(type(self), name).__get__(self)
        else:
            original = previous
        if active and self is module:
            return _uncompiled(function, original, *args, **kwargs)
        return original(*args, **kwargs)

    method.__name__ = name  # a bound method is pickled by name, and so comes back as the class's own
    if previous is None:
        vars(method)["__func__"] = _Inherited(type(module), name)
    ours = state[key] = MethodType(method, module)

    def undo() -> None:
        nonlocal active
        active = False
        if state.get(key) is ours:
            del state[key]
            if previous is not None:
                state[key] = previous

    return undo
