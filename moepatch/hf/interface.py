"""Fuse the classes under `use_experts_implementation` that have no patch of their own, such as a user's.

The decorator asks `ExpertsInterface.get_interface` for its backend on every call, so that is where they are reached.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf import handover, interception, recompute
from moepatch.hf.experts import contract
from moepatch.hf.experts.stacked import BY_LOOP
from moepatch.hf.quantized import FOR_CHECKPOINTS
from moepatch.hf.recognise import identify_eager
from moepatch.ops.modes import why_mode_intercepts
from moepatch.patching.changes import MethodChange
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site

_OWN_BACKENDS = f"the experts have backends of their own (quantised?), and are left alone. {FOR_CHECKPOINTS}"
_FORWARDS = {digest: BY_LOOP[loop] for digest, loop in contract.LOOP_OF_DIGEST.items()}
_UNKNOWN = BY_LOOP[None]


def serve_other_classes(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    name, _, method = attribute.partition(".")
    if method not in vars(getattr(module, name, object)):
        return Refusal("the module no longer defines it")

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def get_interface(self: Any, experts_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
            backend = original(self, experts_implementation, default)
            if not site.enabled or handover.has_own_patch(default):
                return backend
            reason = None if self is module.ALL_EXPERTS_FUNCTIONS else _OWN_BACKENDS
            return functools.partial(_forward, site, reason, default, backend)

        return get_interface

    return MethodChange(module, name, getattr(module, name), method, wrap)


def _forward(site: Site, reason: str | None, eager: Any, backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    received, result = kwargs.pop(handover.KEYWORD, None), None
    values = contract.bind(args, kwargs)
    if values and isinstance(values[0], Tensor) and ops.backend_for(site, values[0]) is not None:
        digest, key = identify_eager(eager)
        reason = reason or why_mode_intercepts()
        if digest in _FORWARDS:
            reason = reason or interception.code_of(key).why_replaced()
        noted = not is_dynamo_compiling()
        if noted:
            site.fallback = None
        if not recompute.declines(site, reason):
            result = _FORWARDS.get(digest, _UNKNOWN)(site, module, *values, handover=received)
        if noted:
            site.note_call(module)
    if received is not None:
        return received.finish(result, backend, (module, *args), kwargs)
    return backend(module, *args, **kwargs) if result is None else result
