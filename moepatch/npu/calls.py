"""What every op does around torch_npu's operators: count the call, and guard the way back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.patching.site import site_of


def count(target: str) -> None:
    site_of(target).count_call("npu")


def guarded(result: Tensor) -> Tensor:
    """For the result of an operator that torch_npu differentiates. Its backward then gets a contiguous gradient."""
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(_contiguous)
        result.grad_fn.register_hook(_detached)
    return result


def _contiguous(grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if grad is None else grad.contiguous() for grad in grads)


def _detached(grads: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
    """torch_npu's backward operators have no derivatives. Under `create_graph=True` they only ever see zeros."""
    return tuple(None if grad is None else grad.detach() for grad in grads) if torch.is_grad_enabled() else None


def with_definition(target: str, result: Tensor, definition: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """`result`, which equals `definition(*inputs)`. A backward that the operators cannot serve takes the definition."""
    return _Bypass.apply(target, definition, result, *inputs) if result.requires_grad else result


class _Bypass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: str, definition: Callable[..., Tensor], result: Tensor, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.target, ctx.definition = target, definition
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, wanted = incoming(grad), ctx.needs_input_grad[3:]
        if not needs_definition(ctx.target, grad):
            return None, None, grad, *[None] * len(wanted)
        # Autograd runs the operators' backward whatever it is given, and not all of them take `None`.
        zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        return None, None, zeros, *through_definition(ctx.definition, ctx.saved_tensors, wanted, [grad])
