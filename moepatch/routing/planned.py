"""Have a replay of the `layer` group do the work of a block's hooks, so that the layer need not be cut at the block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from moepatch.hf.layer.steered import Request
from moepatch.patching.rehearsal import NotReplayableError
from moepatch.routing.layers import Layer, Routing
from moepatch.routing.steering import Outcome, Steering, steer
from moepatch.routing.taps import Needs, Tap
from moepatch.routing.tools import Forward, Place


class Planner:
    """`current` gives the tower's forward, or `None` if no tool takes part in it."""

    def __init__(self, place: Place, current: Callable[[], Forward | None]) -> None:
        self._place, self._current = place, current

    def request(self, like: Tensor) -> Request | None:
        forward = self._current()
        if forward is None:
            return None
        shape, found = forward.shape, like.shape
        if shape is None or len(found) < 2 or (found[0], found[1]) != shape:  # slicing a `Size` is slow
            raise NotReplayableError("the routing tools cannot tell how many tokens it routes")
        steering = forward.steering(self._place, shape[0] * shape[1], like.device)
        return Request(_STAND_INS[forward.observed], steering, functools.partial(self._report, forward))

    def _report(self, forward: Forward, outcome: tuple[Any, ...], carrier: Tensor | None) -> None:
        carried = forward.report(self._place, Outcome(*outcome), carrier)
        assert carried is carrier, "the router losses must get their gradient from the replay itself"


class _Rehearsed:
    """Takes the place of a `Forward` while a replay is recorded."""

    only_watched, jitter, gradient_scale, dropped = False, 0.0, 1.0, None

    def __init__(self, steering: Steering, outcomes: list[Any], observed: bool) -> None:
        self._steering, self._outcomes, self._observed = steering, outcomes, observed
        self.needs_logits = steering.needs_logits

    def route(self, place: Place, routing: Routing) -> tuple[Tensor, Tensor]:
        ids, weights, outcome = steer(place.layer, self._steering, routing)
        self._outcomes.append(tuple(outcome if self._observed else outcome._replace(ids=None)))
        return ids, weights


@contextmanager
def _stand_in(observed: bool, block: nn.Module, values: tuple[Any, ...], outcomes: list[Any]) -> Iterator[None]:
    forward = _Rehearsed(Steering(*values), outcomes, observed)
    tap = Tap(Place(Layer(block, 0), 0), lambda: forward)
    tap.fit(Needs(logits=forward.needs_logits))
    try:
        yield
    finally:
        tap.remove()


_STAND_INS = {observed: functools.partial(_stand_in, observed) for observed in (False, True)}
"""A recording is looked up by the identity of its stand-in."""
