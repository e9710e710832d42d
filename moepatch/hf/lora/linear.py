"""Read the adapter out of one of PEFT's wrappers of a Linear.

A list of experts has several hundred of them, so this file reads instance dictionaries: attribute access on an
`nn.Module` costs several times as much.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from moepatch.ops import Factors
from moepatch.ops.scalars import as_float, not_a_number

IsIntercepted = Callable[[nn.Module, dict[str, Any]], bool]
TO_UNMERGE = "an adapter was disabled while merged, and PEFT has yet to unmerge it"


class Adapter(NamedTuple):
    factors: Factors
    dropout: nn.Module | None
    """`None` if it leaves the input as it is."""


def read_adapter(wrapper: Any, state: dict[str, Any], is_intercepted: IsIntercepted) -> Adapter | str | None:
    """What the wrapper adds to its base layer: one adapter, nothing, or the reason why PEFT's code must run.

    `state` is the wrapper's `__dict__`.
    """
    if wrapper.disable_adapters:
        return TO_UNMERGE if wrapper.merged else None
    if wrapper.merged:
        return None
    children = state["_modules"]
    every_a, name = children["lora_A"]._modules, None
    for active in wrapper.active_adapters:
        if active in every_a:
            if name is not None:
                return "several adapters are active, and an adapter is fused only alone"
            name = active
    if name is None:
        return None
    if state["use_dora"].get(name) or name in state.get("lora_variant", ()):
        return "an adapter is DoRA or another variant of LoRA"
    a, b = _matrix(every_a[name], is_intercepted), _matrix(children["lora_B"]._modules[name], is_intercepted)
    if isinstance(a, str):
        return a
    if isinstance(b, str):
        return b
    dropout = children["lora_dropout"]._modules[name]
    if is_intercepted(dropout, dropout.__dict__):
        return "an adapter's dropout has a hook"
    if type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p)):
        dropout = None
    scale = as_float(state["scaling"][name])
    return not_a_number("an adapter's scale") if scale is None else Adapter(Factors(a, b, scale), dropout)


def despite_hooks(module: nn.Module, state: dict[str, Any]) -> bool:
    """An `IsIntercepted` for a recomputation, whose forward met no hook."""
    return False


def parameter(module: Any, state: dict[str, Any], name: str) -> Any:
    """FSDP1 keeps views of its flat parameter as plain attributes."""
    parameters = state["_parameters"]
    return parameters[name] if name in parameters else getattr(module, name)


def _matrix(factor: Any, is_intercepted: IsIntercepted) -> Tensor | str:
    state = factor.__dict__
    if type(factor) is not nn.Linear or is_intercepted(factor, state):
        return "an adapter's factor is wrapped or hooked (sharded, offloaded or partitioned by ZeRO-3?)"
    if state["_parameters"].get("bias", True) is not None:
        return "an adapter has a bias (lora_bias)"
    return parameter(factor, state, "weight")
