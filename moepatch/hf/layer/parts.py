"""Run a part of a layer: by replaying a recording where that is sure to do the same, and else statement by statement.

A part is a run of statements with a step among them. A recording serves every layer with the same `Blueprint`, for
inputs and weights with the same shapes, for as long as the code stays the same.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack

from moepatch.hf import interception, recompute
from moepatch.hf.layer import replayed, trusted
from moepatch.hf.layer.blueprint import PLAIN, Blueprint, refuse_watched
from moepatch.hf.layer.capturing import is_collecting, only_captures
from moepatch.hf.layer.plan import Plan, Signature, Statements, flattened
from moepatch.hf.layer.replayed import Call
from moepatch.hf.layer.steered import Request, planner_of
from moepatch.ops.modes import why_dispatch_intercepts
from moepatch.patching import rehearsal
from moepatch.patching.rehearsal import NotReplayableError
from moepatch.patching.site import Site

WORTH_RECORDING = 4
"""A recording takes as long as this many calls save. So it takes as many like layers, or calls with like inputs."""
_MOST_PLANS = 64
_MOST_BLUEPRINTS = 4
"""Of one layer, which may go between training and evaluation, with its adapters on and off."""
_MOST_OWNERS = 4096
_facts = attrgetter("shape", "dtype", "requires_grad")


class Kind:
    """The layers that have one blueprint."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.owners: set[int] = set()
        self.plans: dict[Any, Plan | str | int] = {}
        """By the signature of a call: its plan, the reason why it can have none, or how often it has come."""
        self.same_code: trusted.SameCode | None = None
        self.bypassed: set[Any] = set()


class Part:
    """One for all the layers of a class."""

    _runs_by_statement = 0
    """Of all parts. Any of them may have changed what `status(model)` says of a module."""

    def __init__(self, site: Site, statements: Statements, other_site: Site | None = None) -> None:
        """If it joins two parts, `other_site` is the attention's."""
        self.site, self.statements = site, statements
        self._unreplayed: Callable[..., Any] = statements.function
        self._sites = (site,) if other_site is None else (site, other_site)
        self.joined: dict[Any, Part] = {}
        """With the parts that have come before this one."""
        self._kinds: weakref.WeakValueDictionary[str, Kind] = weakref.WeakValueDictionary()
        self._kinds_of: dict[int, list[Kind]] = {}
        """By the owner's identity, what it was of late. Any of them is checked before it is used."""
        self._turn: tuple[Kind, Kind] | None = None
        """The kind that the last owner to change has left, and the one that it has gone back to."""
        self._noted: dict[int, tuple[Blueprint, int]] = {}
        """By the owner's identity: the blueprint of the replay that `status(model)` last heard of, and when."""
        self._compiled: set[tuple[Any, ...]] = set()
        """What `_compile_ahead` has met."""

    def run(self, owner: nn.Module, values: tuple[Any, ...]) -> Any:
        site, phase = self.site, recompute.phase()
        if not site.enabled:
            return self._unreplayed(owner, *values)
        decided: Call | str | None = None
        tensors: list[Tensor] = []
        addresses: list[int] = []
        requests: list[Request] = []
        if phase is not recompute.Phase.RECOMPUTATION and can_replay(phase):
            try:
                decided = self._call(owner, flattened(values, tensors), tensors, addresses, requests)
            except NotReplayableError as error:
                decided = f"its statements run one by one: {error}"
        decided = recompute.as_in_forward(site, decided)
        if decided is None:
            Part._runs_by_statement += 1
            return self._unreplayed(owner, *values)
        if not isinstance(decided, Call):
            self._noted.pop(id(owner), None)
            return self._refused(decided, owner, values)
        if phase is recompute.Phase.RECOMPUTATION:
            return self._recompute(decided, values)
        self._count(decided)
        results = replayed.replay(decided, tensors, addresses, phase)
        return decided.plan.outputs(decided.modules, tensors, results, *requests)

    def _refused(self, reason: str, owner: nn.Module, values: tuple[Any, ...]) -> Any:
        """A call that would be replayed, were it not for the `reason`."""
        self._report(reason, owner)
        return self._unreplayed(owner, *values)

    def _report(self, reason: str, owner: nn.Module) -> None:
        if self.site.fallback is None:
            self.site.count_fallback(reason)
            self.site.note_call(owner)
        Part._runs_by_statement += 1

    def _count(self, call: Call) -> None:
        plan, owner = call.plan, id(call.modules[0])
        plan.count(call.modules)
        if self._noted.get(owner) != (now := (plan.blueprint, Part._runs_by_statement)):
            self._noted[owner] = now
            plan.note(call.modules)

    def _recompute(self, call: Call, values: tuple[Any, ...]) -> Any:
        tensors: list[Tensor] = []
        flattened(values, tensors)
        tensors += call.steering
        tensors += call.plan.blueprint.tensors_of(call.modules)
        layouts, addresses = _layouts_of(tensors)
        if layouts == call.plan.signature.layouts:
            self._count(call)
            results = replayed.replay(call, tensors, addresses, recompute.Phase.RECOMPUTATION)
        else:
            results = replayed.recompute_by_definition(call, tensors)
        return call.plan.outputs(call.modules, tensors, results)

    def _call(
        self, owner: nn.Module, inputs: Any, tensors: list[Tensor], addresses: list[int], requests: list[Request]
    ) -> Call | None:
        """Adds the routing tools' tensors and the weights to `tensors`, and fills in the other two lists."""
        backend = self.site.backend
        if not tensors or not (backend == "triton" or (backend == "auto" and tensors[0].device.type == "cuda")):
            return None
        names = self.statements.attributes
        if len(names) == 1 and type(owner._modules.get(names[0])) is nn.Linear:  # calling that is as quick
            return None
        kind, modules = self._kind_of(owner)
        for index in kind.blueprint.captured if torch.is_grad_enabled() else ():
            # As a side output of one autograd node, it would not get the gradient that goes on through the part.
            if any(map(is_collecting, filter(only_captures, modules[index]._forward_hooks.values()))):
                raise NotReplayableError("an output from inside it is asked for, as by output_router_logits")
        steering, count = None, len(tensors)
        if kind.blueprint.steered is not None:
            planner = planner_of(*modules[kind.blueprint.steered[1]]._forward_pre_hooks.values())
            if planner is not None and (request := planner.request(tensors[0])) is not None:
                requests.append(request)
                steering = request.stand_in, flattened(request.values, tensors)
        of_tools = tensors[count:]
        tensors += kind.blueprint.tensors_of(modules)
        layouts, addresses[:] = _layouts_of(tensors)
        if layouts is None:
            raise NotReplayableError("a tensor is not a plain one (sharded, quantised or offloaded?)")
        has_grad, device = torch.is_grad_enabled(), "cuda" if tensors[0].is_cuda else "cpu"
        if has_grad and any(map(Tensor.is_inference, tensors)):
            return None
        if kind.same_code is not None and not kind.same_code.holds():
            kind.plans, kind.same_code, kind.bypassed = {}, None, set()
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        key = inputs, steering, has_grad, has_grad and recompute.will_stop_early(), autocast, layouts
        plan = kind.plans.get(key, 0)
        if type(plan) is int:
            self._compile_ahead(kind, Signature(*key), tensors)
            worth = max(plan + 1, len(kind.owners)) >= WORTH_RECORDING
            kind.plans[key] = plan = self._record(kind, Signature(*key), tensors) if worth else plan + 1
            if len(kind.plans) > _MOST_PLANS:
                kind.plans = dict(list(kind.plans.items())[_MOST_PLANS // 4 :])
        if isinstance(plan, str):
            raise NotReplayableError(plan)
        return Call(plan, modules, of_tools) if isinstance(plan, Plan) else None

    def _kind_of(self, owner: nn.Module) -> tuple[Kind, list[Any]]:
        recent = self._kinds_of.get(id(owner), [])
        # A model's layers change together, as when a routing tool comes or goes, and a miss costs as much as a match.
        turn = self._turn
        follows = turn is not None and len(recent) > 1 and recent[0] is turn[0] and turn[1] in recent
        for kind in (turn[1], *recent) if turn is not None and follows else recent:
            if (modules := kind.blueprint.modules_of(owner)) is not None:
                if kind is not recent[0]:
                    self._turn = recent[0], kind
                    self._kinds_of[id(owner)] = [kind, *[other for other in recent if other is not kind]]
                elif follows:
                    self._turn = None
                return kind, modules
        refuse_watched(owner, self.statements.attributes, self.statements.is_inside_call)
        for kind in self._candidates(owner):
            if (modules := kind.blueprint.modules_of(owner)) is not None:
                if len(self._kinds_of) > _MOST_OWNERS:
                    self._kinds_of, self._noted = {}, {}
                kind.owners.add(id(owner))
                self._kinds_of[id(owner)] = [kind, *recent][:_MOST_BLUEPRINTS]
                return kind, modules
        raise NotReplayableError("an attribute of a module inside it cannot be compared")

    def _candidates(self, owner: nn.Module) -> Iterator[Kind]:
        """Most layers are like the one before, and comparing is much quicker than describing."""
        yield from list(self._kinds.values())[-_MOST_BLUEPRINTS:]
        blueprint = Blueprint(owner, self.statements.attributes, self.statements.is_inside_call)
        yield self._kinds.setdefault(blueprint.key, Kind(blueprint))

    def _compile_ahead(self, kind: Kind, signature: Signature, tensors: Sequence[Tensor]) -> None:
        """A recording that is thrown away finds the kernels of both passes, before the first call needs any."""
        if (key := (signature.has_grad, *kind.blueprint.types)) not in self._compiled:
            self._compiled.add(key)
            with contextlib.suppress(ImportError):  # without Triton, the ops say why they fall back
                from moepatch.cuda.ahead.collect import compile_ahead

                compile_ahead(lambda: self._record(kind, signature, tensors))

    def _record(self, kind: Kind, signature: Signature, tensors: Sequence[Tensor]) -> Plan | str:
        statements, plan = self.statements, None
        fallbacks = [site.fallback for site in self._sites]
        with rehearsal.rehearsing() as heard:
            heard.may_fall_back, heard.stops_early = self._sites, signature.stops_early
            try:
                plan = Plan(heard, statements, kind.blueprint, signature, tensors)
            except NotReplayableError as error:
                reason = str(error)
            except Exception as error:  # the statements will raise it again, if it is theirs
                reason = f"recording it raised {type(error).__name__}"
        for site, fallback in zip(self._sites, fallbacks, strict=True):
            site.fallback = fallback
        kind.bypassed |= heard.bypassed
        kind.same_code = trusted.SameCode(kind.blueprint.types, statements.sources, kind.bypassed)
        return reason if plan is None else plan


def left_to_caller(owner: nn.Module, *values: Any) -> None:
    """For a part whose caller has its own way to do the work, and takes `None` as the sign for that."""


def can_replay(phase: recompute.Phase) -> bool:
    """With gradients, only under checkpointing. A forward inside a backward is a reentrant checkpoint's."""
    if torch.is_grad_enabled() and phase is not recompute.Phase.FORWARD:
        if phase is recompute.Phase.OTHER_HOOKS or torch._C._current_graph_task_id() == -1:
            return False
    if _len_torch_dispatch_stack() or why_dispatch_intercepts() or interception.all_modules_are_hooked():
        return False
    for index in range(_len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(index)).__module__ != "torch.utils._device":
            return False
    return not torch.is_anomaly_enabled()


def _layouts_of(tensors: list[Tensor]) -> tuple[Any, list[int]]:
    """All that a recording assumes of the tensors, or `None` if one is not plain memory; and their addresses."""
    if not PLAIN.issuperset(map(type, tensors)):
        return None, []
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        layouts = *map(_facts, tensors), *map(Tensor.stride, tensors), *map(Tensor.get_device, tensors)
    except RuntimeError:  # sparse or nested
        return None, []
    if 0 in addresses or any(map(Tensor.is_neg, tensors)):
        return None, []
    return (*layouts, *[address % 16 for address in addresses]), addresses
