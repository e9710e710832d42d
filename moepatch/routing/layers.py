"""Find a model's MoE layers, and tell how each one routes."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from moepatch.errors import OptionError
from moepatch.hf.families import FAMILIES
from moepatch.patching.gates import satisfies

_BUILT_IN = frozenset(family.module for family in FAMILIES)
_WRAPPER_ATTRIBUTES = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})


class Style(enum.Enum):
    """Where a block's choices can be reached."""

    MODULE = "it calls an experts module with the ids and their weights"
    METHOD = "it passes them to its `moe` method (sigmoid routers on transformers 4)"
    INLINE = "it chooses and loops over a list of experts inside its forward (transformers 4)"
    SORTED = "its router returns tokens sorted by expert (Granite before transformers 5.13)"


class Routing(NamedTuple):
    ids: Tensor
    """[T, K], among all the layer's experts however those are sharded."""
    weights: Tensor
    """[T, K]"""
    logits: Tensor | None
    """[T, E], if a tool has asked for them."""


class Layer:
    """One MoE block. Wrappers come and go around its router and experts, so those are looked up when needed."""

    def __init__(self, block: nn.Module, number: int) -> None:
        self.block = block
        self.number = number
        """Its place among the tower's decoder layers, dense ones included."""
        self.router_name = "gate" if "gate" in block._modules else "router"
        self.style = _style(block)
        self.experts: int = self._setting("num_experts", "n_routed_experts", "out_features")
        self.top_k: int = self._setting("top_k")
        if not isinstance(self.experts, int) or not isinstance(self.top_k, int):
            raise unsupported(block, "its router does not say how many experts there are and how many it chooses")
        self.sigmoid = self._setting("e_score_correction_bias") is not None
        renormalize = self._setting("norm_topk_prob")
        self.renormalize = renormalize is None or bool(renormalize)
        self.scale = float(self._setting("routed_scaling_factor") or 1.0)
        self.built_in = any(kind.__module__ in _BUILT_IN for kind in type(block).__mro__)

    @property
    def router(self) -> nn.Module:
        return self.block.get_submodule(self.router_name)

    def weigh(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that this router would give to `ids`, had it chosen them: [T, K] in fp32."""
        logits = logits.float()
        if self.sigmoid:
            weights = logits.gather(1, ids).sigmoid()
            if self.renormalize:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        else:
            weights = logits.gather(1, ids).softmax(1) if self.renormalize else logits.softmax(1).gather(1, ids)
        return weights if self.scale == 1 else weights * self.scale

    def probabilities(self, logits: Tensor) -> Tensor:
        """[T, E] in fp32, each row summing to 1."""
        logits = logits.float()
        return (torch.nn.functional.logsigmoid(logits) if self.sigmoid else logits).softmax(1)

    def _setting(self, *names: str) -> Any:
        holders = [*unwrapped(self.router).modules(), self.block]  # PEFT's wrapper has a `num_experts` of its own
        found = (getattr(holder, name, None) for name in names for holder in holders)
        return next((value for value in found if value is not None), None)


class Stack(NamedTuple):
    """The MoE layers of one tower."""

    name: str
    path: tuple[nn.Module, ...]
    """From the model that the user gave down to the module that is called with the tower's attention mask."""
    depth: int
    """The number of decoder layers, dense ones included."""
    layers: tuple[Layer, ...]


def find(model: nn.Module) -> list[Stack]:
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, got {type(model).__name__}")
    _refuse_local_ids(model)
    stacks: dict[nn.Module, Stack] = {}
    trails = list(_blocks([("", model)]))
    alone = len({trail[_model_in(trail)][1] for trail in trails}) == 1  # else only the whole path tells towers apart
    for trail in trails:
        modules = [module for _, module in trail]
        lists = [at for at, module in enumerate(modules) if isinstance(module, nn.ModuleList) and at]
        if lists:
            end, depth = lists[-1], len(list(modules[lists[-1]].children()))
            number = int(trail[end + 1][0])
        else:  # a block or a decoder layer on its own
            end, number = 1, len(stacks[model].layers) if model in stacks else 0
            depth = number + 1
        name = _name(trail[_model_in(trail) + 1 if alone else 1 : end])
        if end > 1 and type(modules[end - 2]).__module__.startswith("peft.tuners."):
            end -= 1  # older tuners call their model's `forward` directly, which runs no hooks
        layers = stacks[modules[end - 1]].layers if modules[end - 1] in stacks else ()
        layer = Layer(modules[-1], number)
        if layers and (layer.experts, layer.top_k) != (layers[0].experts, layers[0].top_k):
            raise unsupported(layer.block, f"the layers of {name} differ in their number of experts or their top-k")
        stacks[modules[end - 1]] = Stack(name, tuple(modules[:end]), depth, (*layers, layer))
    return list(stacks.values())


def unsupported(block: nn.Module, reason: str) -> OptionError:
    return OptionError(f"moepatch.routing cannot follow {type(block).__name__}: {reason}")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside PEFT's and torch's wrappers."""
    for name in ("base_layer", *_WRAPPER_ATTRIBUTES):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def _blocks(trail: list[tuple[str, nn.Module]]) -> Iterator[list[tuple[str, nn.Module]]]:
    """The way to each block. It does not enter blocks, which hold thousands of modules on transformers 4."""
    module = trail[-1][1]
    children = module._modules
    if ("experts" in children or "input_linear" in children) and ("gate" in children or "router" in children):
        yield trail
        return
    if "experts" in children or type(module).__name__.endswith("Experts"):
        raise unsupported(module, "it has experts, but no `gate` or `router` beside them")
    for name, child in module.named_children():
        yield from _blocks([*trail, (name, child)])


def _style(block: nn.Module) -> Style:
    experts = block._modules.get("experts")
    if experts is None:
        return Style.SORTED
    if isinstance(experts, nn.ModuleList):
        return Style.METHOD if hasattr(block, "moe") else Style.INLINE
    if len(inspect.signature(type(unwrapped(experts)).forward).parameters) < 3:
        raise unsupported(block, "it does not pass expert ids to its experts")
    return Style.MODULE


def _name(trail: list[tuple[str, nn.Module]]) -> str:
    """As in the plain model, so that the keys of logs do not depend on DDP, FSDP, PEFT or compilation."""
    return ".".join(name for name, _ in trail if name not in _WRAPPER_ATTRIBUTES) or "model"


def _model_in(trail: list[tuple[str, nn.Module]]) -> int:
    return next((at for at, (_, module) in enumerate(trail) if isinstance(module, transformers.PreTrainedModel)), 0)


def _refuse_local_ids(model: nn.Module) -> None:
    distributed = getattr(getattr(model, "config", None), "distributed_config", None)
    if getattr(distributed, "enable_expert_parallel", False) and satisfies(transformers.__version__, "<5.19"):
        reason = "before 5.19, transformers' expert parallelism gives each rank ids of its own; use moepatch.parallel"
        raise unsupported(model, reason)
