"""The ways of putting a replacement in place. Creating one of these objects makes the change."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from moepatch.patching.bodies import Redirection

Factory = Callable[[Any], Any]
"""From the original to its replacement: a plain function whose `__wrapped__` is the original."""


def owner_of(thing: object) -> str:
    """The module in which a function or class was written. `functools.wraps` falsifies `__module__`."""
    for attribute in ("_self_wrapper", "__func__", "func"):  # wrapt's wrappers, bound methods, partials
        thing = getattr(thing, attribute, thing)
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__", "an unknown module"))
    return (thing if isinstance(thing, type) else type(thing)).__module__


class Lifted(NamedTuple):
    """A trainer's patch that was taken off `holder` to make room for ours, and the stock code put in its place."""

    holder: Any
    name: str
    theirs: Any
    stock: Any


def put_back(lifted: list[Lifted]) -> None:
    """Empties the list. What somebody has patched again in the meantime stays theirs."""
    while lifted:
        holder, name, theirs, stock = lifted.pop()
        if vars(holder).get(name) is stock:
            setattr(holder, name, theirs)


class ModuleChange:
    """A change inside a module's global. It is displaced, too, when the name is bound to something else."""

    def __init__(self, module: ModuleType, name: str) -> None:
        self._module, self._name, self._value = module, name, getattr(module, name)
        self.lifted: list[Lifted] = []

    def displacer(self) -> str | None:
        current = getattr(self._module, self._name, None)
        return None if current is self._value else owner_of(current)


class MethodChange(ModuleChange):
    """Replace a method of `owner`, which is the global `name` or that global's class."""

    def __init__(self, module: ModuleType, name: str, owner: type, method: str, factory: Factory) -> None:
        # Late: wrapt takes longer to import than the whole of an early apply().
        from moepatch.patching.wrapping import wrapt

        super().__init__(module, name)
        self.owner, self.method = owner, method
        self.replacement = wrapt.wrap_object(owner, method, factory)  # type: ignore[arg-type]

    def undo(self) -> bool:
        from moepatch.patching.wrapping import wrapt

        try:
            wrapt.unwrap_object(self.owner, self.method, self.replacement)
        except (wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
            return False
        put_back(self.lifted)
        return True

    def displacer(self) -> str | None:
        current = vars(self.owner).get(self.method)
        return super().displacer() if current is self.replacement else owner_of(current)


class ForwardChange(MethodChange):
    """Replace a method, and redirect the original to the replacement, so that earlier captures of it are served too.

    `device_map`, tensor parallelism and mixed precision keep a module's bound `forward` on the instance.
    """

    def __init__(self, module: ModuleType, name: str, owner: type, method: str, factory: Factory) -> None:
        self.original = vars(owner)[method]
        self._redirection = Redirection(self.original, f"{module.__name__}.{name}.{method}", factory)
        self._redirection.replacement._moepatch_replaces = self.original
        try:
            super().__init__(module, name, owner, method, lambda _: self._redirection.replacement)
        except BaseException:
            self._redirection.undo()
            raise

    def undo(self) -> bool:
        restored = self._redirection.undo()
        self.replacement.__wrapped__ = self.original  # what wrapt puts back
        if vars(self.owner).get(self.method) is self.original:
            put_back(self.lifted)
            return restored
        return super().undo() and restored

    def displacer(self) -> str | None:
        if vars(self.owner).get(self.method) is self.original:  # someone has put it back, and it still leads here
            return ModuleChange.displacer(self)
        return super().displacer()


class BodyChange(ModuleChange):
    """Replace what a module's function does, and keep the function object.

    Rebinding the name would break pickling: models hold on to the function, and pickle refuses a function that its
    own name no longer leads to.
    """

    def __init__(self, module: ModuleType, name: str, factory: Factory) -> None:
        super().__init__(module, name)
        self._redirection = Redirection(self._value, f"{module.__name__}.{name}", factory)

    def undo(self) -> bool:
        if not self._redirection.undo():
            return False
        put_back(self.lifted)
        return True
