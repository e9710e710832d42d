"""Functions that Gluon has renamed between Triton 3.6 and 3.9, under names that work on each of those releases."""

from __future__ import annotations

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _either(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new if hasattr(owner, new) else old)


async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
