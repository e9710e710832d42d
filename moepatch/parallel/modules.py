"""Find a model's experts modules, and make sure that they compute what the experts op does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from moepatch.errors import OptionError
from moepatch.hf import captures, interception
from moepatch.hf.describe import forward_of, why_experts_decline
from moepatch.hf.experts import gates, llama4
from moepatch.hf.experts.description import Description
from moepatch.hf.experts.stacked import Stacked
from moepatch.hf.known import KNOWN
from moepatch.hf.quantized.weight import PackedWeight
from moepatch.hf.recognise import identify, stock_code
from moepatch.patching.site import Fallback

NO_ADAPTERS = (
    "expert parallelism does not take adapters on the experts. Leave the experts' tensors out of the adapter's "
    "targets, or merge the adapter before the model is made parallel."
)
_LIST = "it is a list of experts, as transformers 4 builds them. Use transformers 5, which stacks them."
_TOLERATED = (interception.ALL_HOOKED, gates.CHILD_HOOKED)
"""Profilers hook all modules. And a hook on code that runs between the products is called, on this rank's rows."""


class Found(NamedTuple):
    name: str
    module: nn.Module
    forward: Stacked
    """Its class's fused forward, which knows how it is called."""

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
            module, wrapper = everything[name], everything.get(name.rpartition(".")[0])
            if is_adapter(module) or is_adapter(wrapper) or parametrize.is_parametrized(module):
                raise OptionError(f"{name} has an adapter or a parametrization, and {NO_ADAPTERS}")
            forward = _LIST if isinstance(module, nn.ModuleList) else forward_of(type(module))
            reason = forward if isinstance(forward, str) else _why_not_splittable(Found(name, module, forward))
            if isinstance(forward, llama4.ByHandover):
                reason = reason or _why_block_unknown(wrapper if name else None)
            if reason or isinstance(forward, str):
                raise OptionError(f"cannot split {name or 'the model'} ({type(module).__name__}): {reason}")
            found.append(Found(name, module, forward))
    _refuse_tied(everything, found)
    return found


def _refuse_tied(everything: dict[str, nn.Module], found: list[Found]) -> None:
    """Each module's shards are new parameters, which would train apart."""
    owners = {id(parameter): one for one in found for parameter in one.describe().tensors(one.module)}
    for name, module in everything.items():
        for attribute, parameter in module._parameters.items():
            if (owner := owners.get(id(parameter))) and module not in owner.module.modules():
                raise OptionError(f"cannot split {owner.name}: one of its tensors is tied to {name}.{attribute}")


def has_experts(model: nn.Module) -> bool:
    return any(_holds_experts(name, module) for name, module in model.named_modules())


def is_adapter(module: object) -> bool:
    """One of PEFT's wrappers around a layer."""
    return any(kind.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for kind in type(module).__mro__)


def _holds_experts(name: str, module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList) or is_adapter(module):
        return name.rpartition(".")[2] == "experts"
    stacked = module._parameters.get("gate_up_proj", module._parameters.get("up_proj"))
    if "Shared" in type(module).__name__:  # every token takes these, so they stay whole
        return False
    return (stacked is not None and stacked.ndim == 3) or bool(re.search("(Experts|NaiveMoe)$", type(module).__name__))


def _why_not_splittable(found: Found) -> str | None:
    module = found.module
    if why := why_experts_decline(module):
        return why.reason
    if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
        return f"{captures.owner(module)} has set a forward on the instance"
    description = found.describe()
    if any(isinstance(tensor, PackedWeight) for tensor in description.tensors(module)):
        return "its weights are packed, and expert parallelism takes only plain ones"
    parameters = {name for name, _ in module.named_parameters()}
    # Those of the module's own code stay whole on every rank.
    if not parameters >= set(description.names) or (
        parameters > set(description.names) and not description.runs_own_code
    ):
        return f"its parameters are not exactly {', '.join(description.names)}"
    return None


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
