"""Replace what a function does, and keep the function object. That also reaches whoever holds a reference to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any


class _Bodies(dict[str, Callable[..., Any]]):
    def __missing__(self, key: str) -> Callable[..., Any]:
        """dill and cloudpickle copy a redirected method's code into other processes, where nothing may be patched."""
        import pkgutil

        return pkgutil.resolve_name(key.rstrip("+"))


BODIES = _Bodies()
"""What each redirected function calls. An entry is never deleted, because another thread may be about to read it."""
_IMPORTED_AS = "_moepatch_bodies"
_keys_in_use: set[str] = set()


class Redirection:
    """Sends the calls of `function` to `factory(copy)`, where the copy runs the code that `function` had.

    `key` is the function's dotted name. Its signature stays, because `torch.compile` remembers that for each function.
    """

    def __init__(self, function: FunctionType, key: str, factory: Callable[[Any], Any]) -> None:
        while key in _keys_in_use:  # an earlier change that is buried under someone else's
            key += "+"
        self.function, self._key = function, key
        self._copy, self._code = (
            _copy_of(function),
            _forwarder(function.__code__, key).replace(co_name=function.__name__),
        )
        self.replacement = BODIES[key] = factory(self._copy)
        _keys_in_use.add(key)
        vars(function)["__wrapped__"] = self._copy
        function.__code__ = self._code

    def undo(self) -> bool:
        """`False`, changing nothing, if someone has replaced the function's code again."""
        if self.function.__code__ is not self._code:
            return self.function.__code__ is self._copy.__code__
        self.function.__code__, BODIES[self._key] = self._copy.__code__, self._copy
        _keys_in_use.remove(self._key)
        if "__wrapped__" in vars(self._copy):
            vars(self.function)["__wrapped__"] = vars(self._copy)["__wrapped__"]
        else:
            del vars(self.function)["__wrapped__"]
        return True


def is_redirected(function: object) -> bool:
    return type(function) is FunctionType and _IMPORTED_AS in function.__code__.co_varnames


def _copy_of(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, None, function.__closure__)
    for name in ("__defaults__", "__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


@functools.lru_cache(maxsize=2048)
def _forwarder(original: CodeType, key: str) -> CodeType:
    """Code that takes the parameters of `original` and hands them all to `BODIES[key]`.

    Python accepts new code for a function only if it has as many free variables as the old, so it names them all.
    """
    import inspect

    signature = inspect.signature(FunctionType(original, {}, closure=tuple(CellType() for _ in original.co_freevars)))
    parameters = signature.parameters.values()
    arguments = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters)
    free = ", ".join(original.co_freevars)
    source = f"""
def outer({free}):
    def forwarder{signature}:
        from {__name__} import BODIES as {_IMPORTED_AS}
        return {_IMPORTED_AS}[{key!r}]({arguments})
        [{free}]
    return forwarder
"""
    defined: dict[str, Any] = {}
    exec(compile(source, f"<moepatch {original.co_name}>", "exec", dont_inherit=True), defined)
    code: CodeType = defined["outer"](*original.co_freevars).__code__
    return code
