"""Find a model's MoE layers, and tell how each one routes."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from moepatch.errors import OptionError
from moepatch.patching.gates import satisfies
from moepatch.routing import weighing
from moepatch.routing.stock_routers import Rewritten

_WRAPPER_ATTRIBUTES = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
_TOP_K = ("top_k", "top_k_experts")
_MODALITIES = ("text_moe", "vision_moe")
"""Ernie-VL has these two blocks in each layer, and sends each token to one of them."""


class Style(enum.Enum):
    """Where a block's choices can be reached."""

    MODULE = "it calls an experts module with the ids and their weights"
    METHOD = "it passes them to its `moe` method (sigmoid routers on transformers 4)"
    INLINE = "it chooses and loops over a list of experts inside its forward (transformers 4)"
    SORTED = "its router returns tokens sorted by expert (Granite before transformers 5.13)"
    ROUTER = "only its router returns the real ids (LongCat, which renames those of its zero experts)"
    REWRITTEN = "its router's results need translating (Zaya's class for skipping, Inkling's shared experts)"
    DENSE = "its router returns a score for every expert, and the experts get their input scaled by it (Llama 4)"


class Routing(NamedTuple):
    ids: Tensor
    """[T, K], among all the layer's experts however those are sharded."""
    weights: Tensor
    """[T, K]"""
    logits: Tensor | None
    """[T, E], if a tool has asked for them. Those of Inkling's shared experts follow."""


class Layer:
    """One MoE block. Wrappers come and go around its router and experts, so those are looked up when needed."""

    def __init__(self, block: nn.Module, number: int, modality: int | None = None, passes: int = 1) -> None:
        self.block = block
        self.number = number
        """Its place among the tower's decoder layers, dense ones included."""
        self.modality = modality
        """0 if it routes only text tokens, 1 if only the others, and `None` if all."""
        self.passes = passes
        """How often a forward runs it."""
        self.router_name = "gate" if "gate" in block._modules else "router"
        self.style = _style(block, unwrapped(self.router))
        classes = ("num_router_classes",) if self.style is Style.REWRITTEN else ()
        sources = self._source(*classes, "n_routed_experts", "num_experts", "out_features"), self._source(*_TOP_K)
        self.sizes_from = [source[:2] for source in sources]
        """The holder and the name of `experts` and of `top_k`."""
        self.experts: int = sources[0][2]
        """All that the router chooses from, LongCat's zero experts and Zaya's class for skipping included."""
        self.top_k: int = sources[1][2]
        if not isinstance(self.experts, int) or not isinstance(self.top_k, int):
            raise unsupported(block, "its router does not say how many experts there are and how many it chooses")

    @property
    def router(self) -> nn.Module:
        return self.block._modules[self.router_name]  # type: ignore[return-value]

    @property
    def weighing(self) -> weighing.Weighing:
        """Looked up anew, since someone may replace the router's code while a tool is attached."""
        return weighing.of(self.block, unwrapped(self.router), self._setting)

    def _setting(self, *names: str) -> Any:
        return self._source(*names)[2]

    def _source(self, *names: str) -> tuple[Any, str, Any]:
        router = unwrapped(self.router)  # PEFT's wrapper has a `num_experts` of its own
        holders = [*router.modules(), self.block]
        if "top_k_experts" in names:  # Gemma 4 reads it from its config
            holders.append(getattr(router, "config", router))
        found = ((holder, name, getattr(holder, name, None)) for name in names for holder in holders)
        return next((source for source in found if source[2] is not None), (None, "", None))


class Stack(NamedTuple):
    """The MoE layers of one tower, or those among them that are alike, if they differ."""

    name: str
    path: tuple[nn.Module, ...]
    """From the model that the user gave down to the module that is called with the tower's attention mask."""
    depth: int
    """The number of decoder layers, dense ones included."""
    layers: tuple[Layer, ...]
    is_compiled: bool
    """Whether `torch.compile` was given one of the modules from the model down to a block."""
    survey: _Survey
    """It lives as long as a tower has one of its stacks."""


class _Survey:
    """A model's stacks. `replay` comes with each micro-batch, and checking them is much quicker than finding them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._children = model, list[dict[str, Any]]()
        self.stacks = _stacks(model, list(_blocks([("", model)], self._children)), self)
        every = [layer for stack in self.stacks for layer in stack.layers]
        self._children += [layer.router._modules for layer in every]
        self._sources = [*zip(*[source for layer in every for source in layer.sizes_from], strict=True)] or [(), ()]
        self._as_found = [dict(children) for children in self._children], self._sizes()

    def holds(self) -> bool:
        return (self._children, self._sizes()) == self._as_found

    def _sizes(self) -> list[Any]:
        return list(map(getattr, *self._sources, itertools.repeat(None)))


_surveys: weakref.WeakValueDictionary[int, _Survey] = weakref.WeakValueDictionary()


def find(model: nn.Module) -> list[Stack]:
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, got {type(model).__name__}")
    _refuse_local_ids(model)
    survey = _surveys.get(id(model))
    if survey is None or not survey.holds():
        survey = _surveys[id(model)] = _Survey(model)
    return list(survey.stacks)


def _stacks(model: nn.Module, trails: list[list[tuple[str, nn.Module]]], survey: _Survey) -> list[Stack]:
    stacks: dict[nn.Module, Stack] = {}
    around = {module for trail in trails for _, module in trail}
    is_compiled = any("_orig_mod" in module._modules or module._compiled_call_impl for module in around)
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
        own_name = next((name for name, _ in reversed(trail) if name not in _WRAPPER_ATTRIBUTES), "")
        modality = _MODALITIES.index(own_name) if lists and own_name in _MODALITIES else None
        layer = Layer(modules[-1], number, modality, _passes(modules[end - 1], number))
        stacks[modules[end - 1]] = Stack(name, tuple(modules[:end]), depth, (*layers, layer), is_compiled, survey)
    return [part for stack in stacks.values() for part in _alike(stack)]


def _passes(tower: nn.Module, number: int) -> int:
    """Inkling 2 Loop runs a range of its layers several times."""
    config: Any = getattr(tower, "config", None)
    passes = getattr(config, "loop_num_passes", 1)
    return passes if passes > 1 and config.loop_layer_index_start <= number < config.loop_layer_index_end else 1


def _alike(stack: Stack) -> list[Stack]:
    """A table of loads has one number of experts and one top-k, and counts one set of tokens."""
    parts: dict[str, list[Layer]] = {}
    for layer in stack.layers:
        kind = f"top_{layer.top_k}_of_{layer.experts}" if layer.modality is None else _MODALITIES[layer.modality]
        parts.setdefault(kind, []).append(layer)
    if len(parts) == 1:
        return [stack]
    return [stack._replace(name=f"{stack.name}.{kind}", layers=tuple(layers)) for kind, layers in parts.items()]


def unsupported(block: nn.Module, reason: str) -> OptionError:
    return OptionError(f"moepatch.routing cannot follow {type(block).__name__}: {reason}")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside PEFT's and torch's wrappers."""
    for name in ("base_layer", *_WRAPPER_ATTRIBUTES):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def _blocks(trail: list[tuple[str, nn.Module]], read: list[dict[str, Any]]) -> Iterator[list[tuple[str, nn.Module]]]:
    """The way to each block. It does not enter blocks, which hold thousands of modules on transformers 4.

    It adds the children of each module that it enters to `read`.
    """
    module = trail[-1][1]
    children = module._modules
    read.append(children)
    if ("experts" in children or "input_linear" in children) and ("gate" in children or "router" in children):
        yield trail
        return
    if "experts" in children or type(module).__name__.endswith("Experts"):
        raise unsupported(module, "it has experts, but no `gate` or `router` beside them")
    if isinstance(children.get("base_layer"), nn.Linear):  # the rest are its adapters, which are most of the modules
        return
    for name, child in module.named_children():
        yield from _blocks([*trail, (name, child)], read)


def _style(block: nn.Module, router: nn.Module) -> Style:
    experts = block._modules.get("experts")
    if experts is None:
        return Style.SORTED
    if isinstance(experts, nn.ModuleList):
        return Style.METHOD if hasattr(block, "moe") else Style.INLINE
    if getattr(block, "zero_expert_num", 0):
        return Style.ROUTER
    if isinstance(weighing.known_code(type(router).forward), Rewritten):
        return Style.REWRITTEN
    if any(kind.__name__ == "Llama4Router" for kind in type(router).__mro__):
        return Style.DENSE
    if len(arguments_of(type(unwrapped(experts)).forward)) < 2:
        raise unsupported(block, "it does not pass expert ids to its experts")
    return Style.MODULE


@functools.lru_cache(maxsize=256)
def arguments_of(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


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
