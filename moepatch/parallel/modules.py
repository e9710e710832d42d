"""Find a model's experts modules, and make sure that they compute what the experts op does."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from moepatch import ops
from moepatch.errors import OptionError
from moepatch.hf import captures
from moepatch.hf.forwards import Forward, experts
from moepatch.hf.forwards.checks import why_experts_decline
from moepatch.hf.known import KNOWN
from moepatch.hf.recognise import is_replacement, recognise
from moepatch.hf.v4 import stacked
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import Refusal

TENSORS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
"""In the order of `ExpertWeights`."""
NO_ADAPTERS = (
    "expert parallelism does not take adapters on the experts. Leave the experts' tensors out of the adapter's "
    "targets, or merge the adapter before the model is made parallel."
)


class Form(NamedTuple):
    """How a class of experts modules stores its weights and is called."""

    transposed: bool = False
    gpt_oss: bool = False
    """Gate and up are interleaved, there are biases, and the activation is clamped."""
    dense_scores: bool = False
    """transformers 4 passes x as [B, S, H], and the scores as [T, E]."""
    ids_last: bool = False

    @property
    def tensors(self) -> tuple[str, ...]:
        return TENSORS if self.gpt_oss else TENSORS[:2]

    def weights(self, module: Any, tensors: Sequence[Tensor]) -> ops.ExpertWeights:
        if not self.gpt_oss:
            return ops.ExpertWeights(tensors[0], tensors[1], transposed=self.transposed)
        gate_up, down, gate_up_bias, down_bias = tensors
        clamp = ops.Clamp(float(module.alpha), float(module.limit))
        return ops.ExpertWeights(gate_up, down, gate_up_bias, down_bias, transposed=True, interleaved=True, clamp=clamp)


_FORMS: dict[Forward, Form] = {
    experts.stacked: Form(),
    experts.gpt_oss: Form(transposed=True, gpt_oss=True),
    stacked.gpt_oss_experts: Form(transposed=True, gpt_oss=True, dense_scores=True),
    stacked.qwen3_vl_experts: Form(transposed=True, dense_scores=True, ids_last=True),
}


class Found(NamedTuple):
    name: str
    module: nn.Module
    form: Form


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
    found, known = [], dict[type, Form | str]()
    for name in candidates:
        if patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns):
            module, wrapper = everything[name], everything.get(name.rpartition(".")[0])
            if is_adapter(module) or is_adapter(wrapper) or parametrize.is_parametrized(module):
                raise OptionError(f"{name} has an adapter or a parametrization, and {NO_ADAPTERS}")
            form = known[type(module)] = known.get(type(module)) or _form_of_class(type(module))
            reason = form if isinstance(form, str) else _why_not_splittable(module, form)
            if reason or isinstance(form, str):
                raise OptionError(f"cannot split {name or 'the model'} ({type(module).__name__}): {reason}")
            found.append(Found(name, module, form))
    _refuse_tied(everything, found)
    return found


def _refuse_tied(everything: dict[str, nn.Module], found: list[Found]) -> None:
    """Each module's shards are new parameters, which would train apart."""
    owners = {id(parameter): one for one in found for parameter in one.module.parameters()}
    for name, module in everything.items():
        for attribute, parameter in module._parameters.items():
            if (owner := owners.get(id(parameter))) and owner.module is not module:
                raise OptionError(f"cannot split {owner.name}: one of its tensors is tied to {name}.{attribute}")


def has_experts(model: nn.Module) -> bool:
    return any(_holds_experts(name, module) for name, module in model.named_modules())


def is_adapter(module: object) -> bool:
    """One of PEFT's wrappers around a layer."""
    return any(kind.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for kind in type(module).__mro__)


def _holds_experts(name: str, module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList) or is_adapter(module):
        return name.rpartition(".")[2] == "experts"
    stacked = module._parameters.get("gate_up_proj")
    return (stacked is not None and stacked.ndim == 3) or bool(re.search("(Experts|NaiveMoe)$", type(module).__name__))


def _form_of_class(kind: type) -> Form | str:
    """By the class's code, as for a patch, but whether or not moepatch is applied."""
    if issubclass(kind, nn.ModuleList):
        return "it is a list of experts, as transformers 4 builds them. Use transformers 5, which stacks them."
    owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
    home, attribute = sys.modules[owner.__module__], f"{owner.__name__}.forward"
    if is_replacement(owner.forward):  # recognised when it was patched
        adapter = KNOWN[fingerprint(definitions(inspect.getsource(home)), attribute).digest].forward
    elif isinstance(recognised := recognise(home, attribute, KNOWN), Refusal):
        return f"moepatch cannot stand in for {owner.__module__}.{attribute}, because {recognised.reason}"
    else:
        adapter = KNOWN[recognised.digest].forward
    if getattr(kind, "_apply_gate", None) is not getattr(owner, "_apply_gate", None):
        return "its _apply_gate has been overridden"
    return _FORMS.get(adapter, "it is not a module of stacked experts")


def _why_not_splittable(module: nn.Module, form: Form) -> str | None:
    state = vars(module)
    if why := why_experts_decline(module):
        return why[0]
    if "forward" in state and getattr(state["forward"], "__func__", None) is not type(module).forward:
        return f"{captures.owner(module)} has set a forward on the instance"
    if "_apply_gate" in state:
        return "its _apply_gate has been overridden"
    flags = {
        "has_gate": True,
        "has_post_expert_norm": False,
        "has_bias": form.gpt_oss,
        "is_transposed": form.transposed,
        "is_concatenated": not form.gpt_oss,
    }
    if wrong := [flag for flag, value in flags.items() if state.get(flag, value) != value]:
        return f"its {wrong[0]} is not {flags[wrong[0]]}"
    if {name for name, _ in module.named_parameters()} != set(form.tensors):
        return f"its parameters are not exactly {', '.join(form.tensors)}"
    return None
