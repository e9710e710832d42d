"""Find a model's experts modules, and make sure that they compute what the experts op does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from moepatch.errors import OptionError
from moepatch.hf import captures, handover, interception
from moepatch.hf.describe import forward_of, why_experts_decline
from moepatch.hf.experts import gates, llama4
from moepatch.hf.experts.description import Description
from moepatch.hf.experts.stacked import Stacked
from moepatch.hf.known import KNOWN
from moepatch.hf.recognise import identify, stock_code
from moepatch.parallel import adapters
from moepatch.patching.site import Fallback

_LIST = "it is a list of experts, as transformers 4 builds them. Use transformers 5, which stacks them."
_TOLERATED = (interception.ALL_HOOKED, gates.CHILD_HOOKED)
"""Profilers hook all modules. And a hook on code that runs between the products is called, on this rank's rows."""


class Found(NamedTuple):
    name: str
    module: nn.Module
    forward: Stacked
    """Its class's fused forward, which knows how it is called."""
    wrappers: tuple[nn.Module, ...] = ()
    """PEFT's, from the outside in. `name` is then that of the first."""

    def describe(self) -> Description:
        """Anew for each call, as in a patch. But the module's own code cannot read shards, so there is no fallback."""
        found = self.forward.describe(self.module)
        if isinstance(found, Fallback):
            reason = found.reason
        elif found.declined and found.declined.reason not in _TOLERATED:
            reason = found.declined.reason
        else:
            return found
        raise OptionError(f"the expert-parallel {self.name or 'model'} can no longer run: {reason}")


def find(model: nn.Module, patterns: Sequence[str] | None) -> list[Found]:
    """The experts modules that the patterns name, each once and in the model's order. Changes nothing."""
    everything = dict(model.named_modules())
    candidates = [name for name, module in everything.items() if _holds_experts(name, module)]
    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in candidates):
            other = next((name for name in everything if fnmatchcase(name, pattern)), None)
            what = "no module" if other is None else f"no experts module, only others such as {other or 'the model'}"
            hint = f"; the experts have names like {candidates[0]!r}" if candidates else ""
            raise OptionError(f"the pattern {pattern!r} matches {what}{hint}")
    if not candidates:
        raise OptionError(f"{type(model).__name__} has no experts modules")
    found = []
    for name in candidates:
        if patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns):
            *wrappers, module = handover.layers_of(everything[name])
            forward = _why_no_stack(module) or forward_of(type(module))
            one = forward if isinstance(forward, str) else Found(name, module, forward, tuple(wrappers))
            reason = one if isinstance(one, str) else _why_not_splittable(one)
            if isinstance(forward, llama4.ByHandover):
                reason = reason or _why_block_unknown(everything[name.rpartition(".")[0]] if name else None)
            if reason or isinstance(one, str):
                raise OptionError(f"cannot split {name or 'the model'} ({type(module).__name__}): {reason}")
            found.append(one)
    _refuse_tied(everything, found)
    return found


def _refuse_tied(everything: dict[str, nn.Module], found: list[Found]) -> None:
    """Each module's shards are new parameters, which would train apart."""
    owners = {id(parameter): one for one in found for parameter in one.describe().tensors(one.module)}
    for one in found:
        for wrapper in one.wrappers:
            for factors in (wrapper.get_submodule("lora_A"), wrapper.get_submodule("lora_B")):
                owners.update({id(parameter): one for parameter in factors.parameters()})
    for name, module in everything.items():
        for attribute, parameter in module._parameters.items():
            if (owner := owners.get(id(parameter))) and module not in everything[owner.name].modules():
                raise OptionError(f"cannot split {owner.name}: one of its tensors is tied to {name}.{attribute}")


def has_experts(model: nn.Module) -> bool:
    return any(_holds_experts(name, module) for name, module in model.named_modules())


def _holds_experts(name: str, module: nn.Module) -> bool:
    """Experts inside PEFT's wrappers go by the name of the outermost, which was theirs."""
    attribute = name.rpartition(".")[2]
    if attribute == "base_layer":
        return False
    module = handover.layers_of(module)[-1]
    if isinstance(module, nn.ModuleList) or adapters.is_adapter(module):
        return attribute == "experts"
    stacked = module._parameters.get("gate_up_proj", module._parameters.get("up_proj"))
    if "Shared" in type(module).__name__:  # every token takes these, so they stay whole
        return False
    return (stacked is not None and stacked.ndim == 3) or bool(re.search("(Experts|NaiveMoe)$", type(module).__name__))


def _why_no_stack(module: nn.Module) -> str | None:
    if isinstance(module, nn.ModuleList):
        return _LIST
    if adapters.is_adapter(module):
        return "PEFT keeps a copy of it, and the only adapter that can be split is LoRA by target_parameters"
    return "it has a parametrization" if parametrize.is_parametrized(module) else None


def _why_not_splittable(found: Found) -> str | None:
    module = found.module
    if why := why_experts_decline(module):
        return why.reason
    if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
        return f"{captures.owner(module)} has set a forward on the instance"
    description = found.describe()
    parameters = {name for name, _ in module.named_parameters()}
    # Those of the module's own code stay whole on every rank.
    if not parameters >= set(description.names) or (
        parameters > set(description.names) and not description.runs_own_code
    ):
        return f"its parameters are not exactly {', '.join(description.names)}"
    return adapters.why_unsupported(found.wrappers, description)


def _why_block_unknown(block: nn.Module | None) -> str | None:
    """Llama 4's experts are split together with their block, whose forward is replaced too."""
    known = block is not None and KNOWN.get(identify(stock_code(type(block).forward))[0])
    if (
        block is None
        or not known
        or known.forward is not llama4.block
        or interception.has_own_forward(block, vars(block))
    ):
        return "the forward of its block is not one that moepatch knows"
    return llama4.why_router_may_choose_more(block)
