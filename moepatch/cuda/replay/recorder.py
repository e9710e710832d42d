"""List the operators and kernels that some code runs, in terms of buffers and not of tensors.

No kernel is launched and nothing is written in place, so the tensors that the code sees hold anything. Only those
operators are accepted for which that is safe, and whose work depends on no value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from moepatch.cuda.ahead.collect import collected, compiled_now_or_later
from moepatch.cuda.device import INTERPRETED
from moepatch.cuda.launch import TakesLaunches
from moepatch.patching.rehearsal import NotReplayableError

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_WORK = {aten._unsafe_view, aten.promote_types, aten.result_type}
_RANDOM = {aten.native_dropout, aten.bernoulli_}
_BESIDES_POINTWISE = {
    *(aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.sum, aten.mean, aten._softmax, aten._softmax_backward_data),
    *(aten._to_copy, aten.clone, aten.copy_, aten.cat, aten.stack, aten.constant_pad_nd, aten.fill_, aten.zero_),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.new_ones, aten.scalar_tensor, aten.masked_fill),
    *(aten.linalg_vector_norm, aten.amax, aten.slice_backward, aten.select_backward),
    *(aten.native_dropout_backward, aten.softplus_backward, aten.div_, *_RANDOM),
}


class View(NamedTuple):
    """A tensor, as a part of a buffer. The offset and the strides count elements."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Buffer(NamedTuple):
    first: View
    """The tensor that it came as."""
    size: int
    """In bytes."""


class Descriptor(NamedTuple):
    """A TMA descriptor: its class, and its attributes other than `base`."""

    base: View
    kind: type
    attributes: dict[str, Any]


class Allocation(NamedTuple):
    buffer: int


class Operator(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int, ...]
    """The buffers that it allocates."""
    written: int | None
    """The buffer that it writes to in place."""


class Kernel(NamedTuple):
    """It may write only to buffers that were allocated for its results."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    warps: int
    stages: int
    compiled: Any
    """As `compiled_now_or_later` gives it; or `None`, if nothing is compiled."""


Event = Allocation | Operator | Kernel


class Recorder(TakesLaunches):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.buffers: list[Buffer] = []
        self.events: list[Event] = []
        self.given: set[int] = set()
        """The buffers that the caller provides."""
        self.is_random = False
        self._unwritten: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._storages: list[StorageWeakRef] = []
        """These let memory be freed, and keep a later storage from taking the same identity."""

    def give(self, tensor: Tensor) -> View:
        """The tensor must start its storage, and share it with no other that is given."""
        self.given.add(self._add(tensor))
        return self.view_of(tensor)

    def view_of(self, tensor: Tensor) -> View:
        number = self._numbers.get(tensor.untyped_storage()._cdata)
        if number is None or tensor.dtype != self.buffers[number].first.dtype or tensor.is_neg():
            raise NotReplayableError("it uses a tensor that is neither an input nor a weight")
        return View(number, int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)

    def read(self, tensor: Tensor) -> View:
        view = self.view_of(tensor)
        if view.buffer in self._unwritten:
            raise NotReplayableError("it runs a kernel that is neither PyTorch's nor moepatch's")
        return view

    def take_launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], warps: int, stages: int) -> None:
        described = []
        for value in args:
            if isinstance(value, Tensor):
                value = self.view_of(value)
                self._unwritten.discard(value.buffer)
            elif hasattr(value, "block_shape"):
                value = Descriptor(self.view_of(value.base), type(value), {**vars(value), "base": None})
                self._unwritten.discard(value.base.buffer)
            described.append(value)
        is_only_listed = INTERPRETED or collected(kernel, args, warps, stages)
        compiled = None if is_only_listed else compiled_now_or_later(kernel, args, warps, stages)
        self.events.append(Kernel(kernel, grid, tuple(described), warps, stages, compiled))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a packed weight then expands itself, and what it runs comes here
        kwargs, family = kwargs or {}, function.overloadpacket
        if function.is_view or family in _NO_WORK:
            return function(*args, **kwargs)
        if family in _ALLOCATIONS:
            result = function(*args, **kwargs)
            self.events.append(Allocation(self._add(result)))
            self._unwritten.add(len(self.buffers) - 1)
            return result
        if family not in _BESIDES_POINTWISE and torch.Tag.pointwise not in function.tags:
            raise NotReplayableError(f"it runs {family}")
        self.is_random |= family in _RANDOM
        if function._schema.is_mutable:
            return self._in_place(function, args, kwargs)
        described = self._describe(args), {name: self._describe(value) for name, value in kwargs.items()}
        if family is aten.native_dropout:  # which must draw no numbers yet
            result = torch.empty_like(args[0]), torch.empty_like(args[0], dtype=torch.bool)
        else:
            result = function(*args, **kwargs)
        results = [self._add(tensor) for tensor in (result if isinstance(result, tuple) else (result,))]
        self.events.append(Operator(function, *described, tuple(results), None))
        return result

    def _in_place(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        target = kwargs.get("out", args[0])
        written = self.view_of(target).buffer
        if written in self.given or not target.numel():
            raise NotReplayableError("it writes to an input or a weight")
        self._unwritten.discard(written)
        described = self._describe(args), {name: self._describe(value) for name, value in kwargs.items()}
        self.events.append(Operator(function, *described, (), written))
        return target

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.read(value)
        return type(value)(map(self._describe, value)) if type(value) in (list, tuple) else value

    def _add(self, tensor: Any) -> int:
        if not isinstance(tensor, Tensor) or tensor.device != self.device or tensor.storage_offset():
            raise NotReplayableError("it uses another device, or reads a tensor's value on the host")
        storage, number = tensor.untyped_storage(), len(self.buffers)
        if self._numbers.setdefault(storage._cdata, number) != number:
            raise NotReplayableError("an operator gives back one of its operands")
        self._storages.append(StorageWeakRef(storage))
        self.buffers.append(Buffer(View(number, 0, tensor.shape, tensor.stride(), tensor.dtype), storage.nbytes()))
        return number


def views_in(event: Event) -> list[View]:
    if isinstance(event, Allocation):
        return []
    values = [*event.args, *event.kwargs.values()] if isinstance(event, Operator) else event.args
    found = []
    for value in values:
        kind = type(value)
        if kind is View:
            found.append(value)
        elif kind is Descriptor:
            found.append(value.base)
        elif kind is list:
            found += [item for item in value if type(item) is View]
    return found
