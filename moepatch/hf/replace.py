"""Put a fused forward in place of a recognised function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf import interception, offers, recompute
from moepatch.hf.experts import contract
from moepatch.hf.experts.stacked import BY_LOOP, Stacked
from moepatch.hf.forwards import Forward
from moepatch.hf.handover import KEYWORD
from moepatch.hf.known import KNOWN
from moepatch.hf.recognise import Recognised, is_replacement, recognise
from moepatch.patching.changes import BodyChange, ForwardChange, owner_of
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site

_MISSING = inspect.Parameter.empty


class Replaced(NamedTuple):
    """What a replacement does, for a patch that takes over its work. It is the function's `_moepatch_replaced`."""

    site: Site
    forward: Forward
    code: interception.BypassedCode
    helpers: tuple[tuple[str, Any], ...]


def replace(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    name, _, method = attribute.partition(".")
    if method == "gate":
        block = _InsideBlock(module, name)
        return Refusal("on this release it runs inside the experts patch") if block.displacer() else block
    found = recognise(module, attribute, KNOWN)
    if isinstance(found, Refusal):
        return found
    thing = getattr(module, name)
    if method:
        return ForwardChange(module, name, thing, method, lambda original: _replacement(original, found, site, 1))
    if isinstance(thing, FunctionType):
        return BodyChange(module, name, lambda original: _replacement(original, found, site, 0))
    # A function that `kernels` made into a Module has a class to itself. Unpickling needs the global to stay one.
    return ForwardChange(
        module, name, type(thing), "forward", lambda original: _replacement(original, found, site, 0, 1)
    )


def _replacement(
    original: Callable[..., Any], found: Recognised, site: Site, first: int, skip: int = 0
) -> Callable[..., Any]:
    """A plain function: `torch.compile` would see through one of wrapt's proxies and run the original.

    The fused forward gets all arguments by position, less the `skip` leading ones; its input is at index `first`.
    """
    parameters = inspect.signature(found.function).parameters
    names, defaults = tuple(parameters), tuple(parameter.default for parameter in parameters.values())
    helpers = tuple(found.helpers.items())
    if found.digest:
        fused, roots = KNOWN[found.digest].forward, [found.function, *found.helpers.values()]
    else:  # that code is never bypassed: the call is declined when it would run
        fused, roots = BY_LOOP[None], []
    code = interception.BypassedCode(site.target, *[root for root in roots if isinstance(root, FunctionType)])
    is_experts = isinstance(fused, Stacked)

    def fuse(args: tuple[Any, ...], kwargs: dict[str, Any], **extra: Any) -> Any:
        if not found.digest:
            args = (args[0], *contract.bind(args[1:], kwargs))
        elif kwargs or len(args) != len(names):
            rest = names[len(args) :]
            if len(args) > len(names) or any(key not in rest for key in kwargs):
                return None  # the original explains what is wrong with the call
            args = (*args, *[kwargs.get(key, value) for key, value in zip(rest, defaults[len(args) :], strict=True)])
            if any(value is _MISSING for value in args):
                return None
        if len(args) <= first or not isinstance(args[first], Tensor) or ops.backend_for(site, args[first]) is None:
            return None
        reason = interception.why_intercepted(code) or (interception.overridden(args[0], helpers) if helpers else None)
        noted = isinstance(args[0], torch.nn.Module) and not is_dynamo_compiling()
        if noted:
            site.fallback = None
        result = None if recompute.declines(site, reason) else fused(site, *args, **extra)
        if noted:
            site.note_call(args[0])
        return result

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs:
            handover = kwargs.pop(KEYWORD)
            result = fuse(args, kwargs, handover=handover) if site.enabled else None
            return handover.finish(result, original, args, kwargs)
        if is_experts and site.enabled and args and not kwargs:
            if (result := offers.take(args[0], args[1:])) is not None:
                return result
        result = fuse(args[skip:], kwargs) if site.enabled else None
        return original(*args, **kwargs) if result is None else result

    replacement._moepatch_replaced = Replaced(site, fused, code, helpers)  # type: ignore[attr-defined]
    return replacement


class _InsideBlock:
    """The router of a transformers 4 block: no change of its own, only a switch that the block's replacement reads."""

    def __init__(self, module: ModuleType, block: str) -> None:
        self._module, self._block = module, block

    def undo(self) -> bool:
        return True

    def displacer(self) -> str | None:
        forward = getattr(getattr(self._module, self._block, None), "forward", None)
        return None if is_replacement(forward) else owner_of(forward)
