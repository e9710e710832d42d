"""Experts that moepatch cannot fuse. Their patch runs them unchanged, and says so the first time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf.quantized import FOR_CHECKPOINTS
from moepatch.patching.changes import MethodChange, owner_of
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site, has_site


class Unfused(MethodChange):
    def __init__(self, module: ModuleType, name: str, site: Site, reason: str) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
                tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
                if site.enabled and tensors and ops.backend_for(site, tensors[0]) is not None:
                    ops.decline(site, reason)
                return original(self, *args, **kwargs)

            return forward

        super().__init__(module, name, getattr(module, name), "forward", wrap)
        self.why_skipped = reason

    def displacer(self) -> str | None:
        """Whoever patches over it takes nothing away."""
        return None if getattr(self._module, self._name, None) is self.owner else super().displacer()


def warn_when_called(module: ModuleType, attribute: str, site: Site, *, quantised: bool) -> Change | Refusal:
    name = attribute.partition(".")[0]
    forward = getattr(getattr(module, name, None), "__dict__", {}).get("forward")
    if not isinstance(forward, FunctionType) or not owner_of(forward).startswith((module.__name__, "transformers.")):
        return Refusal(f"{owner_of(forward)} has already replaced it")
    parents = getattr(module, name).__mro__[1:]
    if "super" in forward.__code__.co_names and any(has_site(f"{p.__module__}.{p.__name__}.forward") for p in parents):
        return Refusal("it calls its parent's forward, which has a patch of its own")
    if quantised:
        return Unfused(module, name, site, f"the experts are quantised, and are left alone. {FOR_CHECKPOINTS}")
    return Unfused(module, name, site, "its code is not one that moepatch knows")
