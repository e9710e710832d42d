"""Where a recording's buffers lie while it is replayed.

A replay works on two lists, with a slot for each buffer: the tensors, and their addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.replay.recorder import Buffer, View

Tensors = list[Any]
Step = Callable[[Tensors, list[int], int | None], None]
"""(tensors, addresses, stream). Without a stream, kernels go through `launch`."""
Read = Callable[[Tensors], Tensor]

_SMALL = 2**24
"""Buffers up to this many bytes share an allocation. Larger ones are each freed after their last use."""
_ALIGNMENT = 512


class Place(NamedTuple):
    slot: int
    offset: int
    """In bytes."""


class Memory:
    """Where each buffer lies. Its slot is its number, unless it lies in a shared allocation or in another buffer."""

    def __init__(self, buffers: list[Buffer], device: torch.device) -> None:
        self.buffers, self.device = buffers, device
        self._places: dict[int, Place] = {}

    def place(self, buffer: int) -> Place:
        return self._places.get(buffer) or Place(buffer, 0)

    def alias(self, buffer: int, original: int) -> None:
        self._places[buffer] = self.place(original)

    def share(self, buffers: Iterable[int]) -> None:
        """Have those that are small lie in one allocation."""
        small, slot, size = [b for b in buffers if self.buffers[b].size <= _SMALL], len(self.buffers), 0
        if len(small) < 2:
            return
        moved = {}
        for buffer in small:
            moved[buffer] = Place(slot, size)
            size += (self.buffers[buffer].size // _ALIGNMENT + 1) * _ALIGNMENT
        self._places = {b: moved.get(place.slot, place) for b, place in self._places.items()} | moved
        self.buffers.append(Buffer(View(slot, 0, (size,), (1,), torch.uint8), size))

    def address(self, view: View) -> Place:
        slot, offset = self.place(view.buffer)
        return Place(slot, offset + view.offset * view.dtype.itemsize)

    def is_whole(self, view: View) -> bool:
        """Whether it is the very tensor in its slot."""
        slot, offset = self.address(view)
        return not offset and view[2:] == self.buffers[slot].first[2:]

    def reader(self, view: View) -> Read:
        (slot, offset), (_, _, shape, strides, dtype) = self.address(view), view
        if self.is_whole(view):
            return lambda tensors: tensors[slot]
        if dtype != self.buffers[slot].first.dtype:
            return lambda tensors: tensors[slot].view(dtype).as_strided(shape, strides, offset // dtype.itemsize)
        if not offset:
            return lambda tensors: tensors[slot].as_strided(shape, strides)
        return lambda tensors: tensors[slot].as_strided(shape, strides, tensors[slot].storage_offset() + view.offset)
