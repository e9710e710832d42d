"""Turn recorded events into steps that allocate and launch, and decide nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from moepatch.cuda.launch import needs_tritons_dispatch
from moepatch.cuda.opaque import on_device
from moepatch.cuda.replay.launches import kernel_step
from moepatch.cuda.replay.memory import Memory, Read, Step, Tensors
from moepatch.cuda.replay.recorder import Allocation, Event, Operator, View, aten, views_in

Steps = list[tuple[Step, list[int]]]
"""Each with the slots that are freed after it."""

_EMPTY: dict[str, Any] = {kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")}
"""Inductor's, which allocate on the current device and skip the dispatcher."""
_BINDINGS: dict[Any, Any] = {
    aten.mm.default: torch.mm,
    aten.addmm_.default: Tensor.addmm_,
    aten.add.Tensor: torch.add,
}
"""These skip the boxing of arguments."""


def steps_of(events: Sequence[Event], memory: Memory, alive: set[int], staying: set[int]) -> Steps:
    """`alive` holds the slots that are filled at the start, and is kept up to date. Those `staying` are not freed."""
    slots = [[memory.place(b).slot for b in _buffers_of(event)] for event in events]
    last_use = {slot: index for index, used in enumerate(slots) for slot in used}
    steps: Steps = []
    for index, event in enumerate(events):
        if isinstance(event, Allocation):
            if slots[index][0] not in alive:
                steps.append((_allocation(memory.buffers[slots[index][0]].first, memory.device), []))
        else:
            steps.append((_operator(event, memory) if isinstance(event, Operator) else kernel_step(event, memory), []))
        alive.update(slots[index])
        if dead := [slot for slot in set(slots[index]) - staying if last_use[slot] == index]:
            steps[-1][1].extend(dead)
            alive.difference_update(dead)
    return steps


@on_device
def run(like: Tensor, steps: Steps, tensors: Tensors, addresses: list[int]) -> None:
    """`like` is any tensor on the device."""
    stream = None if needs_tritons_dispatch() else driver.active.get_current_stream(like.get_device())
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():  # the steps hold what these did
        for step, dead in steps:
            step(tensors, addresses, stream)
            for slot in dead:
                tensors[slot] = None


def slots_in(events: Sequence[Event], memory: Memory) -> set[int]:
    return {memory.place(buffer).slot for event in events for buffer in _buffers_of(event)}


def _buffers_of(event: Event) -> list[int]:
    if isinstance(event, Allocation):
        return [event.buffer]
    return [*[view.buffer for view in views_in(event)], *(event.results if isinstance(event, Operator) else ())]


def _allocation(first: View, device: torch.device) -> Step:
    slot, _, shape, strides, dtype = first
    shape, empty = tuple(shape), _EMPTY[device.type]

    def allocate(tensors: Tensors, addresses: list[int], stream: int | None) -> None:
        tensors[slot] = tensor = empty(shape, strides, dtype)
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
