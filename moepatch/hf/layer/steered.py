"""How a replay serves the routing tools, whose hooks are the only ones that change what it computes.

Such a hook has a `planner`. That says beforehand what the hooks would do, in tensors and numbers, which become inputs
of the replay. The recording is made with stand-ins for the hooks, and what those find out becomes its results.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

StandIn = Callable[[nn.Module, tuple[Any, ...], list[Any]], AbstractContextManager[None]]
"""(a new block, the values, a list): hooks the block, and has its call add the outcome to the list, as a tuple."""


class Request(NamedTuple):
    """For one call of a block."""

    stand_in: StandIn
    values: tuple[Any, ...]
    report: Callable[[tuple[Any, ...], Any], None]
    """(the outcome, the part's result that has a gradient or `None`)

    The recomputation of a non-reentrant checkpoint repeats the forward's values, and reports nothing.
    """


class Planner(Protocol):
    def request(self, like: Tensor) -> Request | None:
        """`like` is an input of the part, [batch, seq, ...]. `None` if no tool takes part in this forward.

        Raises:
            NotReplayableError: If the hooks themselves must run.
        """


def planner_of(hook: Any) -> Planner | None:
    return hook.planner if type(hook).__module__ == "moepatch.routing.hooks" else None
