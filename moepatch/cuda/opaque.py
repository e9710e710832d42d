"""How launchers meet PyTorch: hidden from `torch.compile`, and on the right device."""

from __future__ import annotations

import inspect
import re
import threading
import typing
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from moepatch import version
from moepatch.cuda.flatten import Shape, flatten, rebuild, shape_of
from moepatch.errors import KernelError
from moepatch.patching.site import site_of

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

UNWANTED: Any = None
"""Among a launcher's results, one that nobody asked for. Compiled code gets an empty tensor, as an op has no `None`."""

_thread = threading.local()


def opaque(name: str, fake: Callable[..., Any]) -> Callable[[Launcher], Launcher]:
    """Make a launcher an op in compiled code. Eager calls skip the dispatcher and its cost.

    The launcher takes positional arguments, a tensor first, and runs with that tensor's device current. Its arguments
    and its result may be named tuples. The op's name ends in our version: Inductor's cache outlives an upgrade, and its
    key leaves out the shapes that `fake` gives.
    """
    name += "_" + re.sub(r"\W", "_", version.__version__)

    def decorate(launcher: Launcher) -> Launcher:
        eager = on_device(launcher)
        hints = typing.get_type_hints(launcher)
        result = shape_of(hints.pop("return"))
        arguments = tuple(map(shape_of, hints.values()))
        flat = _flat(eager, arguments, result)
        definition = torch.library.custom_op(
            f"moepatch::{name}", flat, mutates_args=(), schema=_schema(arguments, result)
        )
        definition.register_fake(_flat(fake, arguments, result))
        op = getattr(torch.ops.moepatch, name).default

        def call(*args: Any) -> Any:
            if not is_dynamo_compiling():
                return eager(*args)
            results = op(*[leaf for arg, shape in zip(args, arguments, strict=True) for leaf in flatten(arg, shape)])
            return results if result.kind is None else rebuild(iter(results), result)

        return cast(Launcher, call)

    return decorate


def on_device(launcher: Launcher) -> Launcher:
    """Run a launcher with the device of its first argument current."""

    @wraps(launcher)
    def call(first: Tensor, *args: Any) -> Any:
        if not getattr(_thread, "has_context", False):
            _get_context(first)
        if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
            with torch.cuda.device(first.device):
                return launcher(first, *args)
        return launcher(first, *args)

    return cast(Launcher, call)


def _schema(arguments: tuple[Shape, ...], result: Shape) -> str:
    def prototype() -> None: ...

    types = [kind for shape in arguments for kind in shape.types]
    by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(f"a{i}", by_position, annotation=kind) for i, kind in enumerate(types)],
        return_annotation=result.types[0] if result.kind is None else list[Tensor],
    )
    return torch.library.infer_schema(prototype, mutates_args=())


def _flat(function: Callable[..., Any], arguments: tuple[Shape, ...], result: Shape) -> Callable[..., Any]:
    def tensors_only(*leaves: Any) -> Any:
        given = iter(leaves)
        results = function(*[rebuild(given, shape) for shape in arguments])
        if isinstance(results, Tensor):
            return results
        results = results if result.kind is None else flatten(results, result)
        return type(results)([leaves[0].new_empty(0) if item is UNWANTED else item for item in results])

    return tensors_only


def _get_context(like: Tensor) -> None:
    """TMA needs a CUDA context, which a thread only gets with its first kernel."""
    with _disable_current_modes():  # selective checkpointing refuses an op that only its recomputation runs
        torch.zeros(1, device=like.device)
    _thread.has_context = like.is_cuda


def count(target: str) -> None:
    """Forward launchers count themselves, so that compiled calls and recomputations are counted too."""
    site_of(target).count_call("triton")


def applied(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, without the Python that only `torch.func` needs, under which no kernel runs."""
    if is_dynamo_compiling():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)


def refuse_freed(weight: Tensor) -> None:
    """For a backward. A kernel would read whatever lies at the null address, and lose the device's context."""
    if not weight.untyped_storage().nbytes():
        raise KernelError("a weight's memory was freed after the forward, and the backward needs it")


def as_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """[..., D] as evenly spaced rows with adjacent channels, and their stride. It is a copy only if it has to be."""
    if tensor is None:
        return None, 0
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), width)
