"""Pick a backend for one call, or record why there is none. `torch.compile` can trace all of it.

A backend is a package whose `backend` module has one function per op, taking the site's target and then the op's
arguments, and `declines(op, tensors, args)`, which gives its reason for refusing a call or `None`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.ops.packed import Packed
from moepatch.patching.gates import satisfies
from moepatch.patching.site import Site, site_of

_BACKEND_OF_DEVICE = {"cuda": "triton", "npu": "npu"}
_packages: dict[str, ModuleType] = {}
COMPILER_CAN_TRACE = satisfies(torch.__version__, ">=2.11")
"""An older one fails on the named tuples that describe a layer."""
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Op(NamedTuple):
    name: str
    reference: Callable[..., Any]
    """The definition of the op, and the `reference` backend."""
    why_invalid: Callable[..., str | None]
    """How the arguments fall outside the contract, if they do."""


def backend_for(site: Site, tensor: Tensor) -> str | None:
    """The backend that serves this tensor's device. `auto` has none for CPUs, which is no cause for a warning."""
    name = site.backend
    if name == "auto":
        device = tensor.device.type  # not `is_cuda`, which torch_npu can make true of its own tensors
        if device not in _BACKEND_OF_DEVICE:
            _count_fallback(site.target, f"backend auto has no kernels for {device} tensors", True, False)
            return None
        name = _BACKEND_OF_DEVICE[device]
    if not COMPILER_CAN_TRACE and is_dynamo_compiling():
        return decline(site, "torch.compile and torch.export get the original code before torch 2.11")
    return name


def decline(site: Site, reason: str, *, expected: bool = False) -> Any:
    """Record that this call goes to the original code, and return `None`.

    Keep sizes out of `reason`: each new text warns once, unless it is `expected`.
    """
    _count_fallback(site.target, reason, expected, site.strict)
    return None


def run(op: Op, site: Site, floats: tuple[Tensor | None, ...], *args: Any) -> Any:
    """Run `op(*args)`, or return `None`. `floats` lists the floating-point tensors in `args`, the input first."""
    tensors = [tensor for tensor in floats if tensor is not None]
    name = backend_for(site, tensors[0])
    if name is None:
        return None
    reason = _unreadable(tensors) or op.why_invalid(*args)
    if reason is not None and any(is_pending(arg) for arg in args):
        args, tensors = _wait_for_collectives(args, tensors)
        reason = _unreadable(tensors) or op.why_invalid(*args)
    if reason is None and name == "reference":
        return _counted(site, op.reference(*args))
    reason = reason or _why_unavailable(name)
    if reason is None:
        backend = _packages[name]
        has_op = hasattr(backend, op.name)
        reason = backend.declines(op.name, tensors, args) if has_op else f"the {name} backend has no such op"
        if reason is None:
            return getattr(backend, op.name)(site.target, *args)
    return decline(site, reason)


def expanded(packed: Packed) -> Tensor:
    """Its matrices, for code that is not fused. The kernel gives the definition's bits, so it needs no patch's site."""
    if (packed.tensors[0].is_cuda or "triton" in _packages) and _why_unavailable("triton") is None:
        if _packages["triton"].can_expand(packed):
            return _packages["triton"].expand(packed, packed.dtype)
    return packed.stacked()


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x`."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def _unreadable(tensors: list[Tensor]) -> str | None:
    """Only plain floating-point memory on one device may reach a kernel."""
    device, eager = tensors[0].device, not is_dynamo_compiling()
    for tensor in tensors:
        kind = type(tensor)
        # Only `torch.compile` takes a buffer for a class of its own.
        if kind is not Tensor and kind is not torch.nn.Parameter and kind is not torch.nn.Buffer:
            return f"a tensor is a {kind.__name__} (sharded, quantised or traced), not a plain tensor"
        if tensor.dtype not in FLOATS:
            return f"a tensor has dtype {tensor.dtype}, not bfloat16, float16 or float32"
        if tensor.layout is not torch.strided or (eager and (tensor.is_nested or tensor.is_neg())):
            return "a tensor is sparse, nested or lazily negated"
        if tensor.device != device:
            return f"a tensor is on {tensor.device} (offloaded?) while the input is on {device}"
    return "the tensors are on the meta device" if tensors[0].is_meta else None


def is_pending(value: object) -> bool:
    """By name, because builds without `torch.distributed` lack the class."""
    return isinstance(value, Tensor) and type(value).__name__ == "AsyncCollectiveTensor"


def waited_for(pending: Tensor) -> Tensor:
    return pending.clone() if is_dynamo_compiling() else _Wait.apply(pending)


def _wait_for_collectives(args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Swap the results of functional collectives, which have no memory of their own, for the tensors inside."""
    ready = []
    for arg in args:
        if is_pending(arg):
            pending, arg = arg, waited_for(arg)
            tensors = [arg if tensor is pending else tensor for tensor in tensors]
        ready.append(arg)
    return tuple(ready), tensors


class _Wait(torch.autograd.Function):
    """`trigger_wait` alone would cut the graph, and any operator that waits also copies."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


# Compiled code runs these two once, while it is traced: a warning, a Python counter or an import would not compile.
@torch.compiler.assume_constant_result
def _count_fallback(target: str, reason: str, expected: bool, strict: bool) -> None:
    """`strict` is passed only so that compiled code guards on it."""
    site_of(target).count_fallback(reason, expected=expected)


@torch.compiler.assume_constant_result
def _why_unavailable(backend: str) -> str | None:
    return _load(backend)


@functools.cache
def _load(backend: str) -> str | None:
    try:
        _packages[backend] = importlib.import_module(
            "moepatch.npu.backend" if backend == "npu" else "moepatch.cuda.backend"
        )
    except ImportError as error:
        return f"the {backend} backend cannot be imported ({error})"
    return None


def _counted(site: Site, result: Any) -> Any:
    if not is_dynamo_compiling():
        site.count_call("reference")
        return result
    if isinstance(result, tuple):
        return (_count_reference(result[0], site.target), *result[1:])
    return _count_reference(result, site.target)


@torch.library.custom_op("moepatch::count_reference", mutates_args=())
def _count_reference(result: Tensor, target: str) -> Tensor:
    """Count a compiled call. The result passes through, or the compiler would drop the op as dead code."""
    site_of(target).count_call("reference")
    return result.clone()


_count_reference.register_fake(lambda result, target: torch.empty_like(result))
_count_reference.register_autograd(lambda ctx, grad: (grad, None))
