"""transformers' hooks for `output_router_logits` and its like. They stay on a model from their first use onwards."""

from __future__ import annotations

from types import FunctionType
from typing import Any

_HOME = "transformers.utils.output_capturing"
RECORDERS = ("transformers.utils.", "torch.distributed.fsdp.")
"""Their hooks write to no input, and a weight that they take away is back for the backward."""


def only_captures(hook: Any) -> bool:
    return type(hook) is FunctionType and hook.__module__ == _HOME


def takes_attention_weights(hook: Any) -> bool:
    return only_captures(hook) and _setting(hook, "index") == 1


def is_collecting(hook: Any) -> bool:
    """Whether the model's call under way has asked for the hook's output. It may have, if the hook is of a new kind."""
    collector, key = hook.__globals__.get("_active_collector"), _setting(hook, "key")
    return collector is None or key is None or key in (collector.get() or ())


def _setting(hook: FunctionType, name: str) -> Any:
    names = hook.__code__.co_freevars
    return hook.__closure__[names.index(name)].cell_contents if hook.__closure__ and name in names else None
