"""Have a recomputation see what its forward saw.

Backward may run after a `with` block has ended, and after other forwards. So the state is captured when
`torch.utils.checkpoint` receives its function, and restored around each later call of that function. The two places
patched here serve transformers' checkpointing, `checkpoint_wrapper` and the composable `checkpoint` alike.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint

Restore = Callable[[], AbstractContextManager[None]]


class _Thread(threading.local):
    first_passes = 0


_thread = _Thread()


def in_backward() -> bool:
    """Grad mode cannot tell a recomputation from a forward."""
    return bool(torch._C._current_graph_task_id() != -1)


def gradient_wanted() -> bool:
    """Reentrant checkpointing turns grad mode off for a forward that it will differentiate all the same."""
    return torch.is_grad_enabled() or _thread.first_passes > 0


class Binding:
    """Patches torch between `install` and `remove`. `capture` gives the way back to the present, or `None`."""

    def __init__(self, capture: Callable[[], Restore | None]) -> None:
        self._capture = capture
        self._patches: dict[tuple[type, str], tuple[Any, Any]] = {}

    def install(self) -> None:
        module = torch.utils.checkpoint
        self._patch(module.CheckpointFunction, "forward", self._reentrant)
        self._patch(module._CheckpointFrame, "__init__", self._non_reentrant)

    def remove(self) -> None:
        """A patch that someone has wrapped stays, and does nothing while there is no state to capture."""
        for (owner, name), (original, ours) in list(self._patches.items()):
            if vars(owner)[name] is ours:
                setattr(owner, name, original)
                del self._patches[owner, name]

    def _patch(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._patches:
            self._patches[owner, name] = vars(owner)[name], wrap(getattr(owner, name))
            setattr(owner, name, self._patches[owner, name][1])

    def _bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        restore = self._capture()
        if restore is None:
            return function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with restore():
                return function(*args, **kwargs)

        return recompute

    def _reentrant(self, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
            bound = self._bind(function)
            _thread.first_passes += 1
            try:
                outputs = original(ctx, function, *args)
            finally:
                _thread.first_passes -= 1
            ctx.run_function = bound
            return outputs

        return staticmethod(forward)

    def _non_reentrant(self, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def initialise(frame: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(frame, self._bind(function), *args, **kwargs)

        return initialise
