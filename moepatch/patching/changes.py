"""The two ways of putting a replacement in place. Creating one of these objects makes the change."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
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


class BodyChange(ModuleChange):
    """Replace what a module's function does, and keep the function object and its signature.

    Rebinding the name would break pickling: models hold on to the function, and pickle refuses a function that its
    own name no longer leads to. The signature stays because `torch.compile` remembers it for each function object.
    """

    def __init__(self, module: ModuleType, name: str, factory: Factory) -> None:
        super().__init__(module, name)
        function = self._value
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
        replacement = factory(original)
        self._original, self._global = original, f"_moepatch_{name}"
        while self._global in function.__globals__:  # an earlier change that is buried under someone else's
            self._global += "_"
        self._code = _forwarder(original, self._global)
        function.__globals__[self._global] = replacement
        function.__code__, function.__wrapped__ = self._code, original

    def undo(self) -> bool:
        function = self._value
        if function.__code__ is not self._code:
            return False
        function.__code__ = self._original.__code__
        del function.__wrapped__, function.__globals__[self._global]
        put_back(self.lifted)
        return True


def _forwarder(function: FunctionType, callee: str) -> CodeType:
    """Code that takes the parameters of `function` and hands them all to the global `callee`."""
    import inspect

    signature = inspect.signature(function)
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in signature.parameters.values()]
    arguments = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in bare)
    source = f"lambda {str(inspect.Signature(bare))[1:-1]}: {callee}({arguments})"
    code: CodeType = eval(compile(source, f"<moepatch {function.__name__}>", "eval")).__code__
    return code.replace(co_name=function.__name__)
