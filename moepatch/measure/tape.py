"""Make several runs of a model choose the same experts.

In bf16 some tokens tie at the top-k boundary, and one flip changes a gradient by far more than any kernel's
rounding. So the patched run's choices are recorded, and forced on the runs that it is compared with.

The tape holds one entry for each decision that stock makes, in order: every `topk`, a sparse attention's too; the
jitter that routers draw with `uniform_`; and the maxima and comparisons of Phi-MoE's `sparsemixer`, which samples.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moepatch import ops
from moepatch.errors import MoepatchError
from moepatch.ops.modes import LetsKernelsRun
from moepatch.ops.router import best_groups, keys_of, within

_KINDS: dict[Any, str] = {
    torch.topk: "topk",
    Tensor.topk: "topk",
    Tensor.uniform_: "noise",
    Tensor.max: "max",
    Tensor.gt: "comparison",
    Tensor.__gt__: "comparison",
}
_NEAR_TIE = 1e-3
"""Ten times the error that an fp32 run may have, as a share of a token's largest key."""


class _Decision(NamedTuple):
    kind: str
    result: Tensor | None
    """Indices, a mask or noise. `None` leaves the call free."""
    fused: bool = False
    counted: bool = True
    """Whether it is a token's final choice, and not a step towards it."""


class RoutingTape:
    def __init__(self) -> None:
        self._decisions: list[_Decision] = []
        self.wrong = 0
        """Tokens for which a fused router did not pick a top-k of its own keys, or in fp32 nearly one of stock's."""
        self.tokens = 0
        self.flips = 0
        """Of `tokens`, how many would have chosen other experts in the last replay."""

    @contextmanager
    def record(self) -> Iterator[None]:
        fused_route = ops.route

        def route(site: Any, logits: Tensor, spec: Any, dtype: Any, bias: Any = None, keys: Any = None) -> Any:
            before = len(self._decisions)
            routed = fused_route(site, logits, spec, dtype, bias, keys)
            if routed is not None:
                # In place of the calls of `topk` that the op's definition has made.
                self._decisions[before:] = self._as_stock_decides(keys_of(logits, bias, keys), spec, routed[1])
            return routed

        def keep(kind: str, values: Tensor, dim: int, free: Any) -> Any:
            self._decisions.append(_Decision(kind, free.clone() if isinstance(free, Tensor) else free.indices))
            return free

        with mock.patch.object(ops, "route", route), _OnDecision(keep):
            yield

    def _as_stock_decides(self, keys: Tensor, spec: ops.RouterSpec, ids: Tensor) -> list[_Decision]:
        """Check a fused router's choice. With groups, stock first ranks each one's members and then the groups."""
        steps = []
        if spec.groups is not None:
            kept = best_groups(keys, spec.groups)
            keys = within(keys, spec.groups, kept)
            steps = [_Decision("topk", None)] * (spec.groups.best > 1) + [_Decision("topk", kept, True, False)]
        best = keys.sort(1, descending=True).values[:, : spec.k]
        repeated = (ids.sort(1).values.diff(dim=1) == 0).any(1)
        self.wrong += int(((keys.gather(1, ids) != best).any(1) | repeated).sum())
        return [*steps, _Decision("topk", ids, True)]

    @contextmanager
    def replay(self, *, fp32: bool = False) -> Iterator[None]:
        """The scores are still gathered from the live router, so it gets its gradient.

        If both runs are in `fp32`, only a near tie excuses a fused choice that stock would not make. That catches a
        router that is described wrongly, for example without its bias.
        """
        decisions = iter(self._decisions)
        self.tokens = self.flips = 0

        def force(kind: str, values: Tensor, dim: int, free: Any) -> Any:
            decision, own = next(decisions, None), free if isinstance(free, Tensor) else free.indices
            if decision is not None and decision.result is None and decision.kind == kind:
                return free
            if (
                decision is None
                or decision.result is None
                or (decision.kind, decision.result.numel()) != (kind, own.numel())
            ):
                raise MoepatchError("the patched and the stock model do not route in the same sequence")
            recorded = decision.result.view_as(own)
            if isinstance(free, Tensor):
                return free.copy_(recorded)
            if own.ndim < values.ndim:  # `max` has dropped the dimension
                return type(free)((values.gather(dim, recorded.unsqueeze(dim)).squeeze(dim), recorded))
            forced = values.gather(dim, recorded)
            if kind == "topk" and decision.counted:
                flipped = (recorded.sort(dim).values != own.sort(dim).values).any(dim)
                self.tokens, self.flips = self.tokens + flipped.numel(), self.flips + int(flipped.sum())
            if fp32 and decision.fused:
                margin = _NEAR_TIE * values.nan_to_num(neginf=0).abs().amax(dim)
                self.wrong += int((forced.amin(dim) < free.values.amin(dim) - margin).sum())
            return type(free)((forced, recorded))

        with _OnDecision(force):
            yield


class _OnDecision(TorchFunctionMode, LetsKernelsRun):
    """Passes the result of each deciding call through `handler(kind, input, dim, result)`."""

    def __init__(self, handler: Callable[[str, Tensor, int, Any], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = _KINDS.get(func)
        if kind is None:
            return result
        caller = _caller()
        if kind in ("max", "comparison") and caller.f_code.co_name != "sparsemixer":
            return result
        # A fused forward may look up what a stock router has chosen. Stock has no such call.
        if kind == "topk" and caller.f_globals.get("__name__", "").startswith(
            ("moepatch.hf.forwards.", "moepatch.hf.experts.")
        ):
            return result
        place = 2 if kind == "topk" else 1
        return self._handler(kind, args[0], args[place] if len(args) > place else (kwargs or {}).get("dim", -1), result)


def _caller() -> FrameType:
    """The frame that made the call, beyond those of the modes that it has passed through."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame
