"""The two ways of putting a replacement in place. Creating one of these objects makes the change."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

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
    """A host's patch that was taken off `holder` to make room for ours, and the stock code put in its place."""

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
        import wrapt  # late: it takes longer to import than the whole of an early apply()

        super().__init__(module, name)
        self.owner, self.method = owner, method
        self.replacement = wrapt.wrap_object(owner, method, factory)  # type: ignore[arg-type]

    def undo(self) -> bool:
        import wrapt

        try:
            wrapt.unwrap_object(self.owner, self.method, self.replacement)
        except (wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
            return False
        put_back(self.lifted)
        return True

    def displacer(self) -> str | None:
        current = vars(self.owner).get(self.method)
        return super().displacer() if current is self.replacement else owner_of(current)


def _call_replacement(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


class BodyChange(ModuleChange):
    """Replace what a module's function does, and keep the function object.

    Rebinding the name would break pickling: models hold on to the function, and pickle refuses a function that its
    own name no longer leads to.
    """

    def __init__(self, module: ModuleType, name: str, factory: Factory) -> None:
        super().__init__(module, name)
        function = self._value
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
        self._original, replacement = original, factory(original)
        # A code object of its own lets torch.compile tell the patched functions apart.
        self._code = _call_replacement.__code__.replace(co_name=name)
        function.__kwdefaults__, function.__defaults__ = {"_replacement": replacement}, None
        function.__code__, function.__wrapped__ = self._code, original

    def undo(self) -> bool:
        function, original = self._value, self._original
        if function.__code__ is not self._code:
            return False
        function.__code__, function.__defaults__ = original.__code__, original.__defaults__
        function.__kwdefaults__ = original.__kwdefaults__
        del function.__wrapped__
        put_back(self.lifted)
        return True
