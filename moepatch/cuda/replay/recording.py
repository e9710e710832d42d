"""Record a function of tensors with its backward, and run either pass on other tensors that are laid out alike."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.limits import device_problem
from moepatch.cuda.opaque import on_device
from moepatch.cuda.replay.memory import Memory, Read, Tensors
from moepatch.cuda.replay.program import run, slots_in, steps_of
from moepatch.cuda.replay.recorder import Allocation, Event, Operator, Recorder, View, aten, views_in
from moepatch.patching.rehearsal import NotReplayableError

Function = Callable[[list[Tensor]], list[Tensor]]
"""Its results are distinct tensors, and none of them is one of its arguments."""


class Frame(NamedTuple):
    """A pass under way."""

    tensors: Tensors
    addresses: list[int]


class _Passes(NamedTuple):
    """What was recorded. A forward's `rest` comes after it has saved its last tensor."""

    start: list[Event]
    rest: list[Event]
    backward: list[Event]
    results: list[View]
    incoming: dict[int, View]
    """By the index of each result that needs a gradient."""
    grads: dict[int, View]
    """By the index of each argument that gets one."""


class Recording:
    """It holds no tensor. The arguments' buffers come first, so the slot of an argument is its index."""

    def __init__(self, function: Function, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        if reason := device_problem(device.type, device.index):
            raise NotReplayableError(reason)
        recorder = Recorder(device)
        passes = _record(tensors[0], recorder, function, tensors)
        memory, given = Memory(recorder.buffers, recorder.device), set(range(len(tensors)))
        start, rest, backward = _without_needless_copies(passes, memory, recorder.given)
        self.is_random, self.differentiated = recorder.is_random, list(passes.grads)
        self.has_grad = [index in passes.incoming for index in range(len(passes.results))]
        floats = [index for index, view in enumerate(passes.results) if view.dtype.is_floating_point]
        self.floats_without_grad = [index for index in floats if not self.has_grad[index]]

        used_later = slots_in(backward, memory) | {memory.place(view.buffer).slot for view in passes.grads.values()}
        _share_allocations(passes, (start + rest, backward), used_later, memory)
        results, grads = ({memory.place(v.buffer).slot for v in vs} for vs in (passes.results, passes.grads.values()))
        kept = (slots_in(backward, memory) | grads) & (given | slots_in(start + rest, memory))
        if not kept <= given | slots_in(start, memory):
            raise NotReplayableError("its backward reads a tensor that it did not save")

        alive = set(given)
        self._start = steps_of(start, memory, alive, kept | results | slots_in(rest, memory))
        self._rest = steps_of(rest, memory, alive, results)
        self._forward = self._start + self._rest
        self._backward = steps_of(backward, memory, kept | {view.buffer for view in passes.incoming.values()}, grads)
        self._kept, self._incoming = sorted(kept), passes.incoming
        self._results = [_result_reader(view, memory) for view in passes.results]
        self._grads = [_result_reader(view, memory) for view in passes.grads.values()]
        self._slots = len(memory.buffers)

    def start(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> Frame:
        """The forward, as far as a backward needs it."""
        spare = self._slots - len(tensors)
        frame = Frame([*tensors, *[None] * spare], [*addresses, *[0] * spare])
        run(tensors[0], self._start, *frame)
        return frame

    def kept(self, frame: Frame) -> list[Tensor]:
        """What the backward needs, after `start`."""
        return [frame.tensors[slot] for slot in self._kept]

    def forward(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> list[Tensor]:
        """Both `start` and `finish`, for a call that keeps nothing."""
        spare = self._slots - len(tensors)
        slots = [*tensors, *[None] * spare]
        run(tensors[0], self._forward, slots, [*addresses, *[0] * spare])
        return [read(slots) for read in self._results]

    def finish(self, frame: Frame, like: Tensor) -> list[Tensor]:
        """`like` is any tensor on the device."""
        if self._rest:
            run(like, self._rest, *frame)
        return [read(frame.tensors) for read in self._results]

    def has_moved(self, kept: Sequence[Tensor], addresses: Sequence[int]) -> bool:
        """Whether an argument that the backward reads is no longer at the address that the forward had for it."""
        count = len(addresses)
        return any(t.data_ptr() != addresses[slot] for slot, t in zip(self._kept, kept, strict=True) if slot < count)

    def backward(self, kept: list[Tensor], grads: Sequence[Any], like: Tensor) -> list[Tensor]:
        """Those of the `differentiated` arguments. It empties `kept`, so each tensor is freed after its last use."""
        tensors, addresses = Frame([None] * self._slots, [0] * self._slots)
        for slot, tensor in zip(self._kept, kept, strict=True):
            tensors[slot], addresses[slot] = tensor, tensor.data_ptr()
        kept.clear()
        for index, view in self._incoming.items():
            tensors[view.buffer] = tensor = _laid_out(grads[index], view)
            addresses[view.buffer] = tensor.data_ptr()
        run(like, self._backward, tensors, addresses)
        return [read(tensors) for read in self._grads]


def _laid_out(grad: Tensor, view: View) -> Tensor:
    """The gradient with the strides and the alignment that were recorded."""
    if grad.data_ptr() % 16 == 0:
        if grad.stride() == view.strides:
            return grad
        if all(size == 1 or a == b for size, a, b in zip(view.shape, grad.stride(), view.strides, strict=True)):
            return grad.as_strided(view.shape, view.strides)
    return grad.new_empty_strided(view.shape, view.strides).copy_(grad)


def _result_reader(view: View, memory: Memory) -> Read:
    """Autograd lets nobody write to a view that a custom function returns."""
    read = memory.reader(view)
    return read if memory.is_whole(view) else lambda tensors: read(tensors).detach()


@on_device
def _record(like: Tensor, recorder: Recorder, function: Function, tensors: Sequence[Tensor]) -> _Passes:
    saved_after = [0]

    def note_saving(tensor: Tensor) -> Tensor:
        saved_after[0] = len(recorder.events)
        return tensor.detach() if tensor.requires_grad else tensor

    with _as_in_training(), torch.autograd.graph.saved_tensors_hooks(note_saving, lambda tensor: tensor):
        arguments = [_stand_in(tensor) for tensor in tensors]
        for argument in arguments:
            recorder.give(argument)
        with recorder:
            results = function(arguments)
        views, forward = [recorder.read(result) for result in results], recorder.events
        cut, recorder.events = saved_after[0] or len(forward), []
        if len({view.buffer for view in views} - recorder.given) < len(views):
            raise NotReplayableError("a result shares its memory with an input or another result")
        roots = {index: result for index, result in enumerate(results) if result.requires_grad}
        if not roots:
            return _Passes(forward, [], [], views, {}, {})
        upstream = {index: torch.empty_like(root) for index, root in roots.items()}
        incoming = {index: recorder.give(grad) for index, grad in upstream.items()}
        leaves = {index: argument for index, argument in enumerate(arguments) if argument.requires_grad}
        with torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False), recorder:
            found = torch.autograd.grad([*roots.values()], [*leaves.values()], [*upstream.values()], allow_unused=True)
    grads = {index: recorder.read(grad) for index, grad in zip(leaves, found, strict=True) if grad is not None}
    return _Passes(forward[:cut], forward[cut:], recorder.events, views, incoming, grads)


@contextlib.contextmanager
def _as_in_training() -> Iterator[None]:
    """Under inference mode a dispatch mode would see operators before they are taken apart. And autocast's cache would
    hold on to casts of the stand-ins."""
    has_grad, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def _stand_in(tensor: Tensor) -> Tensor:
    """A leaf without hooks on the same memory. It gets a storage object of its own, by which the recorder knows it."""
    if not tensor.numel():
        raise NotReplayableError("an input or a weight is empty")
    storage = tensor.untyped_storage()[int(tensor.storage_offset()) * tensor.itemsize :]
    stand_in = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())
    return stand_in.requires_grad_(tensor.requires_grad)


def _without_needless_copies(passes: _Passes, memory: Memory, given: set[int]) -> list[list[Event]]:
    """An op saves a copy of what its caller might overwrite. Here it is known whether anyone does, or could."""
    lists = passes.start, passes.rest, passes.backward
    exposed = given | {view.buffer for view in (*passes.results, *passes.grads.values())}
    exposed |= {e.written for events in lists for e in events if isinstance(e, Operator) and e.written is not None}

    def is_needless(event: Event) -> bool:
        if not isinstance(event, Operator) or event.function is not aten.clone.default:
            return False
        source, copy = event.args[0], memory.buffers[event.results[0]]
        alike = source[1:] == copy.first[1:] and memory.buffers[source.buffer].size == copy.size
        if alike and exposed.isdisjoint((source.buffer, copy.first.buffer)):
            memory.alias(copy.first.buffer, source.buffer)
            return True
        return False

    return [[event for event in passes.start if not is_needless(event)], passes.rest, passes.backward]


def _share_allocations(passes: _Passes, lists: Sequence[list[Event]], used_later: set[int], memory: Memory) -> None:
    """One for what the forward keeps and one for each pass's scratch, among the buffers that only kernels touch."""
    operators: list[Any] = [event for events in lists for event in events if isinstance(event, Operator)]
    views = [*passes.results, *passes.grads.values(), *[view for event in operators for view in views_in(event)]]
    as_tensors = {memory.place(view.buffer).slot for view in views}
    forward, backward = (
        [event.buffer for event in events if isinstance(event, Allocation) and event.buffer not in as_tensors]
        for events in lists
    )
    memory.share([buffer for buffer in forward if buffer in used_later])
    memory.share([buffer for buffer in forward if buffer not in used_later])
    memory.share(backward)
