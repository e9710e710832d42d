"""The switch and the counters that a patch shares with the calls passing through it."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from moepatch.errors import FallbackError, MoepatchWarning


class Site:
    """The run-time side of one patch.

    The switch and the options are plain attributes, so that `torch.compile` guards on them and compiled code
    follows `apply()` and `revert()`. There is one site per target for the life of the process: a replacement that
    someone captured obeys the same switch as the one on the class.
    """

    def __init__(self, target: str) -> None:
        self.target = target
        self.enabled = False
        self.backend = "auto"
        self.strict = False
        self.stand_in = "the original code"
        self.calls: dict[str, int] = {}
        self.fallbacks: dict[str, int] = {}
        self.on_news: Callable[[], None] = lambda: None
        """Called when a backend runs, or a reason occurs, for the first time."""

    def count_call(self, backend: str) -> None:
        self._count(self.calls, backend)

    def count_fallback(self, reason: str, *, expected: bool = False) -> None:
        """Note that a call goes to the original code. Unless `expected`, warn once, or raise when strict."""
        if self.strict and not expected:
            raise FallbackError(f"{self.target} cannot run fused: {reason}")
        if self._count(self.fallbacks, reason) and not expected:
            warnings.warn(f"moepatch: {self.target} runs {self.stand_in}: {reason}", MoepatchWarning, stacklevel=2)

    def forget(self) -> None:
        self.calls.clear()
        self.fallbacks.clear()

    def _count(self, counts: dict[str, int], key: str) -> bool:
        before = counts.get(key, 0)
        counts[key] = before + 1
        if not before:
            self.on_news()
        return not before


_sites: dict[str, Site] = {}


def site_of(target: str) -> Site:
    """Sites are found by name because only strings and numbers can cross into a `torch.library` op."""
    if target not in _sites:
        _sites[target] = Site(target)
    return _sites[target]
