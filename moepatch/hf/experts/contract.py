"""Describe a class under `use_experts_implementation`.

transformers' default backend relies on nothing but such a class's flags and its `_apply_gate` or `act_fn`. So whatever
the class is, those describe it. Its own `forward` matters only under the `eager` backend, and must be known then.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import interception
from moepatch.hf.experts import gates
from moepatch.hf.experts.description import Description
from moepatch.hf.recognise import BACKENDS, identify
from moepatch.patching.changes import owner_of
from moepatch.patching.site import Fallback

_REPLACED_BACKENDS = ("grouped_mm", "batched_mm", "auto")
_UNKNOWN_LOOP = (
    "its eager code is not one that moepatch knows; transformers' default experts_implementation would be fused"
)
_CONTRACT = {
    *("has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "num_experts", "_is_expert_parallel"),
    *("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"),
    *("_apply_gate", "act_fn", "_apply_post_expert_norm", "post_expert_norm"),
}
"""All that the default backend reads from a module, in the releases that moepatch knows."""


class Flags(NamedTuple):
    """By their names on the module. A release that lacks one behaves as the default says."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    has_post_expert_norm: bool = False


class Loop(NamedTuple):
    """An eager `forward` that is known: the flags that it assumes, and whether it calls `_apply_gate` or `act_fn`."""

    flags: Flags = Flags()
    calls_apply_gate: bool = False
    in_fp32: bool = False


LOOPS = {
    Loop(): "22bd16e65a 60b5cc2ef6",
    Loop(calls_apply_gate=True): "3e20be6c41 1eae916ae5 241362cf11 d27008cdc2",
    Loop(Flags(has_bias=True, is_transposed=True), calls_apply_gate=True): "17da83bf56",
    Loop(Flags(has_bias=True, is_transposed=True), calls_apply_gate=True, in_fp32=True): "ae1fa60725",
    Loop(Flags(is_transposed=True)): "79d7a7c697",
    Loop(Flags(has_gate=False)): "56330e10b5 2d3055ec59 a30e607ac6",
    Loop(Flags(has_post_expert_norm=True)): "639785e0fc ee8ae1c329",
    Loop(Flags(has_gate=False, is_transposed=True, has_post_expert_norm=True)): "97e2caf640",
}
LOOP_OF_DIGEST = {digest: loop for loop, digests in LOOPS.items() for digest in digests.split()}


def backend_name(module: Any) -> str:
    """A copy of such a class without the decorator runs its own code, whatever its config says."""
    if "is_transposed" not in module.__dict__:
        return "eager"
    return getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"


def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments by position, as the backends take them. Any others follow, and have the call declined."""
    named = [name for name in ("hidden_states", "top_k_index", "top_k_weights")[len(args) :] if name in kwargs]
    others = [value for name, value in kwargs.items() if name not in named]
    return (*args, *[kwargs[name] for name in named], *others, *[None] * bool(others))


def describe(loop: Loop | None, module: Any) -> Description | Fallback:
    """`loop` is the class's eager code, if that is known."""
    name, state = backend_name(module), module.__dict__
    assumed = Flags() if loop is None else loop.flags
    flags = Flags(
        state.get("has_gate", assumed.has_gate),
        state.get("has_bias", assumed.has_bias),
        state.get("is_transposed", assumed.is_transposed),
        state.get("has_post_expert_norm", assumed.has_post_expert_norm),
    )
    eager = loop if name == "eager" else None
    if name == "eager" and (reason := _why_loop_must_run(loop, flags, module)):
        return Fallback(reason, False)
    if flags.has_gate and (eager is None or eager.calls_apply_gate):
        gate = gates.of_apply_gate(module)
    else:
        gate = gates.of_act_fn(module, getattr(module, "act_fn", None), gated=flags.has_gate)
    own_code = flags.has_post_expert_norm or not isinstance(gate.activation, ops.Activation)
    order_matters = own_code and not gates.is_rowwise(module)
    if name == "eager" or name in _REPLACED_BACKENDS:
        reason = _why_backend_must_run(name, module) or gate.reason
        reason = reason or (gates.why_children_must_run(module) if flags.has_post_expert_norm else None)
        reason = reason or (gates.NOT_ROWWISE if order_matters and eager is not None else None)
        declined = None if reason is None else Fallback(reason, False)
    else:  # one that the user picked by name is respected
        declined = Fallback(f"the model's config asks for experts_implementation={name}", True)
    return Description(
        gate.activation, flags.has_gate, flags.is_transposed, gate.interleaved, flags.has_bias,
        post_norm=functools.partial(_post_norm, module) if flags.has_post_expert_norm else None,
        in_fp32=eager is not None and eager.in_fp32,
        sorted_rows=order_matters and name != "batched_mm",
        declined=declined,
    )  # fmt: skip


def _post_norm(module: Any, rows: Tensor, ids: Tensor) -> Tensor:
    if hasattr(module, "_apply_post_expert_norm"):
        return module._apply_post_expert_norm(rows, ids)
    return module.post_expert_norm(rows)  # before transformers 5.26


def _why_loop_must_run(loop: Loop | None, flags: Flags, module: Any) -> str | None:
    if loop is None:
        return _UNKNOWN_LOOP
    for flag, found, assumed in zip(Flags._fields, flags, loop.flags, strict=True):
        if found != assumed:
            return f"the module's {flag} is not {assumed}"
    # The model then means one thing under `eager` and another under the other backends.
    if flags.has_gate and not loop.calls_apply_gate and not gates.has_default_gate(module):
        return "its _apply_gate has been overridden"
    return None


def _why_backend_must_run(name: str, module: Any) -> str | None:
    """transformers runs the function that is registered under the backend's name, in place of the module's code."""
    if "is_transposed" not in module.__dict__:
        return None
    reason, key = _registered(name)
    if reason is not None or key is None:
        return reason
    for attribute in _read_beyond_contract():
        if getattr(module, attribute, None) not in (None, False):
            return f"this release's experts backends read the module's {attribute}, which moepatch does not know"
    return interception.code_of(key).why_replaced()


@torch.compiler.assume_constant_result
def _registered(name: str) -> tuple[str | None, str | None]:
    """Why the function under this name is not transformers' own; or else the key of its code, if there is one."""
    function = sys.modules[BACKENDS].ALL_EXPERTS_FUNCTIONS.get(name)
    if function is not None and owner_of(function) != BACKENDS:
        return f"{owner_of(function)} has replaced the experts backend {name}", None
    return None, None if function is None else identify(function)[1]


@torch.compiler.assume_constant_result
def _read_beyond_contract() -> tuple[str, ...]:
    """A newer release may give the contract another flag. A module on which that is off can still be fused."""
    return _new_attributes()


@functools.cache
def _new_attributes() -> tuple[str, ...]:
    source = inspect.getsource(sys.modules[BACKENDS]).partition("\ndef grouped_mm_experts_forward(")[2]
    code = re.sub("#.*", "", re.split(r"\n(?:def|class) ", source)[0])
    return tuple(sorted(set(re.findall(r"""\bself(?:\.|, ["'])(\w+)""", code)) - _CONTRACT))
