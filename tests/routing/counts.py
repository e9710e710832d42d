"""The host's work per layer in a step of the job, for each tool.

usage: TRITON_INTERPRET=1 python -m tests.routing.counts
"""

import contextlib
import ctypes
import gc
import re
import sys
from typing import NamedTuple
from unittest import mock

import torch

import moepatch
from moepatch.measure.job import Job, build, config_of
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay

TOOLS = {
    "none": lambda model, ids: contextlib.nullcontext(),
    "monitor": lambda model, ids: LoadMonitor(model),
    "record": lambda model, ids: record(model),
    "replay": replay,
    "losses": lambda model, ids: configure(model, RoutingConfig(balance_loss=0.1, z_loss=0.1)),
    "capacity": lambda model, ids: configure(model, RoutingConfig(capacity_factor=1)),
}
FOR_EACH_STEP = ("record", "replay")
"""Attaching and removing these is part of a step."""
_NO_LAUNCH = re.compile("empty|view|as_strided|detach|select|slice|expand|squeeze|reshape|unbind|transpose|narrow")
_MOSTLY_NOTHING = ("aten::to", "aten::contiguous", "aten::t")


class Work(NamedTuple):
    python_calls: float
    operators: float
    """Those that launch something, and not views or allocations."""
    kernels: float


def _python_calls(step):
    """Without those inside a launch, which the interpreter makes in another way than a GPU."""
    calls, inside = 0, None

    def note(frame, event, _):
        nonlocal calls, inside
        if event == "call" and inside is None:
            calls += 1
            inside = frame if frame.f_code.co_name in ("launch", "_with_tensors") else None
        elif event == "return" and frame is inside:
            inside = None

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls


def _operators(step):
    def works(event):
        is_operator = event.name.startswith("aten::") and event.name not in _MOSTLY_NOTHING
        return is_operator and not _NO_LAUNCH.search(event.name)

    def is_outermost(event):
        return event.cpu_parent is None or (not works(event.cpu_parent) and is_outermost(event.cpu_parent))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        step()
    return sum(works(event) and is_outermost(event) for event in trace.events())


@contextlib.contextmanager
def _no_collection():
    """One would run the finalizers of earlier work, whose calls would count."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _of_a_step(layers, names):
    job = Job(build(config_of("tiny", layers), torch.float32, torch.device("cpu")))
    ids = job.random_ids(8, 8)
    with record(job.model) as recording:
        job.model(ids)
    for name in names:
        tool = lambda: TOOLS[name](job.model, recording)  # noqa: B023, E731
        once, each = (contextlib.nullcontext, tool) if name in FOR_EACH_STEP else (tool, contextlib.nullcontext)

        def step():
            with each():  # noqa: B023
                loss = job.model(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids)).loss
            loss.backward()
            job.optimizer.zero_grad()

        with _no_collection(), once():
            step()
            launch.reset_mock()
            work = _python_calls(step), launch.call_count, _operators(step)
        yield work


def _zeroing(kernel, grid, args, *_, **__):
    """In place of a kernel. What is integer may be used as an index."""
    for value in args:
        if isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.is_contiguous():
            ctypes.memset(value.data_ptr(), 0, value.nbytes)


launch = mock.Mock()


def per_layer(names, few=2, many=4):
    """By tool. The difference of two depths leaves out what a step does once. No kernel runs."""
    with (
        mock.patch("moepatch.hf.layer.parts.WORTH_RECORDING", 1),
        moepatch.patched(backend="triton", strict=True, disable="loss"),
        mock.patch("moepatch.cuda.launch._through_triton", launch),
    ):
        launch.side_effect = _zeroing
        small, large = (list(_of_a_step(layers, names)) for layers in (few, many))
    found = {}
    for name, before, after in zip(names, small, large, strict=True):
        calls, kernels, operators = ((b - a) / (many - few) for a, b in zip(before, after, strict=True))
        found[name] = Work(calls, operators, kernels)
    return found


if __name__ == "__main__":
    for name, work in per_layer(list(TOOLS)).items():
        print(f"{name:10}{work}")
