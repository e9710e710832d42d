"""Join a layer's parts with its attention's, which leaves two: before the attention function, and after it.

The layer puts off its first part, and calls the attention with a `Later` in place of the hidden states. The attention's
first part then does the work of both. Its last part is put off in the same way, for the layer's second.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from moepatch.hf import interception
from moepatch.hf.layer.capturing import takes_attention_weights
from moepatch.hf.layer.cuts import PartWithBlock
from moepatch.hf.layer.parts import Part, left_to_caller
from moepatch.hf.layer.plan import Statements
from moepatch.patching.site import Site

ATTENTION = "self_attn"


class Joinable(NamedTuple):
    """An attention class whose `forward` takes a `Later`, as it was when it was patched."""

    site: Site
    forward: Callable[..., Any]
    function: FunctionType
    """The one under the decorators, with `code`."""
    code: CodeType
    rewritten: Callable[..., Any]
    """What `forward` is for now. This stays so if another thread reverts between the layer's choice and its call."""


JOINABLE: weakref.WeakKeyDictionary[type, Joinable] = weakref.WeakKeyDictionary()


class _PutOff:
    """A call of a part. It has `outputs` once a later part has done its work."""

    __slots__ = ("outputs", "owner", "part", "values")

    def __init__(self, part: Part, owner: nn.Module, values: tuple[Any, ...]) -> None:
        self.part, self.owner, self.values = part, owner, values
        self.outputs: Any = None


class Later(NamedTuple):
    """One of the outputs of a part that has been put off. Only rewritten code ever holds one."""

    call: _PutOff
    number: int


def can_join(attention: Any) -> bool:
    """Whether calling the attention would do nothing but run its rewritten `forward`."""
    kind, state = type(attention), attention.__dict__
    known = JOINABLE.get(kind)
    if known is None or not known.site.enabled or kind.forward is not known.forward:
        return False
    if known.function.__code__ is not known.code or kind.__call__ is not nn.Module.__call__:
        return False
    if "forward" in state or "_compiled_call_impl" in state:
        return False
    if interception.is_intercepted(attention, state) and not all(
        map(takes_attention_weights, interception.hooks_of(attention))
    ):
        return False
    return interception.LINEAR.why_replaced() is None  # for `Module.__call__`


def call_attention(attention: Any, *args: Any, **kwargs: Any) -> Any:
    """Not through `Module.__call__`: before a recomputation it may have got a hook, which must not see a `Later`."""
    outputs = JOINABLE[type(attention)].rewritten(attention, *args, **kwargs)
    for hook in filter(takes_attention_weights, attention._forward_hooks.values()):
        hook(attention, args, outputs)
    return outputs


def put_off(part: Part, owner: nn.Module, values: tuple[Any, ...]) -> list[Later]:
    call = _PutOff(part, owner, values)
    return [Later(call, number) for number in range(part.statements.outputs)]


def run(part: Part, owner: nn.Module, values: tuple[Any, ...]) -> Any:
    """The part, after any that was put off and whose outputs are among `values`."""
    first, wires, plain = None, [], list(values)
    for place, value in enumerate(values):
        if type(value) is Later:
            if value.call.outputs is None:
                first, plain[place] = value.call, None
                wires.append((place, value.number))
            else:
                plain[place] = value.call.outputs[value.number]
    if first is None:
        return part.run(owner, tuple(plain))
    opens = first.owner._modules.get(ATTENTION) is owner
    key = first.part, tuple(wires)
    if key not in part.joined:
        part.joined[key] = _Joined(first.part, part, key[1], opens)
    both, first.values = (first.values, tuple(plain)), ()
    first.outputs, outputs = part.joined[key].run(first.owner if opens else owner, both)
    return outputs


class _Attempt(Part):
    """Two parts as one, whose owner is the layer. It gives `None` where it is not replayed."""

    def __init__(self, first: Part, second: Part, wires: tuple[tuple[int, int], ...], opens: bool) -> None:
        """If it `opens` the layer, then `first` is the layer's part, and else the attention's."""
        of_layer, of_attention = (first, second) if opens else (second, first)
        statements = Statements(
            functools.partial(_in_turn, first.statements.function, second.statements.function, wires, opens),
            (*of_layer.statements.attributes, *[f"{ATTENTION}.{name}" for name in of_attention.statements.attributes]),
            (*first.statements.sources, *second.statements.sources),
            2,
        )
        super().__init__(of_layer.site, statements, of_attention.site)
        self._unreplayed = left_to_caller

    def _report(self, reason: str, owner: nn.Module) -> None:
        """The parts will give their own reasons."""


class _Joined(_Attempt):
    """Where it is not replayed, it joins as much as comes before the MoE block, or else runs its parts in turn."""

    def __init__(self, first: Part, second: Part, wires: tuple[tuple[int, int], ...], opens: bool) -> None:
        super().__init__(first, second, wires, opens)
        self._unreplayed = functools.partial(_in_turn, _taking_values(first), _taking_values(second), wires, opens)
        self._cut = None
        if isinstance(second, PartWithBlock):
            self._cut = _Attempt(first, second.head, wires, opens), second.finish

    def _refused(self, reason: str, owner: nn.Module, values: tuple[Any, ...]) -> Any:
        if self._cut is not None:
            head, finish = self._cut
            if (outputs := head.run(owner, values)) is not None:
                return outputs[0], finish(reason, owner, outputs[1])
        return self._unreplayed(owner, *values)


def _taking_values(part: Part) -> Callable[..., Any]:
    return lambda owner, *values: part.run(owner, values)


def _in_turn(
    first: Callable[..., Any], second: Callable[..., Any], wires: tuple[tuple[int, int], ...], opens: bool,
    layer: nn.Module, first_values: tuple[Any, ...], second_values: tuple[Any, ...],
) -> tuple[Any, Any]:  # fmt: skip
    """The outputs of `first`, less those that `second` takes; and the outputs of `second`."""
    attention = layer._modules[ATTENTION]
    outputs, values = list(first(layer if opens else attention, *first_values)), list(second_values)
    for place, number in wires:
        values[place], outputs[number] = outputs[number], None
    return tuple(outputs), second(attention if opens else layer, *values)
