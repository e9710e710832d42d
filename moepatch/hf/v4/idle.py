"""Hand the op the parameters of a transformers 4 list, so that their gradients come back as from stock's loop.

That loop skips an expert without tokens, whose gradients stay `None`, and which an optimizer therefore leaves alone.
The op gives every expert a slice of one stacked gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.ops.saving import can_hold


def in_distributed_job() -> bool:
    """There every expert gets a gradient: with `None` on some ranks only, DDP and ZeRO-3 hang."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def lend(
    tensors: list[Tensor], owners: list[int], count: int, ids: Tensor | None, casts: list[torch.dtype | None]
) -> list[Tensor]:
    """Stand-ins for `tensors`, which keep their memory as `ops.saving.held` does, or are cast copies.

    `owners` gives each tensor's expert, out of `count`. Given `ids`, an expert that they do not name gets no gradient.
    """
    if not is_dynamo_compiling():
        return _lend(tensors, owners, count, ids, casts)
    if ids is None or _must_be_one_graph() or not any(tensor.requires_grad for tensor in tensors):
        return tensors
    return torch.compiler.disable(_lend)(tensors, owners, count, ids, casts)


@torch.compiler.assume_constant_result
def _must_be_one_graph() -> bool:
    """A graph cannot leave a gradient out. Stock's loop cannot be compiled as one graph at all."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


def _lend(
    tensors: list[Tensor], owners: list[int], count: int, ids: Tensor | None, casts: list[torch.dtype | None]
) -> list[Tensor]:
    lent, trained = list(tensors), []
    for index, tensor in enumerate(tensors):
        if tensor.is_leaf and can_hold(tensor):
            if tensor.requires_grad:
                trained.append(index)
            else:
                lent[index] = _stand_in(tensor, casts[index])
    capturing = ids is not None and ids.is_cuda and torch.cuda.is_current_stream_capturing()
    busy = _Busy(ids, count) if trained and ids is not None and not capturing else None
    if busy is not None and any(_is_hooked(tensors[index]) for index in trained):
        # Autograd calls the hooks of a parameter that gets `None`. Only leaving it out of the graph avoids that.
        flags = busy.read()
        for index in trained:
            lent[index] = _stand_in(tensors[index], casts[index])
        trained = [index for index in trained if flags[owners[index]]]
    if trained:
        facts = busy, len(tensors), [owners[index] for index in trained], [casts[index] for index in trained]
        for index, stand_in in zip(trained, _Lend.apply(facts, *[tensors[index] for index in trained]), strict=True):
            lent[index] = stand_in
    return lent


def _stand_in(tensor: Tensor, cast: torch.dtype | None) -> Tensor:
    if cast is None and not tensor.is_inference():
        return tensor.detach()
    return tensor.detach().to(cast or tensor.dtype, copy=True)


def _is_hooked(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _skip_hooks_without_gradient(parameter: Tensor) -> None:
    """For hooks that were added after the forward, when the parameter was in the graph already."""
    before, after = parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}
    before.update({key: lambda grad, hook=hook: None if grad is None else hook(grad) for key, hook in before.items()})
    after.update({key: lambda p, hook=hook: None if p.grad is None else hook(p) for key, hook in after.items()})


class _Busy:
    """Which experts have tokens. The answer travels to the host while the device works on."""

    def __init__(self, ids: Tensor, count: int) -> None:
        flags = torch.zeros(count, dtype=torch.bool, device=ids.device).index_fill_(0, ids.flatten().long(), True)
        self._flags, self._arrived = flags.to("cpu", non_blocking=True), None
        if not ids.is_cpu:
            self._arrived = torch.get_device_module(ids.device).current_stream(ids.device).record_event()

    def read(self) -> list[bool]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._flags.tolist()


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Any, ...], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.busy, ctx.all_tensors, ctx.owners, casts = facts
        ctx.parameters = parameters
        return tuple([_stand_in(parameter, cast) for parameter, cast in zip(parameters, casts, strict=True)])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        """The layer's own backward is queued by now, so the device has work while the host reads the flags."""
        grads = list(given)
        if ctx.busy is not None:
            flags = ctx.busy.read()
            grads = [grad if flags[owner] else None for grad, owner in zip(grads, ctx.owners, strict=True)]
            for parameter, grad in zip(ctx.parameters, grads, strict=True):
                if grad is None and _is_hooked(parameter):
                    _skip_hooks_without_gradient(parameter)
        # A slice that becomes a parameter's `.grad` keeps the whole stack alive, which pays only if nearly all do.
        new = [i for i, grad in enumerate(grads) if grad is not None and ctx.parameters[i].grad is None]
        if 8 * len(new) < 7 * ctx.all_tensors:
            for i in new:
                grads[i] = grads[i].clone()  # type: ignore[union-attr]
        return None, *grads
