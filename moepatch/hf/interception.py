"""Whether anyone intercepts the code that a patch would bypass. Every patch asks here, on every call.

Code is intercepted by a mode or a tracer, by replacing a function that it calls, or by a hook or a `forward` on a
module that it calls.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import repeat
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as all_modules

from moepatch.hf import trainer_wrappers
from moepatch.ops.modes import why_mode_intercepts
from moepatch.patching import rehearsal
from moepatch.patching.changes import owner_of
from moepatch.patching.wrapping import wrapt

REPLACERS = ("moepatch.hf.replace", "moepatch.hf.lora.stacked", "moepatch.hf.lora.dense")
"""The modules that write the replacements of fused forwards."""
_SHARDERS = ("torch.distributed.fsdp.", "deepspeed.", "bitsandbytes.nn.parametrize")
"""Their hooks gather or cache weights and free them, and change no result."""
_ROUTING_TOOLS = ("moepatch.routing.", "contextlib")
"""In a copy of a model, a tool's hook is a method of `contextlib`'s that does nothing."""
_SAME_ARITHMETIC = ("deepspeed.runtime.zero.", "torch_npu.")
"""ZeRO-3 replaces `F.linear` so that it can free the weight, and torch_npu wraps functions to rename their device."""
_STOCK = ("builtins.", "torch.", "transformers.utils.", "peft.", "moepatch.ops.")
_DECORATORS = ("functools", "contextlib", "torch._tensor", "transformers.utils.", "transformers.integrations.")
_ALIASES = {"torch": torch, "nn": nn, "F": F}
_TENSORS_OWN = vars(Tensor).keys()
_OPERATORS = ("add", "iadd", "sub", "mul", "imul", "rmul", "truediv", "itruediv", "matmul", "neg", "getitem")


class _Name(NamedTuple):
    """An attribute that the bypassed code looks up, and what it finds there."""

    holder: Any
    name: str
    value: Any


class BypassedCode:
    """The functions that some code calls, by name: in torch, on tensors, and in its own module.

    A root is a function, or (its class or module, its name) if it may itself be replaced. The names come from
    the bytecode. A call only compares what the names hold with what they held when last found to be stock.
    """

    def __init__(self, key: str, *roots: Callable[..., Any] | tuple[Any, str], leaving: Container[str] = ()) -> None:
        """`leaving` holds names that the caller checks in another way."""
        self._key, self._roots, self._leaving = key, roots, leaving
        self._stock: tuple[Any, ...] | None = None
        self._traceable: tuple[_Name, ...] = ()
        _by_key[key] = self

    def why_replaced(self) -> str | None:
        if is_dynamo_compiling():
            return _why_replaced_while_compiling(self._key) or self._replaced_in_trace()
        if rehearsal.thread.rehearsal is not None:
            rehearsal.thread.rehearsal.bypassed.add(self)
        if self._stock is not None:
            holders, names, values, inherited = self._stock
            if all(map(operator.is_, map(getattr, holders, names, repeat(None)), values)):
                if _TENSORS_OWN.isdisjoint(inherited):
                    return None
        return self._scan()

    def _scan(self) -> str | None:
        found: dict[tuple[int, str], _Name] = {}
        for root in self._roots:
            if reason := _follow(root, found, self._leaving):
                return reason
        self._traceable = tuple(
            name
            for name in found.values()
            if name.holder is not Tensor and isinstance(name.value, FunctionType | BuiltinFunctionType)
        )
        # Most methods of a tensor come from a C class, so replacing one adds a name to `Tensor`. That is quick to see.
        inherited = [name for holder, name, _ in found.values() if holder is Tensor and name not in _TENSORS_OWN]
        others = [entry for entry in found.values() if entry.holder is not Tensor or entry.name in _TENSORS_OWN]
        self._stock = (*([entry[column] for entry in others] for column in range(3)), inherited)
        return None

    def _replaced_in_trace(self) -> str | None:
        """Makes compiled code guard on the names, and notices one that the code being compiled has replaced."""
        for holder, name, value in self._traceable:
            if getattr(holder, name) is not value:
                return f"{name} has been replaced, and would be bypassed"
        return None


_by_key: dict[str, BypassedCode] = {}
"""Only constants can be passed to a function that runs while `torch.compile` traces."""


@torch.compiler.assume_constant_result
def _why_replaced_while_compiling(key: str) -> str | None:
    return _by_key[key]._scan()


class Unchanged:
    """Whether every name that some code looks up still holds what it does now, in one pass over them all."""

    def __init__(self, codes: Iterable[BypassedCode]) -> None:
        places: dict[tuple[int, str], Any] = {}
        self._inherited: set[str] = set()
        for holders, names, _, inherited in (code._stock for code in codes if code._stock is not None):
            places.update({(id(holder), name): holder for holder, name in zip(holders, names, strict=True)})
            self._inherited.update(name for name in inherited if name not in _TENSORS_OWN)
        self._holders, self._names = list(places.values()), [name for _, name in places]
        self._values = list(map(getattr, self._holders, self._names, repeat(None)))

    def holds(self) -> bool:
        now = map(getattr, self._holders, self._names, repeat(None))
        return all(map(operator.is_, now, self._values)) and _TENSORS_OWN.isdisjoint(self._inherited)


class _MetInCalls:
    """Holds each function's code as an attribute. `torch.compile` misses what is added to a dict as it traces."""


def register(function: FunctionType) -> str:
    """For a function that is first met during a call, and that the caller keeps alive. Returns a key for `code_of`."""
    key = f"code_{id(function)}"
    setattr(_MetInCalls, key, BypassedCode(key, function))
    return key


def code_of(key: str) -> BypassedCode:
    return getattr(_MetInCalls, key)


def why_intercepted(code: BypassedCode) -> str | None:
    """Why `code` itself must run."""
    return why_mode_intercepts() or code.why_replaced()


def calling(kind: type) -> BypassedCode:
    """The code that calling a module of this class runs."""
    return BypassedCode(
        f"{kind.__module__}.{kind.__name__}", (kind, "forward"), (kind, "__call__"), (kind, "_call_impl")
    )


LINEAR = calling(nn.Linear)
ALL_HOOKED = "there is a hook on all modules"


def why_not_skippable(code: BypassedCode) -> str | None:
    """Why no module of a class may be skipped, given `calling` of the class."""
    return ALL_HOOKED if all_modules_are_hooked() else code.why_replaced()


def all_modules_are_hooked() -> bool:
    forward = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(forward or all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks)


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def is_hooked(module: nn.Module, harmless: tuple[str, ...] = _SHARDERS) -> bool:
    """By anyone but the packages named."""
    hooks = hooks_of(module)
    return bool(hooks) and any(not str(getattr(hook, "__module__", "")).startswith(harmless) for hook in hooks)


def has_listener(module: nn.Module) -> bool:
    """Whether a hook, on this module or on all, may read its weights or edit what passes through it."""
    return is_hooked(module, (*_SHARDERS, *_ROUTING_TOOLS)) or all_modules_are_hooked()


def is_intercepted(module: nn.Module, state: dict[str, Any]) -> bool:
    """By any hook or own forward. `state` is the module's `__dict__`, which a list of experts has at hand."""
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]:
        return True
    return bool(state["_backward_pre_hooks"]) or ("forward" in state and has_own_forward(module, state))


def has_own_forward(module: nn.Module, state: dict[str, Any]) -> bool:
    """Whether a `forward` on the instance does anything but call the class's, as patched or as captured before."""
    if "forward" not in state:
        return False
    found, function = instance_function(module, state), type(module).forward
    return found is None or (found is not function and not _same_forward(found, function))


@torch.compiler.assume_constant_result
def _same_forward(*functions: Any) -> bool:
    """Each `apply()` makes a new replacement of the same original, and an instance may hold any of them."""
    first, second = (f._moepatch_replaces if owner_of(f) in REPLACERS else f for f in functions)
    return first is second


def noted_on(function: object, name: str) -> Any:
    """An attribute of one of moepatch's replacements. Anyone's `functools.wraps` would copy it to another function."""
    if type(function) is FunctionType and function.__globals__.get("__name__") in REPLACERS:
        return function.__dict__.get(name)
    return None


def overridden(module: Any, helpers: tuple[tuple[str, Any], ...]) -> str | None:
    """`helpers` are the methods that the bypassed code calls, as they were when it was recognised."""
    for name, known in helpers:
        found = getattr(type(module), name)
        if name in module.__dict__ or (found is not known and not trainer_wrappers.is_axolotls_around(found, known)):
            return f"its {name} has been overridden"
    return None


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
    forward = trainer_wrappers.under_swifts(forward, state)
    return forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else None


def _follow(
    root: Callable[..., Any] | tuple[Any, str], found: dict[tuple[int, str], _Name], leaving: Container[str]
) -> str | None:
    """Add the names that `root` reaches to `found`, as far as the first one that does not hold its stock value."""
    pending = [_Name(*root, getattr(*root))] if isinstance(root, tuple) else list(_names_used_by(inspect.unwrap(root)))
    while pending:
        holder, name, value = entry = pending.pop()
        if (id(holder), name) in found or name in leaving:
            continue
        found[id(holder), name] = entry
        home = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
        if owner := _who_replaced(entry, home):
            path = f"{home}.{name}" if isinstance(holder, ModuleType) else f"{holder.__name__}.{name}"
            return f"{owner} has replaced {path}, and would be bypassed"
        if holder not in (torch, F, Tensor) and isinstance(value, FunctionType) and owner_of(value) == home:
            pending += _names_used_by(value)
    return None


def _names_used_by(function: FunctionType) -> Iterator[_Name]:
    """Its globals, what it takes from torch and its functional, and any method of tensors that it may call."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    paths, attributes = _names_in(function.__code__)
    for first, *rest in paths if home is not None else ():
        holder, name, value = home, first, vars(home).get(first)
        if first in _ALIASES and value is not None:
            yield _Name(home, first, value)
        while rest and type(value) is ModuleType:
            holder, name = value, rest.pop(0)
            value = vars(holder).get(name)
        if holder in (home, torch, F) and _is_function(value):
            yield _Name(holder, name, value)
    for name in (*attributes, *(f"__{name}__" for name in _OPERATORS)):
        if _is_function(value := getattr(Tensor, name, None)):
            yield _Name(Tensor, name, value)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType) -> tuple[list[list[str]], list[str]]:
    """Each global with the attributes that follow it, as in `nn.functional.linear`; and all other attributes."""
    paths, attributes, in_path = list[list[str]](), list[str](), False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            paths.append([step.argval])
            in_path = True
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (paths[-1] if in_path else attributes).append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            in_path = False
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        paths += _names_in(inner)[0]
        attributes += _names_in(inner)[1]
    return paths, attributes


def _who_replaced(entry: _Name, home: str) -> str | None:
    """`None` if the name holds the function that was written for it, under no decorators but its package's own."""
    _, name, value = entry
    if name in _ALIASES:
        return None if value is _ALIASES[name] else owner_of(value)
    if f"{owner_of(value)}.".startswith(_SAME_ARITHMETIC):
        return None
    *wrappers, function = wrapt.wrapper_chain(value)
    owner = owner_of(function)
    if not f"{owner}.".startswith((f"{home}.", *_STOCK)) or getattr(function, "__name__", None) != name:
        if not (name.startswith("__") and f"{owner}.".startswith(_STOCK)):  # an operator is another method's alias
            return owner
    if isinstance(function, FunctionType) and function.__code__.co_filename != function.__globals__.get("__file__"):
        return f"code from {function.__code__.co_filename}"
    return next((owner_of(wrapper) for wrapper in wrappers if not owner_of(wrapper).startswith(_DECORATORS)), None)
