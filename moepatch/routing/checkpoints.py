"""Have a recomputation see what its forward saw.

Backward may run after a `with` block has ended, and after other forwards. So the state is captured when
`torch.utils.checkpoint` receives its function, and restored around each later call of that function. The two places
patched here serve transformers' checkpointing, `checkpoint_wrapper` and the composable `checkpoint` alike.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

Restore = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""(function, args, kwargs): calls it in the state that was captured."""
_Value = TypeVar("_Value")
_Kept = dict[object, list[Any]]


class _Thread(threading.local):
    first_passes: tuple[_Kept, ...] = ()
    """What `once` has given in each reentrant checkpoint that is under way and will be recomputed."""
    left: _Kept | None = None
    """In a recomputation: what `once` has yet to give again."""


_thread = _Thread()


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def recomputing() -> bool:
    """Grad mode cannot tell. Reading a saved tensor sets off a recomputation even outside a backward."""
    return torch._C._current_graph_task_id() != -1 or _thread.left is not None


def in_followed_recomputation() -> bool:
    return _thread.left is not None


def in_first_pass() -> bool:
    """Reentrant checkpointing turns grad mode off for a forward that it will differentiate all the same."""
    return bool(_thread.first_passes)


def region() -> object:
    """The same object throughout a reentrant first pass or a recomputation, and another outside it."""
    return _thread.first_passes[-1] if _thread.first_passes else _thread.left


def once(key: object, make: Callable[[], _Value]) -> _Value:
    """`make()`; but a reentrant recomputation, whose graph replaces that of its first pass, gets what that pass got."""
    left = None if _thread.left is None else _thread.left.get(key)
    value: _Value = left.pop(0) if left else make()
    for kept in _thread.first_passes:
        kept.setdefault(key, []).append(value)
    return value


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

    def _bind(self, function: Callable[..., Any], kept: _Kept) -> Callable[..., Any]:
        restore = self._capture()
        if restore is None:
            return function

        def recompute(*args: Any, **kwargs: Any) -> Any:
            before = _thread.first_passes, _thread.left
            _thread.first_passes = ()
            _thread.left = {key: list(values) for key, values in kept.items()} if kept else {}
            try:
                return restore(function, args, kwargs)
            finally:
                _thread.first_passes, _thread.left = before

        return recompute

    def _reentrant(self, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
            kept: _Kept = {}
            bound, outer = self._bind(function, kept), _thread.first_passes
            if outer or ctx.next_functions:  # it has none under `no_grad`
                _thread.first_passes = (*outer, kept)
            try:
                outputs = original(ctx, function, *args)
            finally:
                _thread.first_passes = outer
            ctx.run_function = bound
            return outputs

        return staticmethod(forward)

    def _non_reentrant(self, original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def initialise(frame: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(frame, self._bind(function, {}), *args, **kwargs)

        return initialise
