"""What every autograd function here checks, since a kernel reads raw memory and autograd cannot see into it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.errors import KernelError
from moepatch.ops.dispatch import is_pending, refuse_second_order


def needs_backward(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def incoming(grad: Any) -> Tensor:
    """A backward's gradient as plain memory. Call it first; it also refuses a second derivative."""
    refuse_second_order("the triton backend")
    if torch.compiler.is_compiling():
        return grad
    if is_pending(grad):  # as sequence parallelism sends them
        return grad.trigger_wait()
    if grad._python_dispatch:
        raise KernelError(f"a gradient is a {type(grad).__name__}, which the kernels cannot read; disable this group")
    return grad


def watch(ctx: Any, *inputs: Tensor | None) -> None:
    """Watch saved inputs of which eager code saves a copy: a caller may think it safe to overwrite them.

    Autograd notices such a write, except under saved-tensor hooks, on which non-reentrant checkpointing is built.
    """
    if torch.compiler.is_compiling():
        return
    ctx.watched = []
    for tensor in inputs:
        if tensor is not None and not tensor.is_inference():
            counter = tensor.detach()
            counter.data = tensor.new_empty(0)  # still shares the version, and no longer holds the memory
            ctx.watched.append((counter, tensor._version))


def refuse_overwritten(ctx: Any) -> None:
    watched = () if torch.compiler.is_compiling() else getattr(ctx, "watched", ())
    if any(counter._version != version for counter, version in watched):
        raise KernelError(
            "the input of a fused norm or of fused experts was modified in place, and the backward needs it. "
            "Write `x = x + y` instead of `x += y`."
        )
