"""Launch a kernel with little work on the host, and retry when processes race for Triton's cache.

At a thousand tokens, a layer's kernels run for less time than Triton's dispatch takes to start them. So only the first
launch of each variant goes through that dispatch, which compiles it. Later launches look the compiled kernel up by a
cheaper key, and call its launcher directly. That key must tell apart any two calls that Triton's own would.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import triton
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from moepatch.cuda.clusters import clustered
from moepatch.cuda.device import INTERPRETED
from moepatch.cuda.notice import announcing_compilation
from moepatch.cuda.proxy_fence import fenced
from moepatch.errors import KernelError
from moepatch.ops.modes import LetsKernelsRun
from moepatch.patching.gates import satisfies

DIRECT_RELEASES = "<3.10"
"""Those whose launcher is known to take what `leading_arguments` gives. It is no public interface."""
_NEVER_DIRECT = INTERPRETED or not satisfies(triton.__version__, DIRECT_RELEASES)
_RETRY_SECONDS = (0.05, 0.25, 1.0)
_PERMANENT_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)

_variants: dict[Any, tuple[int, dict[tuple[Any, ...], Any]]] = {}
"""By kernel function: how many arguments come before the constexpr ones, and the compiled kernels by key."""
under_way: dict[tuple[Any, Any], Future[None]] = {}
"""By kernel function and key, the variants that other threads are compiling into Triton's cache."""
os.register_at_fork(after_in_child=under_way.clear)


class Boxes(TensorDescriptor):
    """A TMA descriptor without Triton's checks, which cost time at every launch and which the CUDA driver repeats."""

    def __post_init__(self) -> None:
        pass


class Pointer:
    """All that Triton reads of a tensor to compile for it. It keeps no memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self._address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self._address


_POINTERS = (Tensor, Pointer)


class TakesLaunches(TorchDispatchMode, LetsKernelsRun):
    """A base class for a dispatch mode that gets each launch, in place of the GPU."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import the compiler, and slow every operator

    # The base class also sets flags for the whole process, which two threads would leave set.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *error: object) -> None:
        _pop_mode()

    def take_launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], warps: int, stages: int) -> None:
        raise NotImplementedError


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, num_stages: int = 3) -> None:
    """`args` holds all of the kernel's arguments, the constexpr ones last. Tensors are on the current device."""
    if 0 in grid:
        return
    if _len_torch_dispatch_stack() and isinstance(mode := _get_current_dispatch_mode(), TakesLaunches):
        mode.take_launch(kernel, grid, args, num_warps, num_stages)
        return
    if needs_tritons_dispatch():
        _through_triton(kernel, grid, args, num_warps, num_stages)
        return
    gpu = driver.active if kernel.fn in _variants else _first_driver()
    device = gpu.get_current_device()
    variants, key, values = _look_up(kernel, args, device, num_warps, num_stages)
    compiled = variants.get(key)
    if compiled is None:
        variants[key] = _through_triton(kernel, grid, args, num_warps, num_stages)
        return
    compiled.run(*leading_arguments(compiled, grid, gpu.get_current_stream(device)), *values)


def needs_tritons_dispatch() -> bool:
    """A profiler's launch hooks are called only by that."""
    return _NEVER_DIRECT or bool(knobs.runtime.launch_enter_hook.calls or knobs.runtime.launch_exit_hook.calls)


def compiled_for(kernel: Any, args: tuple[Any, ...], warps: int, stages: int) -> Any:
    """What `launch` would start, loaded on the current device."""
    variants, key, _ = _look_up(kernel, args, _first_driver().get_current_device(), warps, stages)
    if key not in variants:
        compiled = _through_triton(kernel, (1,), args, warps, stages, only_compile=True)
        _retry_on_cache_race(lambda: compiled.run)  # which loads it
        variants[key] = compiled
    return variants[key]


def new_variant(kernel: Any, args: tuple[Any, ...], warps: int, stages: int) -> tuple[int, tuple[Any, ...] | None]:
    """The current device, and the key of what `launch` would start; or `None`, if it has that already."""
    device = _first_driver().get_current_device()
    variants, key, _ = _look_up(kernel, args, device, warps, stages)
    return device, None if key in variants else key


def options_for(warps: int, stages: int) -> dict[str, Any]:
    # Fused multiply-adds stop being Triton's default after 3.9, which warns unless they are asked for.
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


@contextmanager
def compiling() -> Iterator[None]:
    """Every compilation must start inside this block, or Triton's cache may get a kernel without its fence."""
    with fenced(), clustered(), announcing_compilation():
        yield


def leading_arguments(compiled: Any, grid: tuple[int, ...], stream: int) -> tuple[Any, ...]:
    """For `compiled.run`, before the kernel's own. The three `None` are the launch's metadata and its two hooks."""
    x, y, z = (*grid, 1, 1)[:3]
    return x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None


def _look_up(
    kernel: Any, args: tuple[Any, ...], device: int, warps: int, stages: int
) -> tuple[dict[tuple[Any, ...], Any], tuple[Any, ...], list[Any]]:
    """The kernel's compiled variants, this call's key among them, and `args` with addresses in place of tensors."""
    count, variants = _variants.get(kernel.fn) or _register(kernel)
    constants = args[count:]
    kinds, values = [device, warps, stages, constants], []
    for value in args[:count]:
        if value is None:
            kinds.append(None)
        elif isinstance(value, _POINTERS):
            kinds.append(value.dtype)
            value = value.data_ptr()
            kinds.append(value % 16 == 0)
        else:
            kinds.append(_kind(value))
        values.append(value)
    # In a tuple True equals 1. An alignment flag cannot be taken for an integer's kind, since it follows a dtype.
    values += constants
    return variants, tuple(kinds), values


def _register(kernel: Any) -> tuple[int, dict[tuple[Any, ...], Any]]:
    count = max(i + 1 for i, parameter in enumerate(kernel.params) if not parameter.is_constexpr)
    if any(parameter.is_constexpr for parameter in kernel.params[:count]):
        raise TypeError(f"{kernel.fn.__name__} must take its constexpr arguments last")
    return _variants.setdefault(kernel.fn, (count, {}))


def _first_driver() -> Any:
    """The driver's first use compiles a C module into the cache, so ranks can race for that too."""
    return _retry_on_cache_race(lambda: driver.active)


def _kind(value: Any) -> Any:
    """The part of the key for an argument that is not a tensor: everything about it that Triton may specialise on.

    For an integer, that is whether it is 1, a multiple of 16, and within int32. Telling too much apart is harmless:
    two keys then lead to the same compiled kernel.
    """
    kind = type(value)
    if kind is int:
        return (value == 1) + 2 * (value % 16 == 0) + 4 * (-(2**31) <= value < 2**31)
    if kind is tuple:
        return tuple([_kind(item) for item in value])
    if kind is float or value is None:
        return kind
    if hasattr(value, "block_shape"):  # a descriptor, Triton's or Gluon's
        return value.base.dtype, *value.block_shape
    raise TypeError(f"a kernel cannot take a {kind.__name__} at run time")


def _through_triton(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], warps: int, stages: int, *, only_compile: bool = False
) -> Any:
    if under_way and (compilation := under_way.get((kernel.fn, new_variant(kernel, args, warps, stages)[1]))):
        wait([compilation])
    options = options_for(warps, stages)
    with compiling():
        return _retry_on_cache_race(lambda: kernel.run(*args, grid=grid, warmup=only_compile, **options))


def _retry_on_cache_race(use_cache: Callable[[], Any]) -> Any:
    """Processes that compile into one cache on network storage see each other's files vanish or half written.

    Those errors come before the kernel starts, so another try is safe.
    """
    pauses = iter(_RETRY_SECONDS)
    while True:
        try:
            return use_cache()
        except (OSError, json.JSONDecodeError) as error:
            pause = next(pauses, None)
            if pause is None or getattr(error, "errno", None) in _PERMANENT_ERRORS:
                raise KernelError(
                    f"Triton cannot use its cache at {knobs.cache.dir} ({error}). "
                    "Set TRITON_CACHE_DIR to a writable folder on a local disk."
                ) from error
            time.sleep(pause)


# Triton's own versions of these two are made for kernels, and take microseconds on the host.
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
