"""How a module tells the experts inside it something for one call: in a private keyword of that call.

    PEFT's wrapper of down_proj -> its wrapper of gate_up_proj -> the experts' replacement -> ops.experts

Every module on the way is still called, so the hooks of FSDP and ZeRO-3 run, and nothing outlives the call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from moepatch.hf import interception
from moepatch.hf.recognise import BACKENDS, is_replacement
from moepatch.patching.changes import owner_of
from moepatch.patching.site import Fallback, has_site, site_of

KEYWORD = "_moepatch_handover"
NEEDS_ATTACH = "the experts' forward was captured before apply(); call moepatch.attach(model)"
INTERFACE = site_of(f"{BACKENDS}.ExpertsInterface.get_interface")


class Handover:
    """One module's message, after those of the modules around it.

    Not a tuple or a dataclass: FSDP2 and accelerate rebuild those, to cast and move the tensors inside.
    """

    def __init__(self, outer: Handover | None) -> None:
        self.outer: tuple[Handover, ...] = () if outer is None else outer.chain()

    def chain(self) -> tuple[Handover, ...]:
        return (*self.outer, self)

    def note(self, fused: Any) -> Any:
        """The innermost sender hears of the fused result, or `None`, and passes it on."""
        return fused

    def honour(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Have the experts' original `forward` do what the message asks."""
        raise NotImplementedError

    def finish(self, fused: Any, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The experts' side, given their fused result or `None`. The messages take effect on either path."""
        fused = self.note(fused)
        if fused is not None:
            return fused
        for link in self.chain():
            original = functools.partial(link.honour, original)
        return original(*args, **kwargs)


def send(module: Any, handover: Handover, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the module. `None` if another thread has just reverted the experts' patch."""
    try:
        return module(x, *args, **{**kwargs, KEYWORD: handover})
    except TypeError as error:
        if KEYWORD not in str(error):
            raise
        return None


def layers_of(module: Any) -> list[Any]:
    """The module, and those inside it for as long as it is one of PEFT's wrappers."""
    layers = [module]
    while "base_layer" in layers[-1]._modules:
        layers.append(layers[-1]._modules["base_layer"])
    return layers


def why_not_received(module: Any) -> Fallback | None:
    """Any other forward than ours would refuse the keyword, or ignore the message."""
    forward = type(module).forward
    if _is_ours(forward) or (INTERFACE.enabled and is_left_to_interface(forward)):
        return None
    inherited = any(_is_ours(getattr(base, "forward", None)) for base in type(module).__mro__)
    return Fallback(_not_patched(forward), not inherited)  # in a subclass of patched experts, that is news


def is_split_by_transformers(module: Any) -> bool:
    """By its own expert or tensor parallelism."""
    state = module.__dict__
    return state.get("_hf_device_mesh") is not None or bool(state.get("_is_expert_parallel"))


def why_watched(module: Any) -> str | None:
    """Why someone must see the module called as stock calls it."""
    state = module.__dict__
    if is_split_by_transformers(module):
        return "transformers runs the experts in parallel"
    if interception.has_listener(module):
        return "the experts have a hook, which must see their weights and input as stock gives them"
    if interception.has_own_forward(module, state):
        return "the experts have a forward on the instance (parallel or offloaded?)"
    if "forward" in state and not _takes_keywords(interception.instance_function(module, state)):
        return NEEDS_ATTACH
    return None


@torch.compiler.assume_constant_result
def has_own_patch(eager: Any) -> bool:
    """Whether or not it could be made. A subclass that is decorated again has its parent's forward as `eager`."""
    inherited = is_replacement(eager) or owner_of(eager) == BACKENDS
    return not inherited and has_site(f"{eager.__module__}.{eager.__qualname__}")


@torch.compiler.assume_constant_result
def is_left_to_interface(forward: Any) -> bool:
    return owner_of(forward) == BACKENDS and not is_replacement(forward) and not has_own_patch(forward.__wrapped__)


@torch.compiler.assume_constant_result
def _is_ours(forward: Any) -> bool:
    return is_replacement(forward)


@torch.compiler.assume_constant_result
def _not_patched(forward: Any) -> str:
    return f"the forward that it wraps, from {owner_of(forward)}, is not patched"


@torch.compiler.assume_constant_result
def _takes_keywords(forward: Any) -> bool:
    """A captured original keeps its own signature, which on transformers 4 has no room for the keyword."""
    return bool(forward.__code__.co_flags & inspect.CO_VARKEYWORDS)
