"""A part's recording for one kind of layer and one kind of input, with all else that a call of the part would do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.hf.layer import trusted
from moepatch.hf.layer.blueprint import Blueprint
from moepatch.hf.layer.capturing import only_captures
from moepatch.hf.layer.steered import Request, StandIn
from moepatch.patching.rehearsal import NotReplayableError, Rehearsal
from moepatch.patching.site import Site

_CONSTANTS = {int, bool, float, str, type(None), torch.Size, torch.dtype}


class Statements(NamedTuple):
    """Those of a part, as a function of their owner and of the variables that they read."""

    function: Callable[..., Any]
    attributes: tuple[str, ...]
    """That they take from the owner. A dotted name is an attribute of one of its children."""
    sources: tuple[trusted.Source, ...]
    outputs: int
    is_inside_call: bool = False
    """Whether they stand for the `forward` of their only attribute, which foreign code has called with its hooks."""


class Signature(NamedTuple):
    """All that a plan assumes of a call, besides the blueprint."""

    inputs: Any
    """As `flattened` gives them."""
    steering: tuple[StandIn, Any] | None
    """Of the routing tools' request, with its values flattened after the inputs."""
    has_grad: bool
    stops_early: bool
    """As in `Rehearsal`."""
    autocast: torch.dtype | None
    layouts: Any
    """Of the plan's tensors."""


class _Tensor:
    """Takes a tensor's place in some nested tuples."""

    def __init__(self, number: int) -> None:
        self.number = number


_PLACES = [_Tensor(number) for number in range(256)]


def flattened(values: Any, tensors: list[Tensor]) -> Any:
    """Nested tuples with their tensors moved to `tensors`. What is left can be hashed."""
    found = []
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            pass
        elif kind is tuple:
            value = flattened(value, tensors)
        elif isinstance(value, Tensor):
            tensors.append(value)
            value = _PLACES[len(tensors) - 1]
        else:
            raise NotReplayableError(f"it takes or gives a {kind.__name__}")
        found.append(value)
    return tuple(found)


def filled(values: Any, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([
        tensors[value.number] if type(value) is _Tensor else filled(value, tensors) if type(value) is tuple else value
        for value in values
    ])  # fmt: skip


class Plan:
    """Its tensors are those among the part's inputs, then the routing tools', then the blueprint's."""

    def __init__(
        self, rehearsal: Rehearsal, statements: Statements, blueprint: Blueprint, signature: Signature,
        tensors: Sequence[Tensor],
    ) -> None:  # fmt: skip
        """`rehearsal` is the one under way."""
        from moepatch.cuda.replay.recording import Recording

        self._statements, self.blueprint, self.signature = statements, blueprint, signature
        self.is_inside_call = statements.is_inside_call
        self._modules: list[Any] = []
        trusted.check_code(blueprint.types, statements.sources)
        self.recording = Recording(self._rehearse, tensors)
        places = {id(module): index for index, module in enumerate(self._modules)}
        self._calls, self._fallbacks = rehearsal.calls, rehearsal.fallbacks
        self._notes = [(site, places[id(m)], fallback) for site, m, fallback in rehearsal.notes if id(m) in places]
        self._stepped_down = [note for note in self._notes if note[2] is not None]
        self._modules = []

    def _rehearse(self, tensors: list[Tensor]) -> list[Tensor]:
        self._modules, self._outputs, leaves = self._run(tensors, check=True)
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        results = list({id(leaf): leaf for leaf in leaves if id(leaf) not in numbers}.values())
        numbers.update({id(result): len(tensors) + number for number, result in enumerate(results)})
        self._sources = [numbers[id(leaf)] for leaf in leaves]
        """For each tensor among the outputs, its place among the plan's tensors followed by its results."""
        self._marks = [(number, dict(vars(result))) for number, result in enumerate(results) if vars(result)]
        self._carrier = self._find_carrier(leaves, numbers)
        return results

    def _find_carrier(self, leaves: list[Tensor], numbers: dict[int, int]) -> int | None:
        """The place of the one output whose gradient leads to the block, which the routing tools' losses join."""
        if self.signature.steering is None or not self.signature.has_grad:
            return None
        own: list[Tensor] = []
        flattened(filled(self._outputs[0], leaves), own)
        places = {numbers[id(output)] for output in own if output.grad_fn is not None}
        if len(places) > 1:
            raise NotReplayableError("the routing tools cannot tell which of its results is the block's")
        return next(iter(places), None)

    def _run(self, tensors: Sequence[Tensor], check: bool = False) -> tuple[list[Any], Any, list[Tensor]]:
        """On new modules. It gives the part's outputs, the tools' outcomes, and each capture's index and output."""
        blueprint, leaves, captured = self.blueprint, list[Tensor](), list[tuple[int, Any]]()
        modules = blueprint.build(tensors[len(tensors) - len(blueprint.slots) :])
        for index in () if self.signature.has_grad else blueprint.captured:
            modules[index]._forward_hooks[0] = _capture(captured, index)
        if check:
            trusted.check_experts(modules)
        before, outcomes = [dict(vars(module)) for module in modules], list[Any]()
        with self._steered(modules, tensors, outcomes):
            outputs = self._statements.function(modules[0], *filled(self.signature.inputs, tensors))
        if len(outcomes) != (self.signature.steering is not None):
            raise NotReplayableError("it does not call the experts that the routing tools are on just once")
        for module, state in zip(modules, before, strict=True):
            if len(state) != len(vars(module)) or any(vars(module).get(key) is not state[key] for key in state):
                raise NotReplayableError(f"{type(module).__name__} changes its own attributes")
        return modules, flattened((outputs, tuple(outcomes), *captured), leaves), leaves

    def _steered(
        self, modules: list[Any], tensors: Sequence[Tensor], outcomes: list[Any]
    ) -> AbstractContextManager[None]:
        if self.signature.steering is None or self.blueprint.steered is None:
            return nullcontext()
        stand_in, values = self.signature.steering
        return stand_in(modules[self.blueprint.steered[0]], filled(values, tensors), outcomes)

    def results_by_definition(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the recording gives, from the statements themselves."""
        leaves = self._run(tensors)[2]
        return [leaves[self._sources.index(len(tensors) + n)] for n in range(len(self.recording.has_grad))]

    def count(self, modules: Sequence[Any]) -> None:
        """As if each patch inside had been called."""
        for site, backend in self._calls:
            site.count_call(backend)
        for site, reason in self._fallbacks:
            site.count_fallback(reason)
        _note(self._stepped_down, modules)  # each call of the layer starts by clearing these

    def note(self, modules: Sequence[Any]) -> None:
        """How each module has fared, for `status(model)`."""
        _note(self._notes, modules)

    def outputs(
        self, modules: Sequence[Any], tensors: list[Tensor], results: Sequence[Tensor], request: Request | None = None
    ) -> tuple[Any, ...]:
        for number, marks in self._marks:
            results[number].__dict__.update(marks)
        every = [*tensors, *results]
        leaves = [every[source] for source in self._sources]
        outputs, outcomes, *captured = self._outputs
        if request is not None:
            request.report(filled(outcomes[0], leaves), None if self._carrier is None else every[self._carrier])
        for index, output in filled(captured, leaves) if captured else ():
            for hook in filter(only_captures, modules[index]._forward_hooks.values()):
                hook(modules[index], (), output)
        return filled(outputs, leaves)


def _note(notes: list[tuple[Site, int, Any]], modules: Sequence[Any]) -> None:
    for site, index, fallback in notes:
        site.fallback = fallback
        site.note_call(modules[index])


def _capture(captured: list[tuple[int, Any]], index: int) -> Callable[..., None]:
    """A plain function, so that the steps know it for moepatch's own hook."""
    return lambda module, args, output: captured.append((index, output))
