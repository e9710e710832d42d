"""The backward passes that no kernel can serve go through the op's definition in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from moepatch.ops.dispatch import is_pending, waited_for
from moepatch.ops.modes import why_dispatch_intercepts
from moepatch.patching.site import site_of


def incoming(grad: Any) -> Any:
    """A gradient as dense memory that holds its values, if there is such a thing."""
    if grad is None or is_dynamo_compiling():
        return grad
    if type(grad) is not Tensor:
        return waited_for(grad) if is_pending(grad) else grad  # as sequence parallelism sends them
    if grad.layout is not torch.strided:
        return grad.to_dense()
    if grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg() if grad.is_neg() else grad


def may_go_without(ctx: Any) -> None:
    """The backward gets `None`, and not zeros, for a result that the graph has but no gradient reaches."""
    if not is_dynamo_compiling():
        ctx.set_materialize_grads(False)


def needs_definition(target: str | None, *grads: Tensor | None) -> bool:
    """Ask first in a backward, of its `incoming` gradients. The site of `target` records a yes, with the reason."""
    if is_dynamo_compiling():
        return False
    reason = why_dispatch_intercepts()
    for grad in grads:
        if type(grad) is Tensor:
            if not _has_storage(grad):
                reason = "the gradients are batched, as by vmap"
        elif grad is not None and type(grad) is not torch.nn.Parameter:
            reason = f"a gradient is a {type(grad).__name__}, not a plain tensor"
    if torch.is_grad_enabled():
        reason = "create_graph=True asks for gradients that can be differentiated again"
    if reason is not None and target is not None:
        site_of(target).count_fallback(f"in a backward pass, {reason}", stand_in="plain PyTorch")
    return reason is not None


def through_definition(
    definition: Callable[..., Any], inputs: Sequence[Any], wanted: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The `wanted` gradients of `definition(*inputs)`, given those of its results. The others are `None`."""
    create_graph, device = torch.is_grad_enabled(), inputs[0].device.type
    # A mode that counts the backward's operations is not to see the forward that is repeated here.
    with torch.enable_grad(), torch.autocast(device, enabled=False), _disable_current_modes():
        # One input may depend on another, as scores do on x. A view of each takes only the definition's own gradient.
        inputs = [value.view_as(value) if want else value for value, want in zip(inputs, wanted, strict=True)]
        results = definition(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if grad is not None and y.requires_grad]
    chosen = [value for value, want in zip(inputs, wanted, strict=True) if want]
    found = iter(
        torch.autograd.grad(
            [result for result, _ in pairs],
            chosen,
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if want else None for want in wanted]
