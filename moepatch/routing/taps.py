"""Reach one layer between its router and its experts, in whichever style its block is written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from moepatch.errors import MoepatchError
from moepatch.hf.forwards.routers.description import Step
from moepatch.hf.layer.steered import Planner
from moepatch.hf.v4 import dense_scores
from moepatch.patching import state
from moepatch.patching.gates import satisfies
from moepatch.routing import checkpoints, hooks
from moepatch.routing.gradients import scaled
from moepatch.routing.inline import InlineBlock, RunExperts
from moepatch.routing.layers import Routing, Style, unsupported, unwrapped
from moepatch.routing.tools import Forward, Place
from moepatch.routing.traced import Traced
from moepatch.routing.weighing import known_code

_LOGITS_FROM_A_HOOK = (Style.MODULE, Style.METHOD, Style.INLINE)


_VERSION_4 = satisfies(transformers.__version__, "<5")
_TRACED = "traced"
"""In place of a region, which compiled code does not know."""


class Needs(NamedTuple):
    """What the tools need of a layer, besides its ids and their weights."""

    router_input: bool = False
    logits: bool = False
    reweighing: bool = False
    gradient_scale: float = 1.0


class Tap:
    """`current` gives the forward that is under way, or `None` if no tool takes part in it."""

    def __init__(self, place: Place, current: Callable[[], Any], planner: Planner | None = None) -> None:
        self._place, self._layer, self._of_tower, self._planner = place, place.layer, current, planner
        layer = place.layer
        self._traced = Traced(current, self._route_now)
        self._inline = InlineBlock(layer) if layer.style is Style.INLINE else None
        self._code: Any = known_code(type(unwrapped(layer.router)).forward) if layer.style is Style.REWRITTEN else None
        self._undo: list[hooks.Undo] = []
        self._children: list[nn.Module | None] = []
        self._in_router: dict[str, nn.Module | None] = {}
        """The router's own children, one of which may give the logits."""
        self._needs = Needs()
        self._hooks: dict[object, list[Callable[[], hooks.Undo]]] = {}
        """For those children. They are kept, since `record` and `replay` come and go with each micro-batch."""
        self._logits: Tensor | None = None
        self._region: object = None
        """The part of a checkpointed run in which the router last gave its logits."""
        self._had_grad = False
        self._pre_hooks: list[dict[int, Any]] = []
        self._pre_hook_count = 0

    @property
    def watches_without_trace(self) -> bool:
        """Whether the block saves the same tensors for backward under an observer as without one."""
        style = self._layer.style
        return style in (Style.METHOD, Style.ROUTER) or (style is Style.MODULE and not _VERSION_4)

    def fit(self, needs: Needs) -> None:
        """Hooks sit outside wrappers, to see an adapter's effect, so they move when PEFT or FSDP wraps a module."""
        children = self._layer.block._modules.values()
        if [*children, *self._in_router.values()] != self._children:
            self._in_router = unwrapped(self._layer.router)._modules
            self._children, self._hooks = [*children, *self._in_router.values()], {}
            self._pre_hooks = [child._forward_pre_hooks for child in children if child is not None]
        elif self._undo and needs == self._needs:
            count, self._pre_hook_count = self._pre_hook_count, sum(map(len, self._pre_hooks))
            if count == self._pre_hook_count or not any(map(hooks.precede_checkpoint, self._pre_hooks)):
                return
        if self._undo:
            self.remove()
        key = needs[:-1], needs.gradient_scale != 1  # a schedule may give a new scale every step
        if (adders := self._hooks.get(key)) is None:
            adders = self._hooks[key] = [functools.partial(add, *args) for add, *args in self._hooks_for(needs)]
        self._needs, self._traced.needs_logits, self._traced.gradient_scale = needs, needs.logits, needs.gradient_scale
        self._undo = [add() for add in adders]

    def _hooks_for(self, needs: Needs) -> list[tuple[Any, ...]]:
        """Each a function of `hooks` and its arguments."""
        layer, block, style = self._layer, self._layer.block, self._layer.style
        gradient, is_simple = needs.gradient_scale != 1, not _VERSION_4 and layer.passes == 1 and layer.modality is None
        # The backward of compiled code has no place for the gradient of a parameter that the weights are scaled by.
        traceable = is_simple and style in (Style.MODULE, Style.ROUTER, Style.DENSE)
        traceable = traceable and not (needs.reweighing and layer.weighing.description.finish is not None)
        plannable = is_simple and style is Style.MODULE and not needs.router_input and not gradient
        hook = functools.partial(hooks.Hook, traceable=traceable, planner=self._planner if plannable else None)
        first = last = block._modules.get("experts")
        found: list[tuple[Any, ...]] = []
        if needs.router_input:
            found.append((hooks.before, layer.router, hook(self._before_router)))
        if style is Style.SORTED:
            first, last = block.get_submodule("input_linear"), block.get_submodule("output_linear")
            found.append((hooks.after, layer.router, hook(self._resort)))
        elif style is Style.DENSE:
            found.append((hooks.after, layer.router, hook(self._rescore)))
        elif style is Style.ROUTER:
            found.append((hooks.after, layer.router, hook(self._reroute)))
        elif style is Style.REWRITTEN:  # inside PEFT's wrapper, where an adapter on its weight is in effect
            found.append((hooks.after, unwrapped(layer.router), hook(self._rewrite)))
        elif needs.logits:
            module, again = self._source_of_logits()
            found.append((hooks.after, module, hook(functools.partial(self._keep_logits, again))))
        if style is Style.INLINE:
            return [*found, (hooks.around, block, "forward", self._instead_of_block)]
        if style is Style.METHOD:
            return [*found, (hooks.around, block, "moe", lambda run, *args: self._steer(run)(*args))]
        if style is Style.MODULE or gradient:
            found.append(
                (hooks.before, first, hook(self._before_experts if style is Style.MODULE else self._scale_inputs))
            )
        return [*found, (hooks.after, last, hook(self._after_experts))] if gradient else found

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._logits = self._region = None

    def _current(self) -> Any:
        return self._traced if is_dynamo_compiling() else self._of_tower()

    def _before_router(self, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, x = self._current(), args[0]
        if forward is None or not forward.jitter:
            return None
        return (torch.addcmul(x, x, forward.noise(x)), *args[1:]), kwargs

    def _source_of_logits(self) -> tuple[nn.Module, Step | None]:
        """A module, and how to compute them from its input if it does not return them."""
        router, weighing = self._layer.router, self._layer.weighing
        if weighing.returns_logits:
            return router, None
        if (child := weighing.linear_child) is not None:
            return child, None
        return unwrapped(router), weighing.description.logits  # an adapter on its weight is in effect only inside

    def _keep_logits(self, again: Step | None, module: Any, args: tuple[Any, ...], kwargs: Any, output: Any) -> None:
        forward = self._current()
        if forward is None or not forward.needs_logits:
            return
        if isinstance(output, Tensor):
            logits = output
        elif again is None:
            logits = output[0] if output[0].is_floating_point() else output[-1]
        else:
            logits = again(module, args[0])
        self._logits, self._had_grad = logits.reshape(-1, logits.shape[-1]), torch.is_grad_enabled()
        self._region = _TRACED if forward is self._traced else checkpoints.region()

    def _route(self, forward: Any, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        routing, self._logits = Routing(ids, weights, self._logits), None
        is_traced = forward is self._traced
        if forward.needs_logits and self._layer.style in _LOGITS_FROM_A_HOOK:
            known = not is_traced and self._region is not _TRACED
            parted = self._region is not checkpoints.region() if known else self._had_grad != torch.is_grad_enabled()
            if parted:
                raise MoepatchError(
                    f"a checkpoint separates the router of {type(self._layer.block).__name__} from its experts, and "
                    "replay and the router's losses need both in one pass; checkpoint the whole block or decoder layer"
                )
        return forward.route(routing) if is_traced else self._route_now(forward, routing)

    def _route_now(self, forward: Forward, routing: Routing) -> tuple[Tensor, Tensor]:
        if forward.needs_logits:
            self._check(routing)
        return forward.route(self._place, routing)

    def _check(self, routing: Routing) -> None:
        layer, logits = self._layer, routing.logits
        if logits is None or (layer.style is not Style.REWRITTEN and logits.shape != (len(routing.ids), layer.experts)):
            raise unsupported(layer.block, "it does not get one logit per token and expert from its router module")
        weighing = layer.weighing
        if not weighing.known and (reason := weighing.why_wrong(logits, routing.ids, routing.weights)):
            raise unsupported(layer.block, reason)

    def _reroute(self, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        forward = self._current()
        if forward is None:
            return None
        if len(output) != 3 or not _is_ids(output[2]):
            raise unsupported(self._layer.block, "its router does not return logits, weights and ids")
        self._logits = output[0]
        ids, weights = self._route(forward, output[2], output[1])
        return output[0], weights, ids

    def _rewrite(self, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        forward = self._current()
        if forward is None:
            return None
        logits, weights, ids = self._code.read(router, args[0], output, forward.needs_logits)
        self._logits = logits
        ids, weights = self._route(forward, ids, weights)
        return self._code.write(router, output, logits, weights, ids)

    def _rescore(self, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        forward = self._current()
        if forward is None:
            return None
        if len(output) != 2 or output[0].shape != output[1].shape:
            raise unsupported(self._layer.block, "its router does not return a score and a logit for each expert")
        scores, logits = output
        # The experts that have a score were chosen. The logits find those whose score was rounded to 0.
        free = logits.detach().masked_fill(scores != 0, torch.inf).topk(self._layer.top_k).indices
        chosen, self._logits = scores.gather(1, free), logits
        ids, weights = self._route(forward, free, chosen)
        if ids is free and weights is chosen:
            return None
        return torch.zeros_like(scores).scatter(1, ids, weights), logits

    def _scale_inputs(self, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes back, for all that leads up to the experts, the scale that `_after_experts` gives their gradient."""
        forward = self._current()
        if forward is None:
            return None
        return tree_map_only(Tensor, lambda value: scaled(value, 1 / forward.gradient_scale), (args, kwargs))

    def _before_experts(self, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self._current()
        if forward is None:
            return None
        if forward.only_watched and len(args) == 3 and _is_ids(args[1]) and not _VERSION_4:
            forward.route(self._place, Routing(args[1], args[2], None))  # a monitor must cost under 1%
            return None
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key, value in values.items() if isinstance(value, Tensor)]
        if len(keys) != 3 or values[keys[1]].is_floating_point() == values[keys[2]].is_floating_point():
            raise unsupported(self._layer.block, "its experts are not called with an input, ids and weights")
        x, ids, weights = keys if values[keys[2]].is_floating_point() else (keys[0], keys[2], keys[1])
        given = values[weights]
        dense = _VERSION_4 and given.shape[-1] == self._layer.experts  # [T, E], with zeros
        chosen = given.gather(1, values[ids]) if dense else given
        values[ids], routed = self._route(forward, values[ids], chosen)
        if routed is not chosen:
            values[weights] = dense_scores.spread(given, values[ids], routed) if dense else routed
        if forward.dropped is not None and _exchanges_tokens(experts):
            values[ids] = values[ids].masked_fill(forward.dropped, -1)  # so that they do not travel
        for key in (x, weights):
            values[key] = scaled(values[key], 1 / forward.gradient_scale)
        return tuple(values[at] for at in range(len(args))), {key: values[key] for key in kwargs}

    def _after_experts(self, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> Any:
        forward = self._current()
        return None if forward is None else scaled(out, forward.gradient_scale)

    def _steer(self, run: RunExperts) -> RunExperts:
        forward = self._current()
        return run if forward is None else functools.partial(self._run_steered, forward, run)

    def _run_steered(self, forward: Forward, run: RunExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids, weights = self._route(forward, ids, weights)
        scale = forward.gradient_scale
        return scaled(run(scaled(x, 1 / scale), ids, scaled(weights, 1 / scale)), scale)

    def _instead_of_block(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inline is None or self._current() is None:
            return original(*args, **kwargs)
        return self._inline.forward(self._steer, *args, **kwargs)

    def _resort(self, router: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """This router keeps its ids to itself, so choose again. Like it, this waits for the device."""
        forward, layer = self._current(), self._layer
        if forward is None:
            return None
        logits = self._logits = output[-1]
        top, free = logits.topk(layer.top_k)
        chosen = top.softmax(1).to(output[2].dtype)
        ids, weights = self._route(forward, free, chosen)
        if ids is free and weights is chosen:
            return None
        order = ids.flatten().argsort(stable=True)
        sizes = ids.flatten().bincount(minlength=layer.experts).tolist()
        return order, order // layer.top_k, weights.flatten()[order], sizes, logits


def _is_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int64


def _exchanges_tokens(experts: nn.Module) -> bool:
    """Whether one of `moepatch.parallel`'s own dispatchers runs them, which all take -1 for no expert."""
    return isinstance(getattr(vars(unwrapped(experts)).get(state.PARALLEL), "_dispatcher", None), str)
