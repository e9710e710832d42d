"""All that a part of a layer depends on in its modules, other than the values of their tensors.

Layers with the same blueprint do the same work, so they share their recordings. Each call compares its layer with the
blueprint, in a few passes that run in C. A blueprint holds no module and no tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PretrainedConfig

from moepatch.hf import interception
from moepatch.hf.layer import packed
from moepatch.hf.layer.capturing import only_captures
from moepatch.hf.layer.steered import planner_of
from moepatch.patching.rehearsal import NotReplayableError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSORS = ("_parameters", "_buffers")
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training", *_HOOKS, *_TENSORS}
_NEVER_READ = {"kwargs", "quant_state"}
"""PEFT's wrappers keep their constructor's, which name the layer. A `Linear4bit` has a spare of its weight's state."""
PLAIN = {Tensor, nn.Parameter, nn.Buffer}
_OF_OWN_FORWARD = {"forward", "_old_forward", "forward_origin", "_hf_hook"}
CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
"""They are never called."""
_MOST_MODULES = 1024
_children = itemgetter("_modules")


class _Leaf:
    """In a description, it stands for a value that `==` must not be trusted with, or that must not be kept alive."""

    def __init__(self, text: str, accepts: Callable[[Any], bool], value: Callable[[], Any] = lambda: None) -> None:
        self._text, self._accepts, self.value = text, accepts, value

    def __eq__(self, other: object) -> bool:
        return self._accepts(other)

    def __repr__(self) -> str:
        return self._text


_TENSOR = _Leaf("tensor", lambda other: type(other) in PLAIN)
_OTHER_TENSOR = _Leaf("other tensor", lambda other: isinstance(other, Tensor) and type(other) not in PLAIN)
_CAPTURES = _Leaf("captures", lambda hooks: _can_serve(hooks) and any(map(only_captures, hooks.values())))


def _are_planned(hooks: dict[int, Any]) -> bool:
    """With two, the tools were attached to both the model and a part of it."""
    return len(hooks) == 1 and planner_of(*hooks.values()) is not None


_PLANNED = _Leaf("planned", _are_planned)


class Slot(NamedTuple):
    """Where a tensor is. FSDP1 keeps its views as plain attributes, which have no `holder`."""

    module: int
    holder: str | None
    name: str
    recipe: packed.Recipe | None = None
    """A packed weight has a slot for each of its parts."""
    part: int = 0


class Blueprint:
    """The first modules are the owners, of which only the attributes in `names` count: `owner`, and any child that a
    dotted name leads through. The other modules are those attributes, and all that is inside them.

    With `is_inside_call`, the first of those is being called. Its hooks run around the part, so they do not count.
    """

    def __init__(self, owner: nn.Module, names: Sequence[str], is_inside_call: bool) -> None:
        modules, self._links, owned = _walk(owner, names, is_inside_call)
        self._owners = owners = len(owned)
        self._first_skipped = owners + is_inside_call
        if any(hasattr(type(modules[i]), name) for i in range(owners) for name in owned[i]):
            raise NotReplayableError("it calls a method of the layer")
        self.types = list(map(type, modules[owners:]))
        states = [vars(module) for module in modules]
        self._sizes = list(map(len, states[owners:])), list(map(len, map(_children, states)))
        self._own_forwards = [i for i, state in enumerate(states) if i >= owners and "forward" in state]
        skipped = list(enumerate(states))[self._first_skipped :]
        self.captured = [i for i, state in skipped if state["_forward_hooks"] == _CAPTURES]
        steered = [i for i, state in skipped if state["_forward_pre_hooks"]]
        if len(steered) > 1:
            raise NotReplayableError("the routing tools are on several of its blocks")
        self.steered = (self._links[steered[0] - 1][0], steered[0]) if steered else None
        """The block that the routing tools are on, and its experts."""
        self.slots: list[Slot] = []
        self._descriptions = [self._describe(i, module, owned) for i, module in enumerate(modules)]
        self._packed = [(at, slot.recipe) for at, slot in enumerate(self.slots) if slot.recipe and not slot.part]
        with_tensors = {slot.module for slot in self.slots}
        compared = [i for i, module in enumerate(modules) if type(module) not in CONTAINERS or i in with_tensors]
        self._getters = [(i, itemgetter(*self._descriptions[i])) for i in compared]
        self._expected = [tuple(self._descriptions[i].values()) for i in compared]
        used = (states[i][name] for i, description in enumerate(self._descriptions) for name in description)
        configs = {id(value): value for value in used if isinstance(value, PretrainedConfig)}.values()
        self._configs = [(weakref.ref(config), _described(vars(config))) for config in configs]
        identities = [id(kind) for kind in self.types]
        self.key = repr((identities, self._links, self._sizes, self._descriptions, [c for _, c in self._configs]))

    def _describe(self, index: int, module: nn.Module, owned: list[set[str]]) -> dict[str, Any]:
        state = vars(module)
        if index < len(owned):
            wanted = [name for name in state if name in owned[index] or name in ("training", *_TENSORS)]
        else:
            wanted = [name for name in state if name not in _OF_EVERY_MODULE | _OF_OWN_FORWARD | _NEVER_READ]
            if index < self._first_skipped:
                wanted = [name for name in wanted if name not in _HOOKS]
        description: dict[str, Any] = {}
        for name in wanted:
            value = state[name]
            if name in _TENSORS:
                if any(hasattr(tensor, "ds_id") for tensor in value.values()):
                    raise NotReplayableError("ZeRO-3 partitions its weights")
                description[name] = {key: self._add(Slot(index, name, key), tensor) for key, tensor in value.items()}
            elif isinstance(value, Tensor):
                description[name] = self._add(Slot(index, None, name), value)
            elif callable(value) and hasattr(type(module), name):
                raise NotReplayableError(f"a module inside it has a {name} of its own")
            elif name in _HOOKS and value:
                description[name] = _PLANNED if _are_planned(value) else _CAPTURES
            else:
                description[name] = _described(value)
        return description

    def _add(self, slot: Slot, tensor: Tensor | None) -> _Leaf | None:
        """Gives what stands for the tensor in a description."""
        if tensor is None:
            return None
        if (found := packed.opened(tensor)) is None:
            self.slots.append(slot)
            return _TENSOR if type(tensor) in PLAIN else _OTHER_TENSOR
        recipe, parts = found
        self.slots += [slot._replace(recipe=recipe, part=part) for part in range(len(parts))]
        return _Leaf(repr(recipe), recipe.describes)

    def modules_of(self, owner: nn.Module) -> list[Any] | None:
        """The owner's, if they are as described."""
        modules, states = [owner], [owner.__dict__]
        try:
            for parent, name in self._links:
                module = states[parent]["_modules"][name]
                modules.append(module)
                states.append(module.__dict__)
            if (
                list(map(type, modules[self._owners :])) != self.types
                or (list(map(len, states[self._owners :])), list(map(len, map(_children, states)))) != self._sizes
                or self._expected != [get(states[index]) for index, get in self._getters]
            ):
                return None
            for config, description in self._configs:
                if description != config().__dict__:
                    return None
        except (KeyError, AttributeError, RuntimeError, ValueError):  # the last two are an array's, from `==`
            return None
        if self._own_forwards and any(interception.has_own_forward(modules[i], states[i]) for i in self._own_forwards):
            return None
        return modules

    def tensors_of(self, modules: Sequence[Any]) -> list[Any]:
        tensors = [
            modules[index].__dict__[holder][name] if holder else modules[index].__dict__[name]
            for index, holder, name, _, _ in self.slots
        ]
        for at, recipe in self._packed:
            if parts := recipe.parts_of(tensors[at]):
                tensors[at : at + len(parts)] = parts
        return tensors

    def build(self, tensors: Sequence[Tensor]) -> list[Any]:
        """New modules as described, around `tensors`. They have no hooks, and no forwards of their own."""
        modules: list[Any] = [object.__new__(kind) for kind in (*[nn.Module] * self._owners, *self.types)]
        for module, description in zip(modules, self._descriptions, strict=True):
            nn.Module.__init__(module)
            vars(module).update({name: _value_of(item) for name, item in description.items() if name not in _HOOKS})
        for module, (parent, name) in zip(modules[1:], self._links, strict=True):
            modules[parent]._modules[name] = module
        pairs = zip(self.slots, tensors, strict=True)
        for (index, holder, name, recipe), group in groupby(pairs, key=lambda pair: pair[0][:4]):
            parts = [tensor for _, tensor in group]
            place = vars(modules[index])[holder] if holder else vars(modules[index])
            place[name] = parts[0] if recipe is None else recipe.weight(parts)
        return modules


def refuse_watched(owner: nn.Module, names: Sequence[str], is_inside_call: bool) -> None:
    """Quicker than making a blueprint, for layers that are refused on every call."""
    _walk(owner, names, is_inside_call)


def _walk(
    owner: nn.Module, names: Sequence[str], is_inside_call: bool
) -> tuple[list[Any], list[tuple[int, str]], list[set[str]]]:
    """The modules; for each but the first, its parent's index and its name there; and the names of each owner."""
    by_owner: dict[str, set[str]] = {"": set()}
    for child, _, name in (name.rpartition(".") for name in names):
        by_owner.setdefault(child, set()).add(name)
    links, owned = [(0, child) for child in by_owner if child], list(by_owner.values())
    modules: list[Any] = [owner, *[owner._modules[child] for _, child in links]]
    for index, module in enumerate(modules):
        state, is_owner = module.__dict__, index < len(owned)
        if not is_owner and interception.is_intercepted(module, state):
            before = state["_forward_pre_hooks"]
            hooked = any(state[name] for name in _HOOKS[2:]) or not _can_serve(state["_forward_hooks"])
            hooked = hooked or (bool(before) and not _are_planned(before))
            if (hooked and index >= len(owned) + is_inside_call) or interception.has_own_forward(module, state):
                raise NotReplayableError(f"its {links[index - 1][1]} has a hook or a forward of its own")
        for name, inner in state["_modules"].items():
            if not is_owner or name in owned[index]:
                if inner is None or len(modules) > _MOST_MODULES:
                    raise NotReplayableError("it has an empty place for a module, or too many modules")
                modules.append(inner)
                links.append((index, name))
    return modules, links, owned


def _can_serve(hooks: dict[int, Any]) -> bool:
    """A replay calls the capturing hooks afterwards, and does the work of the planned ones."""
    return all(only_captures(hook) or planner_of(hook) is not None for hook in hooks.values())


def _described(value: Any) -> Any:
    """A copy of the value that equals it for as long as it stays as it is."""
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if kind is float:  # which a tensor could equal
        return _Leaf(repr(value), lambda other: type(other) is float and other == value, lambda: value)
    if kind in (list, tuple):
        return kind(map(_described, value))
    if isinstance(value, dict) and (kind is dict or not value):
        return {key: _described(item) for key, item in value.items()}
    if kind is set:
        return set(value)
    try:
        reference: Callable[[], Any] = weakref.ref(value)
    except TypeError:
        reference = lambda: value  # noqa: E731
    return _Leaf(f"<{id(value)}>", lambda other: other is reference(), reference)


def _value_of(description: Any) -> Any:
    kind = type(description)
    if kind in (list, tuple, set):
        return kind(map(_value_of, description))
    if kind is dict:
        return {key: _value_of(item) for key, item in description.items()}
    return description.value() if kind is _Leaf else description
