"""How the gradient of the router's losses joins the main loss's.

Under reentrant checkpointing nothing computed in a layer's first pass has a gradient, so the losses cannot be
collected and added. Each rides on its layer's routing weights instead, or on the replay that has them inside, and is
told in backward how much it counts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch.errors import MoepatchError
from moepatch.hf.layer.replayed import supply_gradient
from moepatch.routing import checkpoints


class Scale:
    """How much one forward's router losses count: the gradient that reaches its main loss, times a weight."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        self.spent = False
        """Whether a backward has reached the routers since `value` was set."""
        self._chosen_in = -1

    def follower(self, weight: Tensor | float, *, chosen: bool) -> Callable[[Tensor | None], None]:
        """A hook for a loss. One that the user has `chosen` outranks the model's own, which may be a part of it."""
        # A reentrant recomputation has a backward of its own, inside the one that may have met the chosen loss.
        inner = checkpoints.recomputing()

        def note(grad: Tensor | None) -> None:
            backward = torch._C._current_graph_task_id()
            if grad is None or (not chosen and (self._chosen_in != -1 if inner else self._chosen_in == backward)):
                return
            self.value, self.spent = grad.detach().float().sum() * weight, False
            self._chosen_in = backward if chosen else -1
            torch.autograd.Variable._execution_engine.queue_callback(self._settle)

        return note

    def spend(self, device: torch.device) -> Tensor:
        """The gradient of a layer's loss."""
        if self.value is None:
            raise MoepatchError(
                "the router's losses cannot follow the main loss, because it is not the one that the configured model "
                "returned. With a trainer such as TRL's, call controls.follow(trainer); in your own loop, call "
                "backward on controls.add_to(loss). With PEFT, configure the wrapped model."
            )
        self.spent = True
        return self.value.to(device)

    def _settle(self) -> None:
        """A later backward through the same graph, from something other than the loss, must not add them again."""
        self._chosen_in = -1
        if self.spent and self.value is not None:
            self.value = torch.zeros_like(self.value)


def ride(carrier: Tensor, loss: Tensor, scale: Scale) -> Tensor:
    """`carrier`, whose backward also differentiates `loss`. Results of one replay need no node to join them."""
    if supply_gradient(loss, functools.partial(scale.spend, loss.device)):
        return carrier
    return _apply(carrier, loss, scale)


class _Ride(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Scale) -> Tensor:
        ctx.scale = scale
        return carrier.detach()  # FSDP2 hooks a layer's output, and a view loses its hooks when it is written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.scale.spend(grad.device), None


_apply = super(torch.autograd.Function, _Ride).apply  # without the Python that only `torch.func` needs
