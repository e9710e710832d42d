"""Turn recorded events into steps that allocate and launch, and decide nothing.

A step works on two lists, with a slot for each buffer: the tensors, and their addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.launch import launch, leading_arguments
from moepatch.cuda.replay.recorder import (
    Allocation,
    Buffer,
    Descriptor,
    Event,
    Kernel,
    Operator,
    View,
    aten,
    views_in,
)

Tensors = list[Any]
Step = Callable[[Tensors, list[int], int | None], None]
"""(tensors, addresses, stream). Without a stream, kernels go through `launch`."""
Read = Callable[[Tensors], Tensor]

_SMALL = 2**24
"""Buffers up to this many bytes share an allocation. Larger ones are each freed after their last use."""
_ALIGNMENT = 512
_STREAM = 3
"""Its place among `leading_arguments`."""
_BINDINGS: dict[Any, Any] = {
    aten.mm.default: torch.mm,
    aten.addmm_.default: Tensor.addmm_,
    aten.add.Tensor: torch.add,
}
"""These skip the boxing of arguments."""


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


def steps_of(events: Sequence[Event], memory: Memory, alive: set[int], staying: set[int]) -> list[Step]:
    """`alive` holds the slots that are filled at the start, and is kept up to date. Those `staying` are not freed."""
    slots = [[memory.place(b).slot for b in _buffers_of(event)] for event in events]
    last_use = {slot: index for index, used in enumerate(slots) for slot in used}
    steps: list[Step] = []
    for index, event in enumerate(events):
        if isinstance(event, Allocation):
            if slots[index][0] not in alive:
                steps.append(_allocation(memory.buffers[slots[index][0]].first, memory.device))
        else:
            steps.append(_operator(event, memory) if isinstance(event, Operator) else _kernel(event, memory))
        alive.update(slots[index])
        if dead := [slot for slot in set(slots[index]) - staying if last_use[slot] == index]:
            steps.append(functools.partial(_free, dead))
            alive.difference_update(dead)
    return steps


def slots_in(events: Sequence[Event], memory: Memory) -> set[int]:
    return {memory.place(buffer).slot for event in events for buffer in _buffers_of(event)}


def _buffers_of(event: Event) -> list[int]:
    if isinstance(event, Allocation):
        return [event.buffer]
    return [*[view.buffer for view in views_in(event)], *(event.results if isinstance(event, Operator) else ())]


def _free(slots: list[int], tensors: Tensors, addresses: list[int], stream: int | None) -> None:
    for slot in slots:
        tensors[slot] = None


def _allocation(first: View, device: torch.device) -> Step:
    slot, _, shape, strides, dtype = first

    def allocate(tensors: Tensors, addresses: list[int], stream: int | None) -> None:
        tensors[slot] = tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        addresses[slot] = tensor.data_ptr()

    return allocate


def _operator(event: Operator, memory: Memory) -> Step:
    function, args, kwargs, results = _BINDINGS.get(event.function, event.function), list(event.args), *event[2:4]
    positional, named = (_readers(values, memory) for values in (enumerate(args), kwargs.items()))

    def call(tensors: Tensors, addresses: list[int], stream: int | None) -> None:
        values = args.copy()
        for index, read in positional:
            values[index] = read(tensors)
        result = function(*values, **({**kwargs, **{name: read(tensors) for name, read in named}} if named else kwargs))
        for slot, tensor in zip(results, result if len(results) > 1 else (result,), strict=False):
            tensors[slot], addresses[slot] = tensor, tensor.data_ptr()

    return call


def _readers(values: Iterable[tuple[Any, Any]], memory: Memory) -> list[tuple[Any, Callable[[Tensors], Any]]]:
    """For the arguments that are tensors, or lists of them."""
    found: list[tuple[Any, Callable[[Tensors], Any]]] = []
    for key, value in values:
        if type(value) is View:
            found.append((key, memory.reader(value)))
        elif type(value) is list and value and type(value[0]) is View:
            found.append((key, functools.partial(_read_all, [memory.reader(view) for view in value])))
    return found


def _read_all(readers: list[Read], tensors: Tensors) -> list[Tensor]:
    return [read(tensors) for read in readers]


class _Address(int):
    """All that Triton's launcher needs of a descriptor's tensor."""

    data_ptr = int.__int__


def _descriptor(described: Descriptor, base: Any) -> Any:
    descriptor: Any = object.__new__(described.kind)
    descriptor.__dict__.update(described.attributes, base=base)
    return descriptor


def _kernel(event: Kernel, memory: Memory) -> Step:
    leading = () if event.compiled is None else leading_arguments(event.compiled, event.grid, 0)
    run, args = event.compiled and event.compiled.run, [*leading, *event.args]
    pointers = [(i, *memory.address(value)) for i, value in enumerate(args) if type(value) is View]
    descriptors = [(i, value, *memory.address(value.base)) for i, value in enumerate(args) if type(value) is Descriptor]

    def start(tensors: Tensors, addresses: list[int], stream: int | None) -> None:
        if stream is None:
            _with_tensors(event, memory, tensors)
            return
        values = args.copy()
        values[_STREAM] = stream
        for index, slot, offset in pointers:
            values[index] = addresses[slot] + offset
        for index, described, slot, offset in descriptors:
            values[index] = _descriptor(described, _Address(addresses[slot] + offset))
        run(*values)

    return start


def _with_tensors(event: Kernel, memory: Memory, tensors: Tensors) -> None:
    args = []
    for value in event.args:
        if type(value) is View:
            value = memory.reader(value)(tensors)
        elif type(value) is Descriptor:
            value = _descriptor(value, memory.reader(value.base)(tensors))
        args.append(value)
    launch(event.kernel, event.grid, *args, num_warps=event.warps, num_stages=event.stages)
