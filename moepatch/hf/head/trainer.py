"""TRL's trainers keep their logits. Some releases fuse the head themselves; the others pass labels, and then read the
logits for their metrics or their own loss. Those all train through `Trainer.training_step`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch.patching.changes import MethodChange
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site


def _watch_for_trl(module: ModuleType, attribute: str, site: Site) -> Change:
    from moepatch.hf.head.checks import logits_needed

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
            theirs = next((kind for kind in type(self).__mro__ if kind.__module__.startswith("trl.")), None)
            if theirs is None or not site.enabled:
                return original(self, *args, **kwargs)
            reason = f"TRL's {theirs.__name__} runs the head itself or reads the logits"
            site.count_fallback(reason, expected=True)
            with logits_needed(reason):
                return original(self, *args, **kwargs)

        return training_step

    name, _, method = attribute.partition(".")
    return MethodChange(module, name, getattr(module, name), method, wrap)


PATCHES = PatchSet((), (Patch("loss", "transformers.trainer", "Trainer.training_step", _watch_for_trl),))
