"""Have a checkpoint's recomputation take the path that its forward took.

Non-reentrant checkpointing raises unless both passes save the same tensors, and fused code saves others than the
original does. In between, a mode may have ended, a hook may have been removed, or moepatch applied or reverted.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.patching.site import Restore, Site

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_NOT_PATCHED = "a checkpoint repeats a forward that ran before the patch was on"


class Phase(enum.Enum):
    """With regard to non-reentrant checkpointing."""

    FORWARD = enum.auto()
    RECOMPUTATION = enum.auto()
    NO_HOOKS = enum.auto()
    OTHER_HOOKS = enum.auto()


_PHASES = {"_checkpoint_hook": Phase.FORWARD, "_recomputation_hook": Phase.RECOMPUTATION}
Decision = TypeVar("Decision")


class _Thread(threading.local):
    reasons: dict[str, list[Any]] | None = None
    """In a recomputation: what is left of its forward's record."""


_thread = _Thread()


class _Recompute:
    """Takes the place of a checkpoint's function, and holds the record of its forward."""

    def __init__(self, function: Callable[..., Any], restore: Restore) -> None:
        self._function, self._restore = function, restore
        self.reasons: dict[str, list[Any]] = {}
        """By target, what each call decided: mostly the reason for which it declined, or `None`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.reasons = _thread.reasons, {target: list(calls) for target, calls in self.reasons.items()}
        try:
            with self._restore():
                return self._function(*args, **kwargs)
        finally:
            _thread.reasons = outer


def declines(site: Site, reason: str | None, *, expected: bool = False) -> bool:
    """Decline the call if there is a `reason`. A recomputation goes by the reason that its forward had."""
    reason = as_in_forward(site, reason)
    if reason is not None:
        ops.decline(site, reason, expected=expected or reason == _NOT_PATCHED)
    return reason is not None


def phase() -> Phase:
    """A checkpoint is found through its saved-tensor hooks. Under other hooks, it does not see what is saved."""
    hooks = _saved_tensor_hooks(True)
    if hooks is None:
        return Phase.NO_HOOKS
    return _PHASES.get(getattr(hooks[0], "__qualname__", "").partition(".")[0], Phase.OTHER_HOOKS)


def will_stop_early() -> bool:
    """Whether this is a checkpoint's forward, whose recomputation will end as the last tensor is saved."""
    return phase() is Phase.FORWARD and bool(_frame().early_stop)


def _frame() -> Any:
    """The checkpoint's own record, in its forward."""
    pack: Any = _saved_tensor_hooks(True)[0]
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


def as_in_forward(site: Site, reason: Decision) -> Decision | str:
    """`reason`; but in a recomputation, the one that the forward had at this point."""
    now = None if is_dynamo_compiling() else phase()
    if now is Phase.FORWARD:
        frame = _frame()
        if not isinstance(frame.recompute_fn, _Recompute):
            frame.recompute_fn = _Recompute(frame.recompute_fn, site.snapshot())
        frame.recompute_fn.reasons.setdefault(site.target, []).append(reason)
    elif now is Phase.RECOMPUTATION:
        left = (_thread.reasons or {}).get(site.target)
        return left.pop(0) if left else _NOT_PATCHED
    return reason
