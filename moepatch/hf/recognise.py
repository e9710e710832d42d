"""Make sure that a target is code we know, and that nobody else has patched it, before replacing it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Container
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from moepatch.hf import interception
from moepatch.hf.families import NEWEST_TESTED
from moepatch.patching.bodies import is_redirected
from moepatch.patching.changes import owner_of
from moepatch.patching.fingerprint import Fingerprint, definitions, digest_of, fingerprint
from moepatch.patching.gates import Refusal
from moepatch.patching.wrapping import wrapt

_UPGRADE = f"Upgrade moepatch, or use transformers {NEWEST_TESTED} or older. A function you edited stays as it is."
_TAKEN = "Turn the other library's patch off, or pass disable= for this group to keep it without this message."
_UNKNOWN = Refusal("its code is not one that moepatch knows", _UPGRADE)
BACKENDS = "transformers.integrations.moe"
_DECORATORS = ("transformers.integrations.", "transformers.utils.", "kernels.", "contextlib")


class Recognised(NamedTuple):
    digest: str
    """Empty for a class under `use_experts_implementation` whose eager code is not known."""
    function: FunctionType
    """The function as written, without its decorators."""
    helpers: dict[str, Any]
    """Methods whose work the fused forward also takes over, so that a subclass overriding one must not be fused."""


def recognise(module: ModuleType, attribute: str, digests: Container[str]) -> Recognised | Refusal:
    name, _, method = attribute.partition(".")
    thing = getattr(module, name, None)
    if thing is None or (method and not hasattr(thing, method)):
        return Refusal("the module no longer defines it", _UPGRADE)
    home = sys.modules.get(thing.__module__) if method else module
    if method and (home is None or thing.__name__ != name or not _may_define(home, module)):
        return Refusal(f"{thing.__module__} has already replaced it", _TAKEN)
    assert home is not None
    known = _among(digests, home, attribute)
    if known is _UNKNOWN and method == "forward" and follows_contract(thing):
        eager = as_written(home, attribute)
        return eager if isinstance(eager, Refusal) else Recognised("", eager, {})
    if isinstance(known, Refusal):
        return known
    function, digest, methods = known
    return Recognised(digest, function, {helper: getattr(thing, helper) for helper in methods})


def recognise_method(module: ModuleType, attribute: str, digests: Container[str]) -> dict[str, Any] | Refusal:
    """For a method of another library. Returns the methods that it calls, by name."""
    name, _, method = attribute.partition(".")
    kind: Any = getattr(module, name, None)
    if not hasattr(kind, method):
        return Refusal("the module no longer defines it", _UPGRADE)
    known = _among(digests, module, attribute)
    return known if isinstance(known, Refusal) else {helper: getattr(kind, helper) for helper in known[2]}


@torch.compiler.assume_constant_result
def identify(function: Any) -> tuple[str, str]:
    """For a function that is met only during a call: its fingerprint, and the key of its `BypassedCode`.

    The fingerprint covers no helpers. It is empty for anything but a plain function with its source at hand.
    """
    return _identify(function) if type(function) is FunctionType else ("", "")


@torch.compiler.assume_constant_result
def identify_eager(forward: Any) -> tuple[str, str]:
    """`identify`, past moepatch's patch and `use_experts_implementation`, which a subclass may apply a second time."""
    while is_replacement(forward) or owner_of(forward) == BACKENDS:
        forward = forward.__wrapped__
    return identify(forward)


@functools.cache
def _identify(function: FunctionType) -> tuple[str, str]:
    return digest_of(function), interception.register(function)


def follows_contract(kind: Any) -> bool:
    """Whether the class's `forward` is that of `use_experts_implementation`, with transformers' own backends."""
    forward = stock_code(kind.forward)
    if owner_of(forward) != BACKENDS:
        return False
    interface = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return interface is None or interface is sys.modules[BACKENDS].ALL_EXPERTS_FUNCTIONS


def stock_code(function: Any) -> Any:
    """The function as it was before moepatch replaced it, if it has."""
    while is_replacement(function):
        function = function.__wrapped__
    return function


def is_replacement(function: object) -> bool:
    """An original that leads to its replacement counts too. Either has the stock code as its `__wrapped__`."""
    return owner_of(function) in interception.REPLACERS or is_redirected(function)


def function_inside(thing: Any) -> Any:
    """The `kernels` package turns a function into a Module whose class closes over it. `None` for anything else."""
    if not hasattr(thing, "kernel_layer_name") or isinstance(thing, FunctionType | type):
        return None
    forward = inspect.unwrap(type(thing).forward, stop=lambda function: owner_of(function).startswith("kernels."))
    return inspect.getclosurevars(forward).nonlocals.get("func", forward)


def _may_define(home: ModuleType, module: ModuleType) -> bool:
    """One family may import another's class."""
    return home is module or home.__name__.startswith("transformers.models.")


def _among(digests: Container[str], home: ModuleType, attribute: str) -> tuple[FunctionType, str, list[str]] | Refusal:
    """The function as written, its fingerprint, and the names of the methods that the fingerprint also covers."""
    function = as_written(home, attribute)
    if isinstance(function, Refusal):
        return function
    try:
        found = _fingerprint(inspect.getsource(home), attribute)
    except (OSError, TypeError):
        return Refusal("its source is not available to check", "Install the package with its .py files.")
    if found is None or found.digest not in digests:
        return _UNKNOWN
    for helper in found.covers[1:]:
        if isinstance(refusal := as_written(home, helper), Refusal):
            return Refusal(f"it calls {helper}, and {refusal.reason}", refusal.remedy)
    return function, found.digest, [helper.partition(".")[2] for helper in found.covers[1:] if "." in helper]


def as_written(home: ModuleType, attribute: str, *wrappers_allowed: str) -> FunctionType | Refusal:
    """The live function, under transformers' own decorators, provided that it is the one in `home`'s source.

    `wrappers_allowed` names more modules whose wrappers the caller leaves in place.
    """
    live: Any = wrapt.resolve_path(home, attribute)[2]
    if isinstance(live, staticmethod):
        live = live.__func__
    if inner := function_inside(live):
        forward = type(live).forward
        if not owner_of(forward).startswith("kernels."):
            return Refusal(f"{owner_of(forward)} has already replaced it", _TAKEN)
        live = inner
    *wrappers, function = wrapt.wrapper_chain(live)
    # Some routers choose their experts in this method, under `torch.no_grad`. Ids have no gradient anyway.
    decorators = (*_DECORATORS, "torch.utils._contextlib") if attribute.endswith(".get_topk_indices") else _DECORATORS
    for wrapper in wrappers:
        if not owner_of(wrapper).startswith((*decorators, *wrappers_allowed)):
            return Refusal(f"{owner_of(wrapper)} has already wrapped it", _TAKEN)
    if type(function) is not FunctionType or function.__globals__ is not vars(home):
        return Refusal(f"{owner_of(function)} has already replaced it", _TAKEN)
    if function.__qualname__ != attribute or function.__code__.co_filename != getattr(home, "__file__", None):
        return Refusal("it is not the function in the module's source", _UPGRADE)
    return function


@functools.lru_cache(maxsize=2048)
def _fingerprint(source: str, attribute: str) -> Fingerprint | None:
    """Kept, so that applying again after a revert parses nothing."""
    defined = definitions(source)
    return fingerprint(defined, attribute) if attribute in defined else None
