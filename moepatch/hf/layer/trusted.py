"""Whether the code of a part does nothing but call operators and moepatch's ops, and whether it is still the same.

A replay runs none of that code. So it must be transformers', PyTorch's, PEFT's or moepatch's, as they wrote it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from moepatch.hf import handover, interception
from moepatch.hf.layer.blueprint import CONTAINERS
from moepatch.hf.quantized import bnb
from moepatch.hf.recognise import BACKENDS, function_inside, is_replacement
from moepatch.patching import state
from moepatch.patching.changes import owner_of
from moepatch.patching.rehearsal import NotReplayableError
from moepatch.patching.wrapping import wrapt

_MODELS = ("transformers.models.", "transformers.activations.")
_HOMES = (*_MODELS, "torch.nn.modules.", "peft.tuners.lora.layer.", "peft.tuners.lora.bnb.")
_DECORATORS = ("transformers.utils.", "transformers.integrations.", "kernels.", "torch.utils._contextlib.")


class Source(NamedTuple):
    """Statements from a `forward`, as a function."""

    function: Any
    globals: tuple[str, ...]


def check_code(types: Iterable[type], sources: Iterable[Source]) -> None:
    """Raises unless the sources and the classes' methods can be skipped.

    Call it in a rehearsal, which then lists the names that all of them look up.
    """
    if reason := interception.LINEAR.why_replaced():  # for `Module.__call__`
        raise NotReplayableError(reason)
    for statements, names in sources:
        called = {name: value for name in names if callable(value := statements.__globals__.get(name))}
        if reason := _code_of(statements, *called).why_replaced():
            raise NotReplayableError(reason)
        for name, function in called.items():
            if _is_hooked(function):
                raise NotReplayableError(f"{name} has a hook or a forward of its own")
            _check_function(type(function).forward if function_inside(function) else function)
    for kind in set(types).difference(CONTAINERS):
        if bnb.is_linear(kind):  # a step reads its weight. If it is called, its operator ends the rehearsal
            if reason := bnb.why_linears_must_run(kind):
                raise NotReplayableError(reason)
            continue
        if not f"{kind.__module__}.".startswith(_HOMES):
            raise NotReplayableError(f"it has a {kind.__name__} from {kind.__module__}")
        if kind.__call__ is not nn.Module.__call__:
            raise NotReplayableError(f"{kind.__name__} has a __call__ of its own")
        for function in _methods_of(kind):
            _check_function(function)


def check_experts(modules: Iterable[Any]) -> None:
    """transformers' other backends may launch kernels that a recording would miss."""
    if any("is_transposed" in vars(module) and handover.why_not_received(module) for module in modules):
        raise NotReplayableError("its experts are not patched")


def _methods_of(kind: Any) -> Iterator[Any]:
    """Of PEFT's classes only `forward` counts: the lora group checks what it bypasses."""
    if kind.__module__.startswith("peft.") and not is_replacement(kind.forward):
        raise NotReplayableError("it has a wrapper that the lora group has not patched")
    yield kind.forward
    if f"{kind.__module__}.".startswith(_MODELS):
        for name, value in vars(kind).items():
            inherited = name.startswith("__") or hasattr(nn.Module, name)
            if callable(value) and not inherited and not owner_of(value).startswith("kernels."):
                yield getattr(value, "__func__", value)


def _check_function(function: Any) -> None:
    """Under moepatch's replacement the original runs only after a fallback, which ends a rehearsal."""
    if is_replacement(function):
        return
    *wrappers, inner = wrapt.wrapper_chain(function)
    for owner in map(owner_of, wrappers):
        if not f"{owner}.".startswith(_DECORATORS):
            raise NotReplayableError(f"{owner} has wrapped a function that it calls")
    home = owner_of(inner)
    if type(inner) is not FunctionType or not f"{home}.".startswith((*_HOMES, f"{BACKENDS}.")):
        raise NotReplayableError(f"{home} has replaced a function that it calls")
    if inner.__code__.co_filename != getattr(sys.modules.get(home), "__file__", None):
        raise NotReplayableError(f"it calls code from {inner.__code__.co_filename}")
    if reason := _code_of(inner).why_replaced():
        raise NotReplayableError(reason)


@functools.lru_cache(maxsize=1024)
def _code_of(function: FunctionType, *leaving: str) -> interception.BypassedCode:
    return interception.BypassedCode("a replay", function, leaving=leaving)


class SameCode:
    """Whether the classes, the names that their code looks up, and moepatch's options are all as they are now."""

    def __init__(self, types: Iterable[type], sources: Iterable[Source], codes: Iterable[Any]) -> None:
        classes = {base for kind in set(types) - set(CONTAINERS) for base in kind.__mro__} - set(nn.Module.__mro__)
        places = [(function.__globals__, name) for function, names in sources for name in names]
        self._globals = [(space, name, space.get(name), _is_hooked(space.get(name))) for space, name in places]
        classes |= {type(value) for _, _, value, _ in self._globals if isinstance(value, nn.Module)}
        self._classes = [vars(kind) for kind in classes]
        self._copies = [dict(attributes) for attributes in self._classes]
        self._names, self._options = interception.Unchanged(codes), state.manifest.options

    def holds(self) -> bool:
        if state.manifest.options is not self._options or self._classes != self._copies:
            return False
        for space, name, value, hooked in self._globals:
            if space.get(name) is not value or _is_hooked(value) != hooked:
                return False
        return self._names.holds()


def _is_hooked(function: Any) -> bool:
    """The `kernels` package makes Modules of some functions."""
    return isinstance(function, nn.Module) and interception.is_intercepted(function, function.__dict__)
