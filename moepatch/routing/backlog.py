"""A launch for each layer would cost a small step over 1%, so the tools tally consecutive layers together."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from moepatch.routing import selective
from moepatch.routing.tools import Forward

_MOST_VALUES = 2**20
"""As int64 they take 8 MiB."""


class Backlog:
    """Tensors that wait for `tally(forward, first place, stacked tensors)`, a method of the backlog's owner."""

    def __init__(self, tally: Callable[[Forward, int, Tensor], None]) -> None:
        self._tally = weakref.WeakMethod(tally)  # or the owner's memory would wait for the garbage collector
        self._forward: Forward | None = None
        self._first = self._next = self._size = 0
        self._layout: tuple[torch.Size, torch.device] | None = None
        self._waiting: list[Tensor] = []

    def add(self, forward: Forward, place: int, value: Tensor) -> None:
        layout = value.shape, value.device
        if forward is not self._forward or place != self._next or layout != self._layout:
            self.flush()
            self._forward, self._first, self._layout, self._size = forward, place, layout, value.numel()
        self._waiting.append(value)
        self._next = place + 1
        if (self._next - self._first) * self._size >= _MOST_VALUES:
            self.flush()

    @selective.unseen
    def flush(self) -> None:
        forward, waiting, self._forward, self._waiting = self._forward, self._waiting, None, []
        if forward is not None and (tally := self._tally()) is not None:
            tally(forward, self._first, torch.stack(waiting))


class Tallies(dict[torch.device, Tensor]):
    """int64 zeros of one shape, on each device where they are first used."""

    def __init__(self, *shape: int) -> None:
        self._shape = shape

    def __missing__(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # it will be added to outside that mode too
            self[device] = torch.zeros(self._shape, dtype=torch.int64, device=device)
        return self[device]

    def total(self) -> Tensor:
        """On the CPU. This waits for the device."""
        return sum((tally.cpu() for tally in self.values()), torch.zeros(self._shape, dtype=torch.int64, device="cpu"))
