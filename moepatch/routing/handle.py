"""What attaching a tool returns."""

from __future__ import annotations

import functools
from types import TracebackType
from typing import TypeVar

from moepatch.routing import hooks
from moepatch.routing.tools import Tool
from moepatch.routing.towers import Tower

_Handle = TypeVar("_Handle", bound="Handle")


class Handle:
    """Active from its creation until `remove()`, or the end of a `with` block."""

    def __init__(self) -> None:
        self._undo: list[hooks.Undo] = []

    def _attach(self, tower: Tower, tool: Tool) -> None:
        tower.add(tool)
        self._undo.append(functools.partial(tower.discard, tool))

    def remove(self) -> None:
        """Take the tool off the model. A backward that is still to come runs as its forward did."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self: _Handle) -> _Handle:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.remove()
