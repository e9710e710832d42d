"""List the kernels that a rehearsal would launch, and have them compiled."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch.cuda import device
from moepatch.cuda.ahead.threads import Variant, compile_together, spare_cores
from moepatch.cuda.launch import new_variant


class _Thread(threading.local):
    variants: dict[Any, Variant] | None = None
    """Those found so far, while a rehearsal is under way."""


_thread = _Thread()


class _Pointer:
    """All that Triton reads of a tensor to compile for it. It keeps no memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self._address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self._address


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
    if key is not None:
        _thread.variants[kernel.fn, key] = Variant(kernel, tuple(map(_without_memory, args)), warps, stages, index)
    return True


def _without_memory(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Pointer(value)
    if hasattr(value, "block_shape"):  # a descriptor, Triton's or Gluon's
        value = copy.copy(value)
        value.base = _Pointer(value.base)
    return value
