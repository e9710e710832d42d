"""List the kernels that a rehearsal would launch, and have them compiled."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch.cuda import device
from moepatch.cuda.ahead.threads import Variant, compile_together, spare_cores
from moepatch.cuda.launch import Pointer, compiled_for, new_variant, under_way


class _Thread(threading.local):
    variants: dict[Any, Variant] | None = None
    """Those found so far, while a rehearsal is under way."""


_thread = _Thread()


def compile_ahead(rehearse: Callable[[], object]) -> None:
    """`rehearse` passes its launches to `collected`, and has no other effect. It is not called if that cannot pay."""
    if device.INTERPRETED or spare_cores() < 2:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # the graph would capture the operators that a rehearsal runs
    variants: dict[Any, Variant] = {}
    _thread.variants = variants
    try:
        with contextlib.suppress(Exception):  # the real call raises it again, if it is not the rehearsal's own
            rehearse()
    finally:
        _thread.variants = None
    compile_together(list(variants.values()))


def collected(kernel: Any, args: tuple[Any, ...], warps: int, stages: int) -> bool:
    """Take note of a launch, and return whether it is one of `compile_ahead`'s rehearsal."""
    if _thread.variants is None:
        return False
    index, key = new_variant(kernel, args, warps, stages)
    if key is not None and (name := (kernel.fn, key)) not in under_way:
        _thread.variants[name] = Variant(kernel, tuple(map(_without_memory, args)), warps, stages, index, name)
    return True


def compiled_now_or_later(kernel: Any, args: tuple[Any, ...], warps: int, stages: int) -> Any:
    """`compiled_for`; or, while a thread is still compiling the kernel, a `partial` that waits and then gives that."""
    if under_way and (kernel.fn, new_variant(kernel, args, warps, stages)[1]) in under_way:
        return functools.partial(compiled_for, kernel, tuple(map(_without_memory, args)), warps, stages)
    return compiled_for(kernel, args, warps, stages)


def _without_memory(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Pointer(value)
    if hasattr(value, "block_shape"):  # a descriptor, Triton's or Gluon's
        value = copy.copy(value)
        value.base = Pointer(value.base)
    return value
