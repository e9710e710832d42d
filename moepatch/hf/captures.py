"""Forwards that were captured on a module's instance, where a later patch of its class does not reach them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from moepatch.hf.replace import is_replacement
from moepatch.patching.changes import owner_of
from moepatch.patching.patch import Change

_Holder = dict[str, Any] | CellType


def functions(module: nn.Module) -> list[Callable[..., Any]]:
    """The functions of the module's own methods that its instance `forward` leads to."""
    return [method.__func__ for _, _, method in _captures(module)]


def redirect(module: nn.Module, replacement: Any) -> list[Change]:
    """Put `replacement` wherever the function that it replaces was captured."""
    changes: list[Change] = []
    for holder, key, method in list(_captures(module)):
        if method.__func__ is replacement.__wrapped__:
            _put(holder, key, MethodType(replacement, module))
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


def _captures(module: nn.Module) -> Iterator[tuple[_Holder, str, MethodType]]:
    """The module's own bound methods that its instance `forward` leads to, and where each is kept.

    That is the instance attribute itself, accelerate's `_old_forward`, a cell of a wrapper's closure, or an
    attribute of one of the objects through which transformers' expert parallelism sends tokens.
    """
    pending: list[tuple[_Holder, str]] = [(vars(module), _outermost(module))]
    seen: set[int] = set()
    while pending:
        holder, key = pending.pop()
        value = _get(holder, key)
        if isinstance(value, MethodType) and value.__self__ is module:
            yield holder, key, value
            value = value.__func__
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType) and not is_replacement(value):
            pending += zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
        elif any(kind.__name__ == "EPImplementation" for kind in type(value).__mro__):
            pending += [(vars(value), attribute) for attribute in vars(value)]


def _get(holder: _Holder, key: str) -> object:
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder.get(key)
    except ValueError:  # an empty cell
        return None


def _put(holder: _Holder, key: str, method: MethodType) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = method
    else:
        holder[key] = method


class _Attached:
    """A captured method that now leads to the replacement. It holds nothing that would keep the model alive."""

    def __init__(self, module: nn.Module, key: str, before: MethodType, replacement: Callable[..., Any]) -> None:
        self._module, self._before = weakref.ref(module), weakref.ref(before)
        self._key, self._original, self._replacement = key, before.__func__, replacement

    def undo(self) -> bool:
        module = self._module()
        for holder, key, method in list(_captures(module)) if module is not None else ():
            if key == self._key and method.__func__ is self._replacement:
                _put(holder, key, self._before() or MethodType(self._original, module))
        return True

    def displacer(self) -> str | None:
        return None
