"""All that the tools do to one layer's routing, as a function of tensors and numbers.

It reads and keeps no state. So a hook can run it, and a replay of the `layer` group can hold a recording of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.ops import router_controls as controls
from moepatch.patching.site import Site
from moepatch.routing.layers import Layer, Routing
from moepatch.routing.weighing import Weighing


class Steering(NamedTuple):
    """What the tools ask of one pass through a layer. It is done in this order."""

    given: Tensor | None = None
    """int16 [T, K]: the experts to take, or a row of -1."""
    weight_norm: float | None = None
    capacity_factor: float | None = None
    balance_loss: float = 0.0
    z_loss: float = 0.0
    real: Tensor | None = None
    """bool [T]: the tokens that capacity and the losses count, if not all."""
    total: Callable[[Tensor], Tensor] | None = None
    """From this rank's counts [E], those that the balancing loss goes by."""

    @property
    def needs_logits(self) -> bool:
        return self.given is not None or bool(self.balance_loss or self.z_loss)


NOTHING = Steering()


class Outcome(NamedTuple):
    ids: Tensor | None
    """A replay gives them only if an observer is on, since each of its results costs the host time."""
    differs: Tensor | None = None
    """bool [T]: the tokens whose experts were replaced."""
    dropped: Tensor | None = None
    """bool [T, K]"""
    loss: Tensor | None = None
    """With the coefficients."""
    terms: Tensor | None = None
    """[2]: the balancing loss and the z-loss, without them."""


def steer(layer: Layer, steering: Steering, routing: Routing) -> tuple[Tensor, Tensor, Outcome]:
    """The new ids and weights, and all else. Where the router's kernel has run, so do the tools'."""
    if steering is NOTHING:
        return routing.ids, routing.weights, Outcome(routing.ids)
    (ids, weights, logits), weighing = routing, layer.weighing
    site = weighing.fused_site(weights) if ids.dtype is torch.int64 else None
    differs = dropped = loss = terms = None
    if steering.given is not None:
        assert logits is not None
        weights, ids, differs = _force(site, weighing, logits, weights, ids, steering.given)
    if steering.weight_norm is not None:
        normalize = functools.partial(_normalize, p=steering.weight_norm)
        weights = weighing.renormalized(weights.float(), ids, normalize).to(weights.dtype)
    if steering.capacity_factor is not None:
        arguments = ids, weights, steering.real, layer.experts, steering.capacity_factor
        found = None if site is None else controls.overflow(site, *arguments)
        weights, dropped = found or controls.capped(*arguments)  # the id stays: stock's experts know no id for "none"
    if steering.balance_loss or steering.z_loss:
        assert logits is not None
        logits = logits if logits.shape[1] == layer.experts else logits[:, : layer.experts]
        loss, terms = _losses(site, weighing, logits, ids, steering)
    return ids, weights, Outcome(ids, differs, dropped, loss, terms)


def _force(
    site: Site | None, weighing: Weighing, logits: Tensor, weights: Tensor, ids: Tensor, given: Tensor
) -> controls.Forced:
    description, holder, _, _ = weighing
    if site is not None and description.finish is None:
        scores = logits if description.scores is None else description.scores(holder, logits)
        if found := controls.force(site, scores, description.spec(holder), weights, ids, given):
            return found
    return controls.forced(functools.partial(weighing.weigh, logits), weights, ids, given)


def _losses(site: Site | None, weighing: Weighing, logits: Tensor, ids: Tensor, steering: Steering) -> controls.Losses:
    probabilities = weighing.probabilities(logits) if steering.balance_loss else None
    arguments = logits, probabilities, ids, steering.real, steering.balance_loss, steering.z_loss
    if site is not None and steering.total is None and (found := controls.router_losses(site, *arguments)):
        return found
    return controls.losses_of(*arguments, steering.total)


def _normalize(weights: Tensor, p: float) -> Tensor:
    # Dividing by the largest first keeps a high power of small weights from underflowing.
    weights = weights / weights.detach().amax(1, keepdim=True).clamp(min=1e-30)
    return weights / torch.linalg.vector_norm(weights, p, dim=1, keepdim=True).clamp(min=1e-30)
