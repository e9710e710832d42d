"""All that moepatch holds for the process, and the runtime record that follows it."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from moepatch.patching import records
from moepatch.patching.manifest import Manifest
from moepatch.patching.status import Sharded, Status, Unreached

PARALLEL = "_moepatch_parallel"
"""The attribute of an expert-parallel module that holds its forward."""


class ParallelForward(Protocol):
    def describe(self, name: str | None = None) -> Sharded: ...


def publish() -> None:
    with manifest.lock:
        idle = manifest.options is None and not parallel
        records.publish(None if idle else status(unreached or None, sharded())._report())


def status(left_out: list[Unreached] | None, parallel_modules: list[Sharded]) -> Status:
    return Status(manifest.options, manifest.statuses(), left_out, parallel_modules)


def sharded(model: Any = None) -> list[Sharded]:
    """The expert-parallel modules of one model, or of all that are alive."""
    if model is None:
        return [forward.describe() for forward in list(parallel)]
    return [vars(m)[PARALLEL].describe(name) for name, m in model.named_modules() if PARALLEL in vars(m)]


manifest = Manifest([], on_news=publish)
"""`moepatch.api` adds the built-in patches as it is imported."""
attached: weakref.WeakSet[Any] = weakref.WeakSet()
"""The models given to `attach`."""
unreached: list[Unreached] = []
"""Of the last model that `status` was asked about, for `moepatch doctor --pid`."""
parallel: weakref.WeakKeyDictionary[ParallelForward, None] = weakref.WeakKeyDictionary()
"""In order of creation."""
