"""A run of some patched code that is only there to be recorded. It counts nothing, and lists what a real one would."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class NotReplayableError(Exception):
    """Ends a rehearsal. Its text is the reason, which users read in `status()`."""


class Rehearsal:
    def __init__(self) -> None:
        self.calls: list[tuple[Any, str]] = []
        """Each a site and a backend."""
        self.fallbacks: list[tuple[Any, str]] = []
        """Each a site and a reason."""
        self.notes: list[tuple[Any, Any, Any]] = []
        """Each a site, a module, and the fallback that the module met."""
        self.bypassed: set[Any] = set()
        """The `BypassedCode` that was checked."""
        self.may_fall_back: tuple[Any, ...] = ()
        """The sites whose fallbacks do not end the rehearsal."""
        self.stops_early = False
        """Whether the recording is for a checkpoint that ends its recomputation as the last tensor is saved."""


class _Thread(threading.local):
    rehearsal: Rehearsal | None = None


thread = _Thread()


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    thread.rehearsal = rehearsal = Rehearsal()
    try:
        yield rehearsal
    finally:
        thread.rehearsal = None
