"""The step that launches a recorded kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton

from moepatch.cuda.launch import launch, leading_arguments
from moepatch.cuda.replay.memory import Memory, Step, Tensors
from moepatch.cuda.replay.recorder import Descriptor, Kernel, View
from moepatch.patching.gates import satisfies

_BUILDS_LAUNCHERS = satisfies(triton.__version__, "<3.7")
"""It builds a C function for each kernel. Later releases have one for all."""
_KNOWN_LAUNCHER = _BUILDS_LAUNCHERS or satisfies(triton.__version__, ">=3.9,<3.10")
"""Its Python takes longer than the launch, and a replay can do that work beforehand."""
_STREAM = 3
"""Its place among the launcher's arguments."""
_MOST_ENCODED = 128


class _Address(int):
    """All that Triton's launcher needs of a descriptor's tensor."""

    data_ptr = int.__int__


def kernel_step(event: Kernel, memory: Memory) -> Step:
    if isinstance(event.compiled, functools.partial):  # so the first forward does not wait for the backward's kernels
        prepared = functools.cache(lambda: kernel_step(event._replace(compiled=event.compiled()), memory))
        return lambda tensors, addresses, stream: prepared()(tensors, addresses, stream)
    run, args, describers = _prepared(event)
    pointers = [(i, *memory.address(value)) for i, value in enumerate(args) if type(value) is View]
    descriptors = [(i, describe, *memory.address(args[i].base)) for i, describe in describers.items()]

    def start(tensors: Tensors, addresses: list[int], stream: int | None) -> None:
        if stream is None:
            _with_tensors(event, memory, tensors)
            return
        values = args.copy()
        values[_STREAM] = stream
        for index, slot, offset in pointers:
            values[index] = addresses[slot] + offset
        for index, describe, slot, offset in descriptors:
            values[index] = describe(addresses[slot] + offset)
        run(*values)

    return start


def _prepared(event: Kernel) -> tuple[Any, list[Any], dict[int, Callable[[int], Any]]]:
    """A launcher and its arguments; and by a descriptor's place among them, what makes it from its address."""
    if event.compiled is None:
        return None, [], {}
    launcher, leading = event.compiled.run, leading_arguments(event.compiled, event.grid, 0)
    if not _KNOWN_LAUNCHER or _adds_arguments(launcher):
        args = [*leading, *event.args]
        return launcher, args, {i: functools.partial(_at, arg) for i, arg in enumerate(args) if type(arg) is Descriptor}
    run, args = _c_function(launcher, leading)
    formats = event.compiled.metadata.tensordesc_meta
    describers: dict[int, Callable[[int], Any]] = {}
    for arg in event.args:
        if type(arg) is Descriptor:
            encode = functools.partial(_encoded, arg, formats[len(describers)])
            describers[len(args)] = functools.lru_cache(_MOST_ENCODED)(encode)
            args += arg, *arg.attributes["shape"], *arg.attributes["strides"]
        else:
            args.append(arg)
    return run, args, describers


def _adds_arguments(launcher: Any) -> bool:
    """Scratch memory, or the state of Triton's sanitizer."""
    return bool(launcher.global_scratch_size or launcher.profile_scratch_size or vars(launcher).get("gsan_enabled"))


def _c_function(launcher: Any, leading: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    """What the launcher calls in the end, and its arguments before the kernel's own. The two `None` are for scratch."""
    function, place = _unwrapped(launcher.launch), (*leading[:5], launcher.launch_cooperative_grid, launcher.launch_pdl)
    if _BUILDS_LAUNCHERS:
        return function, [*place, None, None, *leading[5:]]
    before = [*place, *leading[5:], None, None, launcher.arg_annotations, launcher.kernel_signature]
    count = len(before)
    return lambda *args: function(*args[:count], args[count:]), before


@functools.cache
def _unwrapped(launch: Any) -> Any:
    """Without the Python around it that encodes descriptors."""
    return inspect.getclosurevars(launch).nonlocals["launcher"] if inspect.isfunction(launch) else launch


def _encoded(described: Descriptor, its_format: Any, address: int) -> Any:
    """It depends on nothing but the address, which the allocator and the weights both repeat."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unread = () if _BUILDS_LAUNCHERS else (None,)
    return make_tensordesc_arg(_at(described, address), its_format, *unread)[0]


def _at(described: Descriptor, address: int) -> Any:
    return _descriptor(described, _Address(address))


def _descriptor(described: Descriptor, base: Any) -> Any:
    descriptor: Any = object.__new__(described.kind)
    descriptor.__dict__.update(described.attributes, base=base)
    return descriptor


def _with_tensors(event: Kernel, memory: Memory, tensors: Tensors) -> None:
    args = []
    for value in event.args:
        if type(value) is View:
            value = memory.reader(value)(tensors)
        elif type(value) is Descriptor:
            value = _descriptor(value, memory.reader(value.base)(tensors))
        args.append(value)
    launch(event.kernel, event.grid, *args, num_warps=event.warps, num_stages=event.stages)
