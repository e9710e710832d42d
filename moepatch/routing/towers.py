"""A stack of MoE layers and the tools on it. Its hooks are there only for as long as a tool needs them."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from moepatch.errors import MoepatchError, OptionError
from moepatch.patching.rehearsal import NotReplayableError
from moepatch.routing import checkpointers, checkpoints, compiled, hooks, layers, noise, selective
from moepatch.routing.loans import Loan
from moepatch.routing.planned import Planner
from moepatch.routing.taps import Needs, Tap
from moepatch.routing.tools import OBSERVE, Forward, Place, Tool
from moepatch.routing.tower_calls import Call, TowerCalls


@dataclass(slots=True)
class _State:
    tools: tuple[Tool, ...] = ()
    forward: Forward | None = None
    real: Tensor | None = None
    outer_mask: Tensor | None = None
    """The 2-D attention mask of the call under way of the model around the tower."""
    link: noise.Link = field(default_factory=noise.Link)
    visits: tuple[int, ...] = ()
    """The slot of each looped layer that has routed in this forward, once for each pass."""
    lookout: Loan | None = None
    """As in `Forward`, for a checkpoint that began under such hooks."""


_fields_of = operator.attrgetter(*[one.name for one in fields(_State)])


class _Thread(threading.local):
    restored: Mapping[Tower, _State] | None = None
    """Set during a recomputation. Backward has a thread for each device."""


_thread = _Thread()
_lock = threading.RLock()
_known: weakref.WeakValueDictionary[tuple[int, int], Tower] = weakref.WeakValueDictionary()
_hooked: set[weakref.ref[Tower]] = set()
"""Every checkpoint goes through them, and a `WeakSet` is slow at that."""


class Tower:
    def __init__(self, stack: layers.Stack) -> None:
        self.module, self.depth, self.layers = stack.path[-1], stack.depth, stack.layers
        self._stack = stack
        """The latest, which is kept for the next search."""
        self.experts, self.top_k = stack.layers[0].experts, stack.layers[0].top_k
        self._blocks = {layer.block for layer in stack.layers}
        self.modality = stack.layers[0].modality
        places = [Place(layer, slot) for slot, layer in enumerate(stack.layers)]
        self._taps = [Tap(place, self._current, Planner(place, self._begun)) for place in places]
        self._watches_without_trace = all(tap.watches_without_trace for tap in self._taps)
        self._calls = TowerCalls(self.module, self._begin, self._end, self._note_outer_mask, _refit_all)
        self._present = _State()
        self._outer: nn.Module | None = None
        """A multimodal model may turn its 2-D mask into 4-D ones before it calls the tower."""
        self._holds: dict[object, tuple[Tool, ...]] = {}
        self._lookouts: weakref.WeakValueDictionary[tuple[Tool, ...], Loan] = weakref.WeakValueDictionary()
        self._tool_hooks: dict[Tool, list[hooks.Undo]] = {}
        self._needs = Needs()
        self._undo: list[hooks.Undo] = []

    @staticmethod
    def of(stack: layers.Stack) -> Tower:
        """Tools that were attached through different wrappers of a model meet in one tower."""
        compiled.notice_hooks(stack.is_compiled)
        key = id(stack.path[-1]), id(stack.layers[0].block)
        tower = _known.get(key)
        if tower is None or (tower.layers is not stack.layers and _facts(tower.layers) != _facts(stack.layers)):
            tower = _known[key] = Tower(stack)
        tower._stack = stack
        models = [module for module in stack.path[:-1] if isinstance(module, PreTrainedModel)]
        if models and tower._outer is None:
            with _lock:
                tower._outer = models[-1]
                if tower._undo:
                    tower._undo += tower._calls.hook_outer(tower._outer)
        return tower

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self._present.tools

    def has(self, stage: int) -> bool:
        """Whether a tool of that stage is on any of these layers, even one that was attached to a part of the tower."""
        sharing = [tower for tower in _hooked_towers() if not self._blocks.isdisjoint(tower._blocks)]
        return any(tool.stage == stage for tower in sharing for tool in tower.tools)

    def add(self, tool: Tool) -> None:
        if tool.stage != OBSERVE and checkpoints.recomputing():
            raise MoepatchError(
                "replay or configure was called during a backward, as happens inside a checkpointed function, and "
                "would not reach the recomputation; call it outside the checkpoint"
            )
        self._hold(tool, (tool,))
        tools = sorted((*self.tools, tool), key=lambda tool: tool.stage)
        self._present.tools, self._present.forward = tuple(tools), None

    def discard(self, tool: Tool) -> None:
        self._present.tools, self._present.forward = tuple(other for other in self.tools if other is not tool), None
        self._release(tool)

    @contextmanager
    def padding(self, real: Tensor | None) -> Iterator[None]:
        """For a caller that pads packed sequences and passes no mask. `real` is bool [T]."""
        self._present.real = real
        try:
            yield
        finally:
            self._present.real = None

    def _hold(self, key: object, tools: tuple[Tool, ...]) -> None:
        with _lock:
            self._holds[key] = tools
            self._fit()

    def _is_hooked_for(self, tools: tuple[Tool, ...]) -> bool:
        holds = [self._present.tools, *self._holds.values()]
        return tools in holds or any(set(tools) <= set(held) for held in holds)

    def _lend(self, tools: tuple[Tool, ...]) -> Loan:
        key = object()
        self._hold(key, tools)
        return Loan(functools.partial(self._release, key))

    def _release(self, key: object) -> None:
        with _lock:
            if self._holds.pop(key, None) is not None:
                self._fit()

    def _fit(self) -> None:
        tools = [tool for held in list(self._holds.values()) for tool in held]
        for gone in self._tool_hooks.keys() - tools:
            for undo in self._tool_hooks.pop(gone, ()):
                undo()
        if not tools:
            while self._undo:
                self._undo.pop()()
            for tap in self._taps:
                tap.remove()
            _hooked.discard(weakref.ref(self))
            if not _hooked:
                _binding.remove()
            return
        if not self._undo:
            self._undo = self._calls.hook() + ([] if self._outer is None else self._calls.hook_outer(self._outer))
            _hooked.add(weakref.ref(self, _hooked.discard))
            _binding.install()
        self._tool_hooks.update({tool: tool.hook() for tool in set(tools) - self._tool_hooks.keys()})
        self._needs = Needs(
            any(tool.jitter for tool in tools),
            any(tool.needs_logits for tool in tools),
            any(tool.reweighs for tool in tools),
            next((tool.gradient_scale for tool in reversed(tools) if tool.gradient_scale != 1), 1.0),
        )
        self._refit()

    def _refit(self) -> None:
        for tap in self._taps:
            tap.fit(self._needs)

    def _note_outer_mask(self, mask: Tensor | None) -> None:
        if (state := self._state()) is not None:
            state.outer_mask = mask

    def _state(self) -> _State | None:
        if _thread.restored is not None:
            state = _thread.restored.get(self)
        else:  # a recomputation with nothing to restore is of a forward from before any tool
            state = None if checkpoints.in_backward() else self._present
        return state if state is not None and state.tools else None

    def _current(self) -> Forward | None:
        return self._forward_in(self._state())

    def _forward_in(self, state: _State | None) -> Forward | None:
        if state is None:
            if self._lookouts:
                self._refuse_other_recomputation()
            return None
        # Without a forward, someone calls the layers one by one.
        forward = state.forward or self._start(lambda: Forward(self, state.tools, self.module.training))
        if forward.steered:
            forward.check_checkpointer()
        if forward.lookout is None and forward.differentiated and (unpack := checkpointers.other_unpack_hook()):
            forward.lookout = self._lookout(state.tools)
            if state.forward is None:  # no output will pass `_end`, and the routing weights may have no graph
                forward.lookout.keep_with_hook(unpack, (self, forward.steered))
        return forward

    def _begun(self) -> Forward | None:
        """For a replay. A layer that is called on its own makes a `Forward` at each hook, so those must run."""
        state = self._state()
        if state is not None and state.forward is None:
            raise NotReplayableError("the routing tools cannot tell how many tokens it routes")
        return self._forward_in(state)

    def _start(self, make: Callable[[], Forward]) -> Forward:
        forward = checkpoints.once(self, make)
        if checkpoints.in_followed_recomputation():
            forward.resume()
        return forward

    def _lookout(self, tools: tuple[Tool, ...]) -> Loan:
        """While it lives the tower stays hooked, even without tools, and so notices who reruns its layers."""
        return self._lookouts.get(tools) or self._lookouts.setdefault(tools, self._lend(tools))

    def _refuse_other_recomputation(self) -> None:
        if _thread.restored is not None or not checkpoints.in_backward():
            return
        steered = any(tools[0].stage != OBSERVE for tools in self._lookouts)
        if steered or not self._watches_without_trace:
            if name := checkpointers.other_recomputer():
                raise checkpointers.cannot_follow(f"a layer is rerun during backward by {name}")

    def draw(self, like: Tensor, width: float) -> Tensor:
        state = self._state()
        assert state is not None
        drawn, state.link = state.link.draw(like, width)
        return drawn

    def visit(self, slot: int) -> int:
        state = self._state()
        assert state is not None
        state.visits += (slot,)
        return state.visits.count(slot) - 1

    @selective.unseen
    def _begin(self, call: Call) -> None:
        state = self._state()
        if state is None:
            return
        if not call.is_compiled:
            self._refit()
        shape, real, mask = call.shape, state.real, state.outer_mask if call.has_other_mask else call.mask
        if real is None and shape is not None and mask is not None:
            real = (mask[:, -shape[1] :] != 0).flatten()  # with a cache, the mask covers the past too
        types = None if self.modality is None else call.token_types
        rows = None if types is None else (types.flatten() != 0) == bool(self.modality)
        state.forward = self._start(lambda: Forward(self, state.tools, call.training, shape, real, call.cache, rows))
        state.visits = ()
        state.forward.cache = None  # recomputations must not keep it alive

    def _end(self, output: Any) -> None:
        state = self._state()
        if state is None or state.forward is None:
            return
        forward, state.forward = state.forward, None
        for tool in forward.tools:
            tool.end(forward)
        if forward.lookout is not None:
            for value in tree_leaves(output):
                forward.lookout.keep_with_graph(value)
        for_images = self.modality == 1  # these do not run on a batch of text
        if output is not None and not forward.visited and not for_images:
            raise MoepatchError(
                f"no layer of {type(self.module).__name__} reached its experts module, so moepatch.routing saw "
                "nothing: another library has replaced the MoE blocks, or they were compiled before the first tool "
                "was attached"
            )


def _facts(stacked: tuple[layers.Layer, ...]) -> list[Any]:
    return [(layer.block, layer.experts, layer.top_k) for layer in stacked]


@torch.compiler.assume_constant_result
def _refit_all() -> None:
    """The compiler calls this as it traces a tower, and so before it meets the layers' hooks."""
    for tower in _hooked_towers():
        tower._refit()


def _hooked_towers() -> list[Tower]:
    return [tower for reference in list(_hooked) if (tower := reference()) is not None]


def _capture() -> checkpoints.Restore | None:
    states = {}
    is_hidden = checkpointers.other_unpack_hook()  # the checkpoint's own hooks are about to hide it from the layers
    for tower in _thread.restored or _hooked_towers():
        if (state := tower._state()) is not None:
            states[tower] = _fields_of(replace(state, lookout=tower._lookout(state.tools)) if is_hidden else state)
    return functools.partial(_restore, states) if states else None


def _restore(
    states: Mapping[Tower, tuple[Any, ...]],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    loans, copies = [], {}
    for tower, values in states.items():
        copies[tower] = state = _State(*values)
        if not tower._is_hooked_for(state.tools):
            loans.append(tower._lend(state.tools))
    before, _thread.restored = _thread.restored, copies
    try:
        return function(*args, **kwargs)
    finally:
        _thread.restored = before
        for loan in loans:
            if checkpoints.in_backward():  # hook the tower once for a backward, not once for each of its layers
                torch.autograd.Variable._execution_engine.queue_callback(loan)
            else:
                loan()


_binding = checkpoints.Binding(_capture)


def only_tower(model: nn.Module, action: str) -> list[Tower]:
    """The parts of the model's one tower: several if its layers differ."""
    stacks = layers.find(model)
    if not stacks:
        raise OptionError(f"{type(model).__name__} has no MoE layers, so there is nothing to {action}")
    if len({stack.path[-1] for stack in stacks}) > 1:
        names = ", ".join(stack.name for stack in stacks)
        raise OptionError(f"the model has several MoE towers ({names}); pass the submodule of the one to {action}")
    if len({stack.layers[0].top_k for stack in stacks}) > 1:
        raise OptionError(f"the layers of {type(model).__name__} differ in their top-k, so their ids form no array")
    return [Tower.of(stack) for stack in stacks]
