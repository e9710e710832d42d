"""Count what a layer's forward and backward ask of a device, without running a kernel."""

import time
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from moepatch.cuda.launch import TakesLaunches, launch

_NO_LAUNCH = ("empty", "new_empty", "empty_like", "new_empty_strided", "_unsafe_view", "wait_tensor")
_SYNCING = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2")
_SIZING = ("_count_tokens_kernel", "_place_tokens_kernel")


class Event(NamedTuple):
    name: str
    """That of an operator or a kernel; or "sync", for a value that the host reads."""
    shape: tuple = ()
    """Of an operator's result."""


class Trace(TakesLaunches):
    """Kernels are listed and not run, so their results hold anything. Those that size the exchanges do run."""

    def __init__(self):
        super().__init__()
        self.events, self._allocations = [], []

    def __enter__(self):
        tolist = torch.Tensor.tolist
        self._patch = mock.patch.object(torch.Tensor, "tolist", lambda t: self.note("sync") or tolist(t))
        self._patch.start()
        super().__enter__()
        return self

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def note(self, name):
        self.events.append(Event(name))

    def take_launch(self, kernel, grid, args, warps, stages):
        self.note(kernel.fn.__name__)
        if kernel.fn.__name__ in _SIZING:
            with _disable_current_modes():
                launch(kernel, grid, *args)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = function(*args, **(kwargs or {})), function.__name__.partition(".")[0]
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if name in _SYNCING:
            self.note("sync")
        elif tensors and not function.is_view:
            self.events.append(Event(name, tuple(tensors[0].shape)))
            self._allocations += [(StorageWeakRef(t.untyped_storage()), t.untyped_storage().nbytes()) for t in tensors]
        return result

    def live_bytes(self):
        """Of what was allocated under this mode."""
        return sum({ref.cdata: size for ref, size in self._allocations if not ref.expired()}.values())


class Costs(NamedTuple):
    forward: list
    backward: list
    saved: int
    """Bytes held between the two, less the output."""
    hidden: int

    def launches(self):
        return sum(event.name not in (*_NO_LAUNCH, "sync") for event in self.forward + self.backward)

    def passes(self):
        """Copies and sums of whole rows."""
        events = [event for event in self.forward + self.backward if event.name not in _NO_LAUNCH]
        kernels = "_combine_kernel", "_spread_kernel"
        return sum(event.shape[1:] == (self.hidden,) or event.name in kernels for event in events)


def costs_of(forward, inputs, upstream):
    with Trace() as trace:
        out = forward()
        time.sleep(0.03)  # gloo's thread lets go of a collective's tensors a moment after it has ended
        saved, cut = trace.live_bytes() - out.nbytes, len(trace.events)
        torch.autograd.grad(out, inputs, upstream)
    return Costs(trace.events[:cut], trace.events[cut:], saved, out.shape[1])
