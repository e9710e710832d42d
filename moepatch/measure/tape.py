"""Make several runs of a model choose the same experts.

In bf16 some tokens tie at the top-k boundary, and one flip changes a gradient by far more than any kernel's
rounding. So the patched run's choices are recorded, and forced on the runs that it is compared with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moepatch import ops
from moepatch.errors import MoepatchError
from moepatch.ops.modes import LetsKernelsRun


class RoutingTape:
    def __init__(self) -> None:
        self._choices: list[Tensor] = []
        self.wrong = 0
        """Tokens for which the fused router did not pick a top-k of its own logits. No tie excuses that."""
        self.tokens = 0
        self.flips = 0
        """Of `tokens`, how many would have chosen other experts in the last replay."""

    @contextmanager
    def record(self) -> Iterator[None]:
        fused_route = ops.route

        def route(site: Any, logits: Tensor, k: int, *rest: Any) -> Any:
            routed = fused_route(site, logits, k, *rest)
            if routed is not None:
                ids, best = routed[1], logits.detach().sort(1, descending=True).values[:, :k]
                repeated = (ids.sort(1).values.diff(dim=1) == 0).any(1)
                self.wrong += int(((logits.detach().gather(1, ids) != best).any(1) | repeated).sum())
                self._choices.append(ids)
            return routed

        def keep(values: Tensor, dim: int, free: Any) -> Any:
            self._choices.append(free.indices)
            return free

        with mock.patch.object(ops, "route", route), _OnTopK(keep):
            yield

    @contextmanager
    def replay(self) -> Iterator[None]:
        """The scores are still gathered from the live router, so it gets its gradient."""
        choices = iter(self._choices)
        self.tokens = self.flips = 0

        def force(values: Tensor, dim: int, free: Any) -> Any:
            ids = next(choices, None)
            if ids is None or ids.numel() != free.indices.numel():
                raise MoepatchError("the patched and the stock model do not route in the same sequence")
            ids = ids.view_as(free.indices)
            flipped = (ids.sort(dim).values != free.indices.sort(dim).values).any(dim)
            self.tokens, self.flips = self.tokens + flipped.numel(), self.flips + int(flipped.sum())
            return torch.return_types.topk((values.gather(dim, ids), ids))

        with _OnTopK(force):
            yield


class _OnTopK(TorchFunctionMode, LetsKernelsRun):
    """Every stock router, in every family and release, chooses with `torch.topk`."""

    def __init__(self, handler: Callable[[Tensor, int, Any], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        return self._handler(args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1), result)
