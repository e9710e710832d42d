"""What a tool can do to a tower, and what it knows of the forward that is under way."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moepatch.errors import MoepatchError, MoepatchWarning
from moepatch.routing import checkpointers, checkpoints, hooks, selective
from moepatch.routing.layers import Layer, Routing, unsupported
from moepatch.routing.loans import Loan
from moepatch.routing.steering import NOTHING, Outcome, Steering, steer

REPLAY, CONTROL, OBSERVE = range(3)
"""The stages, in the order in which they see a layer's routing."""


class Place(NamedTuple):
    """One pass through a layer."""

    layer: Layer
    slot: int
    """Among the tower's MoE layers."""
    visit: int = 0
    """Which of the layer's `passes` this is."""


class Tool:
    """A tool's part in one tower."""

    stage = OBSERVE
    needs_logits = False
    reweighs = False
    """It computes weights as the router would."""
    needs_one_visit = False
    """It keeps one value for each pass through a layer, which a loop that moepatch does not know would mix up."""
    needs_grad_mode = False
    """It treats a forward without gradients differently."""
    asks_alike = False
    """Within a forward, what it asks depends only on the number of tokens and their device."""
    jitter = 0.0
    gradient_scale = 1.0

    def hook(self) -> list[hooks.Undo]:
        """Add any hooks outside the tower. They stay as long as the tower's, so recomputations have them too."""
        return []

    def begin(self, forward: Forward) -> None:
        """Before the first layer."""

    def resume(self, forward: Forward) -> None:
        """In place of `begin`, when a reentrant checkpoint around the tower repeats the forward."""

    def ask(self, forward: Forward, place: Place, tokens: int, device: torch.device) -> dict[str, Any]:
        """Its fields of the layer's `Steering`. It may be asked again, and observers are not asked."""
        return {}

    def note(self, forward: Forward, place: Place, outcome: Outcome) -> None:
        """Once for each pass: recomputations are left out."""

    def carry(self, forward: Forward, loss: Tensor, carrier: Tensor) -> Tensor:
        """`carrier`, whose backward also differentiates the layer's `loss`."""
        return carrier

    def end(self, forward: Forward) -> None:
        """After the last layer, unless someone calls the layers one by one."""


class Progress(Protocol):
    """How far a forward has come. Its tower keeps that, since a recomputation starts from an earlier point."""

    def draw(self, like: Tensor, width: float) -> Tensor:
        """The next noise, from -width to width."""

    def visit(self, slot: int) -> int:
        """Count a pass through a looped layer, and give the number of earlier ones."""


class Forward:
    """One call of a tower. Recomputations of its layers get this very object."""

    def __init__(
        self,
        progress: Progress,
        tools: tuple[Tool, ...],
        training: bool,
        shape: tuple[int, ...] | None = None,
        real: Tensor | None = None,
        cache: Any = None,
        rows: Tensor | None = None,
    ) -> None:
        self._progress, self.tools = progress, tools
        self.steered, self.observed = tools[0].stage != OBSERVE, tools[-1].stage == OBSERVE
        self.differentiated = _gradient_wanted(self.steered)
        self.training = training and (self.differentiated or cache is None)
        """The tower's mode, except in `generate()`, which RL loops call without leaving training mode."""
        self.learning = training and self.differentiated
        self.shape = shape
        """(batch, sequence), where the call shows them."""
        self.cache = cache
        """The call's key-value cache, if any."""
        self.rows = rows
        """bool [batch * sequence]: the tokens that this tower routes, if not all."""
        self.unpadded = real
        """bool [batch * sequence], where the call shows padding."""
        self.notes: dict[Tool, Any] = {}
        """What each tool keeps for the layers and their recomputations."""
        self.visited: set[tuple[int, int]] = set()
        """The slot and the pass of each layer that has routed."""
        self.dropped: Tensor | None = None
        """bool [T, K]: the slots that the present layer has dropped."""
        self.lookout: Loan | None = None
        """Keeps the tower hooked, if the forward ran under saved-tensor hooks that may rerun its layers."""
        self.needs_logits = any(tool.needs_logits for tool in tools)
        self.only_watched = not self.steered and not self.needs_logits
        self.gradient_scale = next((tool.gradient_scale for tool in tools if tool.stage == CONTROL), 1.0)
        self.jitter = max(tool.jitter for tool in tools) if self.training else 0.0
        self._steering = [tool for tool in tools if tool.stage != OBSERVE]
        self._asks_alike = all(tool.asks_alike for tool in self._steering)
        self._last_steering: tuple[int, torch.device, Steering] | None = None
        self._needs_one_visit = any(tool.needs_one_visit for tool in tools)
        self._real = real if real is None or rows is None else real[rows.to(real.device)]
        for tool in tools:
            tool.begin(self)

    def resume(self) -> None:
        """A first pass cannot see a `no_grad` inside its checkpoint. The recomputation can."""
        if self.differentiated and not _gradient_wanted(self.steered):
            if self.learning and any(tool.needs_grad_mode for tool in self.tools):
                raise MoepatchError(
                    "the model runs under no_grad inside a reentrant checkpoint, where moepatch.routing took it for "
                    "a training forward; move that call out of the checkpoint, or pass use_reentrant=False"
                )
            self.differentiated = False
        for tool in self.tools:
            tool.resume(self)

    def check_checkpointer(self) -> None:
        """For a steered layer. An autograd function may rerun it, whether or not its first pass has gradients on."""
        has_grad = torch.is_grad_enabled()
        if has_grad and torch._C._is_fwd_grad_enabled():  # as it is not inside an autograd function
            return
        if not self.differentiated or (not has_grad and checkpoints.in_first_pass()):
            return
        calls = checkpointers.functions_under_way()
        if other := next((call for call in calls if not call.is_torch and (call.has_backward or not has_grad)), None):
            raise checkpointers.cannot_follow(f"a layer runs inside the autograd function {other.name}")
        if not calls and not has_grad:
            raise checkpointers.cannot_follow("a layer runs without gradients inside a forward that has them")

    def real(self, tokens: int, device: torch.device) -> Tensor | None:
        """Which of a layer's tokens are not padding, as bool [T]. `None` means all."""
        if self._real is not None and self._real.shape[0] != tokens:
            message = "moepatch: the attention mask does not match the tokens that are routed; padding is not left out"
            warnings.warn(message, MoepatchWarning, stacklevel=2)
            self._real = None
        if self._real is not None and self._real.device != device:
            self._real = self._real.to(device)
        return self._real

    @selective.unseen
    def noise(self, like: Tensor) -> Tensor:
        """Around 0 and not 1, near which bf16 has only a few values."""
        return self._progress.draw(like, self.jitter)

    @selective.unseen
    def route(self, place: Place, routing: Routing) -> tuple[Tensor, Tensor]:
        """The ids and their weights."""
        if place.layer.passes > 1:
            place = place._replace(visit=self._progress.visit(place.slot) % place.layer.passes)
        tokens = routing.ids.shape[0]
        ids, weights, outcome = steer(place.layer, self.steering(place, tokens, routing.ids.device), routing)
        return ids, self.report(place, outcome, weights)

    def steering(self, place: Place, tokens: int, device: torch.device) -> Steering:
        if not self._steering:
            return NOTHING
        last = self._last_steering
        if last is not None and last[0] == tokens and last[1] == device:
            return last[2]
        fields: dict[str, Any] = {}
        for tool in self._steering:
            fields |= tool.ask(self, place, tokens, device)
        steering = Steering(**fields) if fields else NOTHING
        if self._asks_alike:
            self._last_steering = tokens, device, steering
        return steering

    def report(self, place: Place, outcome: Outcome, carrier: Any) -> Any:
        """`carrier` is the routing weights, or what is computed from them; or `None` if that has no gradient."""
        self.dropped = outcome.dropped
        visit = place[1:]
        if not checkpoints.recomputing():
            if self._needs_one_visit and visit in self.visited:
                self._refuse_loop(place.layer, outcome.ids)
            for tool in self.tools:
                tool.note(self, place, outcome)
        self.visited.add(visit)
        if outcome.loss is not None and outcome.loss.requires_grad:
            for tool in self._steering:
                carrier = tool.carry(self, outcome.loss, carrier)
        if self.lookout is not None:
            self.lookout.keep_with_graph(carrier)
        return carrier

    def _refuse_loop(self, layer: Layer, ids: Tensor | None) -> None:
        """Unless the layer runs in chunks, which a replay never does."""
        if ids is None or self.shape is None or len(ids) == self.shape[0] * self.shape[1]:
            raise unsupported(
                layer.block,
                "it runs more than once in a forward, which record, replay and balance_scope='ranks' do not allow",
            )


def _gradient_wanted(steered: bool) -> bool:
    if torch.is_grad_enabled() or checkpoints.in_first_pass():
        return True
    calls = [call for call in checkpointers.functions_under_way() if call.has_backward]
    if steered and (other := next((call for call in calls if not call.is_torch), None)):
        raise checkpointers.cannot_follow(f"the model runs inside the autograd function {other.name}")
    return bool(calls)
