"""The training controls: router losses, capacity, jitter, weight normalisation and the experts' gradient scale."""

from __future__ import annotations

import functools
import math
import numbers
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from moepatch.errors import MoepatchError, OptionError
from moepatch.routing import checkpoints, hooks, layers, losses, ranks
from moepatch.routing.backlog import Backlog
from moepatch.routing.config import RoutingConfig
from moepatch.routing.handle import Handle
from moepatch.routing.model_calls import ModelCalls
from moepatch.routing.steering import Outcome
from moepatch.routing.tools import CONTROL, Forward, Place, Tool
from moepatch.routing.towers import Tower

if TYPE_CHECKING:
    from moepatch.routing.ranks import Ranks


class Controls(Handle):
    """What `configure` returns."""

    def __init__(self, model: nn.Module, config: RoutingConfig, group: Ranks) -> None:
        super().__init__()
        if not isinstance(config, RoutingConfig):
            raise OptionError(f"config must be a RoutingConfig, not {type(config).__name__}")
        ranks.check(group)
        stacks = layers.find(model)
        towers = [Tower.of(stack) for stack in stacks]
        if not towers:
            raise OptionError(f"{type(model).__name__} has no MoE layers, so there is nothing to configure")
        if any(tower.has(CONTROL) for tower in towers):
            raise OptionError("the model is already configured; call remove() on that handle first")
        self._control = _Control(
            config, group, {module for stack in stacks for module in stack.path[:-1] or stack.path}
        )
        if self._control.needs_one_visit and any(tower.modality is not None for tower in towers):
            raise OptionError(
                "balance_scope='ranks' needs all ranks to run the same layers, and those for images run only on the "
                "ranks that have an image"
            )
        self._claimed: weakref.WeakSet[losses.Scale] = weakref.WeakSet()
        if config == RoutingConfig():
            return
        for tower in towers:
            self._attach(tower, self._control)

    @torch.compiler.disable(reason="moepatch.routing: call add_to outside the compiled function")
    def add_to(self, loss: Tensor, weight: float | Tensor = 1.0) -> Tensor:
        """For a loss that is computed outside the model. Call `backward` on the result, which has the same value.

        Its gradient is that of `loss + weight * router losses`, for the forwards since the last `add_to`.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise OptionError("loss must be a tensor of one element")
        if isinstance(weight, Tensor) and weight.numel() == 1:
            weight = weight.detach().reshape(())
        elif not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise OptionError(f"weight must be a finite number or a tensor of one element, not {weight!r}")
        differentiated = loss.requires_grad and torch.is_grad_enabled()
        if differentiated or checkpoints.in_first_pass():
            scales = checkpoints.once(self, self._claim)
        if not differentiated:
            return loss
        loss = loss.clone()
        for scale in scales:
            loss.register_hook(scale.follower(weight, chosen=True))
        return loss

    def _claim(self) -> list[losses.Scale]:
        if checkpoints.in_followed_recomputation():  # its forward has claimed, and the open ones are of others
            return []
        scales = list(self._control.open_scales)
        if not scales and not all(scale.spent for scale in self._claimed):
            raise MoepatchError(
                "an earlier add_to has claimed every forward so far, and its weight would count for this loss too; "
                "call add_to once on the sum of the losses, or after each forward"
            )
        self._claimed = weakref.WeakSet(scales)
        self._control.open_scales.clear()
        return scales

    def follow(self, trainer: Any) -> None:
        """Call `add_to` for a `Trainer` that computes its own loss, as TRL's do. Its micro-batches count equally."""
        accelerator = getattr(trainer, "accelerator", None)
        if accelerator is None or not hasattr(trainer, "args"):
            raise OptionError(f"follow takes a transformers Trainer, not {type(trainer).__name__}")

        def backward(original: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
            # Whatever the trainer's rule, the loss that arrives here is this micro-batch's part of the step's.
            steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
            divisor = 1 if trainer.is_deepspeed_enabled else accelerator.gradient_accumulation_steps
            if self._control.open_scales:  # else the trainer's own `compute_loss` has called `add_to`
                loss = self.add_to(loss, divisor / steps)
            return original(loss, **kwargs)

        self._undo.append(hooks.around(accelerator, "backward", backward))

    def losses(self) -> dict[str, float]:
        """This rank's `balance_loss` and `z_loss`, where on, as means over the layers and forwards since the last call.

        They are without their coefficients. This waits for the device.
        """
        return self._control.means()


def configure(model: nn.Module, config: RoutingConfig, *, group: Ranks = None) -> Controls:
    """Put the controls on every MoE layer of the model, until `remove()`.

    Args:
        model: The model as the training loop calls it, with PEFT's wrapper if it has one.
        group: The process group or device mesh that `balance_scope="ranks"` sums over. The default is all ranks.
    """
    return Controls(model, config, group)


class _Control(Tool):
    stage = CONTROL

    def __init__(self, config: RoutingConfig, group: Ranks, models: set[nn.Module]) -> None:
        self._config, self._group = config, group
        self.jitter, self.reweighs = config.jitter, config.weight_norm is not None
        self.needs_logits = config.balance_loss > 0 or config.z_loss > 0
        self.needs_grad_mode = self.needs_logits
        self.needs_one_visit = config.balance_loss > 0 and config.balance_scope == "ranks"
        self.asks_alike = not self.needs_one_visit
        self.gradient_scale = config.expert_grad_scale
        self.open_scales: weakref.WeakSet[losses.Scale] = weakref.WeakSet()
        """Of the forwards that `add_to` has not claimed. Each lives as long as its graph."""
        self._calls = ModelCalls(models)
        self._terms = Backlog(self._add_terms)
        self._sums: dict[torch.device, Tensor] = {}
        """[2], as `Outcome.terms`, of `_passes` through layers."""
        self._passes = 0

    def hook(self) -> list[hooks.Undo]:
        return self._calls.hook() if self.needs_logits else []

    def begin(self, forward: Forward) -> None:
        if self.needs_logits and forward.learning:
            scale = losses.Scale()
            forward.notes[self] = scale, {}
            if not checkpoints.recomputing():
                self.open_scales.add(scale)
            self.resume(forward)

    def resume(self, forward: Forward) -> None:
        if self in forward.notes:
            self._calls.add(forward.notes[self][0])

    def ask(self, forward: Forward, place: Place, tokens: int, device: torch.device) -> dict[str, Any]:
        config, fields = self._config, dict[str, Any]()
        if config.capacity_factor is not None and forward.training:
            fields["capacity_factor"] = config.capacity_factor
        if self in forward.notes:
            fields.update(balance_loss=config.balance_loss, z_loss=config.z_loss)
            if self.needs_one_visit:
                fields["total"] = functools.partial(self._over_ranks, forward.notes[self][1], place)
        if fields:
            fields["real"] = forward.real(tokens, device)
        if config.weight_norm is not None:
            fields["weight_norm"] = config.weight_norm
        return fields

    def _over_ranks(self, kept: dict[Place, Tensor], place: Place, counts: Tensor) -> Tensor:
        """They are kept, so that a recomputation needs no other rank."""
        if place not in kept or not checkpoints.recomputing():
            kept[place] = ranks.total(counts, self._group)
        return kept[place]

    def note(self, forward: Forward, place: Place, outcome: Outcome) -> None:
        if outcome.terms is not None:
            self._terms.add(forward, place.slot, outcome.terms)

    def carry(self, forward: Forward, loss: Tensor, carrier: Tensor) -> Tensor:
        return losses.ride(carrier, loss, forward.notes[self][0])

    def end(self, forward: Forward) -> None:
        self._terms.flush()

    def _add_terms(self, forward: Forward, first: int, terms: Tensor) -> None:
        self._sums[terms.device] = terms.sum(0) + self._sums.get(terms.device, 0)
        self._passes += len(terms)

    def means(self) -> dict[str, float]:
        self._terms.flush()
        sums, passes, self._sums, self._passes = self._sums, self._passes, {}, 0
        means = {"balance_loss": 0.0, "z_loss": 0.0} if passes else {}
        for part in sums.values():
            means = {name: means[name] + total / passes for name, total in zip(means, part.tolist(), strict=True)}
        return {name: mean for name, mean in means.items() if getattr(self._config, name)}
