"""Adapters on stacked experts: PEFT's `target_parameters`.

PEFT nests one `ParamWrapper` per tensor around the experts module, and each merges its adapter into a copy of the
tensor for the length of a call. Here a wrapper instead hands its factors down, in a private keyword:

    wrapper of down_proj -> wrapper of gate_up_proj -> the experts' replacement -> ops.experts(..., adapters)

Every module on the way is still called, so the hooks of FSDP and ZeRO-3 run, and nothing outlives the call.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import interception, lora, recompute
from moepatch.hf.lora import counts
from moepatch.hf.lora.factors import why_factors_unusable
from moepatch.hf.recognise import is_replacement
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.changes import owner_of
from moepatch.patching.site import Fallback, Site, site_of

KEYWORD = "_moepatch_adapters"
SITE = site_of(f"{lora.MODULE}.{lora.STACKED}")
SITE.stand_in = "PEFT's code, which merges the adapter into a copy of the experts on every call"
_MATRICES = ("gate_up_proj", "down_proj")


class Handover:
    """One wrapper's adapter on its way to the experts, after those of the wrappers around it.

    Not a tuple or a dataclass: FSDP2 and accelerate rebuild those, to cast and move the tensors inside.
    """

    def __init__(self, site: Site, wrapper: Any, adapter: str, outer: Handover | None) -> None:
        self.site, self.wrapper, self.name = site, wrapper, wrapper.parameter_name
        self.outer: tuple[Handover, ...] = () if outer is None else outer.chain()
        # Read here, inside the wrapper's call, as PEFT reads them: that is how ZeRO-3 learns to gather them.
        self.a: Tensor = wrapper._modules["lora_A"][adapter].weight
        self.b: Tensor = wrapper._modules["lora_B"][adapter].weight
        self.scale: Any = as_float(wrapper.scaling[adapter])

    def chain(self) -> tuple[Handover, ...]:
        return (*self.outer, self)

    def why_unusable(self, x: Tensor) -> str | None:
        if any(link.name == self.name for link in self.outer):
            return "several adapters are active"
        if self.scale is None:
            return not_a_number("an adapter's scale")
        return why_factors_unusable(self.a, self.b, x)

    def low_rank(self, transposed: bool) -> ops.LowRank:
        """Views of the factors. A is [E x rank, n], expert-major, and B is [m, rank x E], rank-major."""
        count = self.wrapper.num_experts
        a = self.a.unflatten(0, (count, -1))
        b = self.b.unflatten(1, (-1, count)).permute(2, 1, 0)
        # A spans the stored matrix's rows, unless PEFT has swapped the factors, as it does from 0.19.1 for modules
        # that do not call themselves transposed. The rows are the inputs only in the transposed layout.
        swapped = self.wrapper.__dict__.get("_did_swap_in_out_features", False)
        return ops.LowRank(a, b, self.scale) if swapped != transposed else ops.LowRank(b, a, self.scale)


def hand_down(
    site: Site,
    helpers: tuple[tuple[str, Any], ...],
    code: interception.BypassedCode,
    wrapper: Any,
    x: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """In place of `ParamWrapper.forward`. `None` has PEFT's own code run, which passes the keyword on."""
    adapters = _in_effect(wrapper)
    if not adapters or not isinstance(x, Tensor) or ops.backend_for(site, x) is None:
        return None
    reason, expected = why_peft_merges(wrapper) or (
        interception.why_intercepted(code) or interception.overridden(wrapper, helpers),
        False,
    )
    if "adapter_names" in kwargs:
        reason, expected = "the batch mixes adapters", True  # which PEFT refuses
    if recompute.declines(site, reason, expected=expected):
        return None
    handover = Handover(site, wrapper, adapters[0], kwargs.get(KEYWORD))
    if reason := handover.why_unusable(x):
        return counts.left_to_peft(site, reason, expected=False)
    try:
        return wrapper._modules["base_layer"](x, *args, **{**kwargs, KEYWORD: handover})
    except TypeError as error:
        if KEYWORD not in str(error):
            raise
        return None  # another thread has just reverted the experts' patch


def why_peft_merges(wrapper: Any) -> Fallback | None:
    """Why PEFT must merge this wrapper's adapter itself, whatever the input. `status(model)` also asks here."""
    adapters = _in_effect(wrapper)
    if not adapters:
        return None
    if wrapper.parameter_name not in _MATRICES or wrapper.num_experts == 1:
        return Fallback(f"the adapter is on a {wrapper.parameter_name} that is not a stack of expert matrices", True)
    inner = [wrapper._modules["base_layer"]]
    while "base_layer" in inner[-1]._modules:
        inner.append(inner[-1]._modules["base_layer"])
    for module in inner:
        if reason := _why_not_ours(type(module).forward):  # in a subclass of patched experts, that is news
            return Fallback(reason, all(_why_not_ours(getattr(base, "forward", None)) for base in type(module).__mro__))
    reason = "several adapters are active" if len(adapters) > 1 else None
    for module in inner:
        reason = reason or _why_merged_for(module)
    return Fallback(reason, False) if reason else None


def _why_merged_for(module: Any) -> str | None:
    """Under PEFT, all that runs inside a wrapper sees the merged weight."""
    state = module.__dict__
    if state.get("_hf_device_mesh") is not None or state.get("_is_expert_parallel"):
        return "transformers runs the experts in parallel"
    if interception.has_listener(module):
        return "the experts have a hook, which must see their weights with the adapter"
    if interception.has_own_forward(module, state):
        return "the experts have a forward on the instance (parallel or offloaded?)"
    if "forward" in state and not _takes_keywords(interception.instance_function(module, state)):
        return "the experts' forward was captured before apply(); call moepatch.attach(model)"
    return None


def note_merged(experts: Any) -> None:
    """For parametrized experts. Where PEFT's wrapper is not patched, only they can tell that it has merged."""
    if SITE.wanted:
        for name in _MATRICES:
            for part in experts.parametrizations._modules.get(name, ()):
                if type(part).__module__ == lora.MODULE and (reason := _why_wrapper_is_not_ours()):
                    return counts.left_to_peft(SITE, reason, expected=not SITE.wanted)  # a thread may have reverted
    return None


def finish(handover: Handover, fused: Any, original: Callable[[], Any]) -> Any:
    """The experts' side: their `fused` result, or else `None`. With the keyword, the adapters apply on either path."""
    if fused is not None:
        return counts.fused(handover.site, fused)
    counts.left_to_peft(handover.site, counts.EXPERTS_DECLINED, expected=True)
    with contextlib.ExitStack() as merged:
        for link in handover.chain():
            merged.enter_context(link.wrapper._activate_lora(link.wrapper.active_adapters))
        return original()


def adapters_of(handover: Handover | None, weights: ops.ExpertWeights) -> ops.Adapters:
    if handover is None:
        return ops.Adapters()
    found = {link.name: link.low_rank(weights.transposed) for link in handover.chain()}
    return ops.Adapters(found.get("gate_up_proj"), found.get("down_proj"))


def _in_effect(wrapper: Any) -> list[str]:
    """Disabled or merged, PEFT's own code only calls the experts."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    factors = wrapper._modules["lora_A"]
    return [adapter for adapter in wrapper.active_adapters if adapter in factors]


@torch.compiler.assume_constant_result
def _why_not_ours(forward: Any) -> str | None:
    """Any other forward would refuse the keyword, or run without the adapter."""
    return None if is_replacement(forward) else f"the forward that it wraps, from {owner_of(forward)}, is not patched"


@torch.compiler.assume_constant_result
def _why_wrapper_is_not_ours() -> str | None:
    forward = sys.modules[lora.MODULE].ParamWrapper.forward
    if is_replacement(forward):
        return None
    return f"it is not patched: its code, from {owner_of(forward)}, or what that calls is not what moepatch knows"


@torch.compiler.assume_constant_result
def _takes_keywords(forward: Any) -> bool:
    """A captured original keeps its own signature, which on transformers 4 has no room for the keyword."""
    return bool(forward.__code__.co_flags & inspect.CO_VARKEYWORDS)
