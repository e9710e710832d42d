"""The switch and the counters that a patch shares with the calls passing through it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

from moepatch.errors import FallbackError, MoepatchWarning
from moepatch.patching.rehearsal import NotReplayableError, thread

Restore = Callable[[], AbstractContextManager[None]]


class Fallback(NamedTuple):
    reason: str
    expected: bool


class LastCall(NamedTuple):
    """How one module fared when it last reached the patch."""

    forward: int
    """Identifies the module's `forward` at the time. With another one, this record says nothing."""
    fallback: Fallback | None
    reference: weakref.ref[object]


class Site:
    """The run-time side of one patch.

    The switch and the options are plain attributes, so that `torch.compile` guards on them and compiled code
    follows `apply()` and `revert()`. There is one site per target for the life of the process: a replacement that
    someone captured obeys the same switch as the one on the class.
    """

    listener: ClassVar[Callable[[Site, bool, str], None] | None] = None
    """Hears of each call at any site: whether it ran fused, and its backend or its reason. `moepatch run` sets it."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.enabled = False
        self.wanted = False
        """Its group is on, whether or not the patch could be made."""
        self.backend = "auto"
        self.strict = False
        self.optional = False
        """Ordinary programs go without it, so every fallback is an expected one."""
        self.stand_in = "the original code"
        self.calls: dict[str, int] = {}
        self.fallbacks: dict[str, int] = {}
        self.on_news: Callable[[], None] = lambda: None
        """Called when a backend runs, or a reason occurs, for the first time."""
        self.snapshot: Callable[[], Restore] = lambda: nullcontext
        """Gives a way to have all patches as they are now, later on."""
        self.fallback: Fallback | None = None
        """That of the call under way, which the caller resets."""
        self._last_calls: dict[int, LastCall] = {}

    def count_call(self, backend: str) -> None:
        if thread.rehearsal is None:
            self._count(self.calls, backend)
        else:
            thread.rehearsal.calls.append((self, backend))

    def count_fallback(self, reason: str, *, expected: bool = False, stand_in: str | None = None) -> None:
        """Note that a call goes to the original code. Unless `expected`, warn once, or raise when strict."""
        expected = expected or self.optional
        self.fallback = Fallback(reason, expected)
        if (rehearsal := thread.rehearsal) is not None:
            if self not in rehearsal.may_fall_back:
                raise NotReplayableError(f"{self.target} does not run fused")
            rehearsal.fallbacks.append((self, reason))
            return
        if self.strict and not expected:
            raise FallbackError(f"{self.target} cannot run fused: {reason}")
        if self._count(self.fallbacks, reason) and not expected:
            message = f"moepatch: {self.target} runs {stand_in or self.stand_in}: {reason}"
            warnings.warn(message, MoepatchWarning, stacklevel=2)

    def note_call(self, module: object) -> None:
        """Remember the outcome of the call that has just ended. Modules go by identity: not all can be hashed."""
        if thread.rehearsal is not None:
            thread.rehearsal.notes.append((self, module, self.fallback))
            return
        key = id(module)
        last = self._last_calls.get(key)
        if last is None or last.fallback != self.fallback or last.forward != _forward_of(module):
            reference = weakref.ref(module, lambda _: self._last_calls.pop(key, None))
            self._last_calls[key] = LastCall(_forward_of(module), self.fallback, reference)

    def last_call(self, module: object) -> LastCall | None:
        last = self._last_calls.get(id(module))
        return last if last is not None and last.forward == _forward_of(module) else None

    def forget(self) -> None:
        self.strict = False
        self._last_calls.clear()
        self.calls.clear()
        self.fallbacks.clear()

    def _count(self, counts: dict[str, int], key: str) -> bool:
        before = counts.get(key, 0)
        counts[key] = before + 1
        if Site.listener:
            Site.listener(self, counts is self.calls, key)
        if not before:
            self.on_news()
        return not before


def _forward_of(module: object) -> int:
    return id(module.__dict__.get("forward") or getattr(type(module), "forward", None))


_sites: dict[str, Site] = {}


def site_of(target: str) -> Site:
    """Sites are found by name because only strings and numbers can cross into a `torch.library` op."""
    if target not in _sites:
        _sites[target] = Site(target)
    return _sites[target]


def has_site(target: str) -> bool:
    return target in _sites
