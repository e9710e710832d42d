"""Forwards that are set on a module's instance: whose they are, and which of the module's methods they lead to."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from moepatch.hf import recognise
from moepatch.hf.head import forward as head
from moepatch.patching.changes import owner_of
from moepatch.patching.patch import Change

_Holder = dict[str, Any] | CellType
_Captured = MethodType | FunctionType


def is_replacement(function: object) -> bool:
    return recognise.is_replacement(function) or owner_of(function) == head.__name__


def functions(module: nn.Module) -> list[Callable[..., Any]]:
    """The functions of the module's own methods that its instance `forward` leads to."""
    return [_function(method) for _, _, method in _captures(module)]


def redirect(module: nn.Module, replacement: Any) -> list[Change]:
    """Put `replacement` wherever the function that it replaces was captured."""
    changes: list[Change] = []
    for holder, key, method in list(_captures(module)):
        if _function(method) is replacement._moepatch_replaces:
            _put(holder, key, _like(method, replacement))
            changes.append(_Attached(module, key, method, replacement))
    return changes


def owner(module: nn.Module) -> str:
    """Who wrote the instance's forward, looking past wrappers such as accelerate's to the method that they call."""
    methods = [method for _, _, method in _captures(module)]
    return owner_of(methods[-1] if methods else vars(module)[_outermost(module)])


def _outermost(module: nn.Module) -> str:
    state = vars(module)
    hooked = isinstance(state.get("forward"), functools.partial) and "_old_forward" in state
    return "_old_forward" if hooked else "forward"


def _captures(module: nn.Module) -> Iterator[tuple[_Holder, str, _Captured]]:
    """The module's own bound methods that its instance `forward` leads to, and where each is kept.

    That is the instance attribute itself, accelerate's `_old_forward`, a cell of a wrapper's closure, or an
    attribute of one of the objects through which transformers' expert parallelism sends tokens. For mixed
    precision, accelerate takes the function out of the method and wraps that in `autocast`; it counts as a method.
    """
    pending: list[tuple[_Holder, str, bool]] = [(vars(module), _outermost(module), False)]
    seen: set[int] = set()
    while pending:
        holder, key, autocast = pending.pop()
        value = _get(holder, key)
        if isinstance(value, MethodType) and value.__self__ is module:
            yield holder, key, value
            value = value.__func__
        elif autocast and isinstance(value, FunctionType):
            yield holder, key, value
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType) and not is_replacement(value):
            cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
            pending += [(cell, name, owner_of(value).startswith("torch.amp.")) for cell, name in cells]
        elif any(kind.__name__ in ("EPImplementation", "ConvertOutputsToFp32") for kind in type(value).__mro__):
            pending += [(vars(value), attribute, False) for attribute in vars(value)]


def _function(captured: _Captured) -> Any:
    return captured.__func__ if isinstance(captured, MethodType) else captured


def _like(captured: _Captured, function: Any) -> Any:
    return MethodType(function, captured.__self__) if isinstance(captured, MethodType) else function


def _get(holder: _Holder, key: str) -> object:
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder.get(key)
    except ValueError:  # an empty cell
        return None


def _put(holder: _Holder, key: str, method: _Captured) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = method
    else:
        holder[key] = method


class _Attached:
    """A captured method that now leads to the replacement. It holds nothing that would keep the model alive."""

    def __init__(self, module: nn.Module, key: str, before: _Captured, replacement: Callable[..., Any]) -> None:
        self._module, self._before = weakref.ref(module), weakref.ref(before)
        self._key, self._original, self._replacement = key, _function(before), replacement

    def undo(self) -> bool:
        module = self._module()
        for holder, key, method in list(_captures(module)) if module is not None else ():
            if key == self._key and _function(method) is self._replacement:
                _put(holder, key, self._before() or _like(method, self._original))
        return True

    def displacer(self) -> str | None:
        return None
