"""Llama 4, whose scores weigh an expert's input and not its output.

Its block sends every token to every expert, as zeros to those that it did not choose, and zeros come back. Here the
block sends only the chosen rows, and hands over which expert each is for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import handover, interception, recompute
from moepatch.hf.experts import gates
from moepatch.hf.experts.description import Description
from moepatch.hf.experts.stacked import Stacked
from moepatch.hf.forwards import Forward
from moepatch.hf.handover import Handover
from moepatch.hf.recognise import identify
from moepatch.patching.site import Fallback, Site, site_of

_DENSE_CALL = "its block did not run fused, and sends every token to every expert"
_ROUTER = "0ef8d87f9e"
_HARMLESS_HOOKS = ("torch.distributed.fsdp.", "deepspeed.", "moepatch.routing.", "contextlib", "transformers.utils.")
"""Those on the router that leave at most K scores of a token above zero. transformers' own only records the logits."""


class Chosen(Handover):
    """The input's rows are slots, and `ids` [S, 1] names the expert of each."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__(None)
        self.ids = ids

    def honour(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module, rows = args
        place = self.ids[:, 0], torch.arange(len(rows), device=rows.device)
        dense = rows.new_zeros((module.num_experts, *rows.shape)).index_put(place, rows)
        return forward(module, dense.flatten(0, 1)).view(dense.shape)[place]


def describe(module: Any) -> Description:
    activation, _, reason = gates.of_own_loop(module, module.act_fn)
    return Description(activation, transposed=True, declined=None if reason is None else Fallback(reason, False))


class ByHandover(Stacked):
    def __call__(self, site: Site, module: Any, x: Tensor, *routing: Any, handover: Handover | None = None) -> Any:
        if handover is None or not isinstance(handover.chain()[0], Chosen):
            return ops.decline(site, _DENSE_CALL, expected=_block_has_warned(site.target))
        return super().__call__(site, module, x, handover=handover)

    def choices(
        self, module: Any, x: Tensor, routing: tuple[Any, ...], handover: Handover | None
    ) -> tuple[Tensor, Tensor] | Fallback:
        chosen = None if handover is None else handover.chain()[0]
        if not isinstance(chosen, Chosen):
            return Fallback(_DENSE_CALL, False)
        return chosen.ids, torch.ones_like(chosen.ids, dtype=torch.float32)


def block(site: Site, module: Any, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
    if recompute.declines(site, why_block_must_run(module)):
        return None
    return route_sparsely(module, hidden)


def route_sparsely(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden.reshape(-1, module.hidden_dim)
    dense, logits = module.router(x)
    scores, ids = dense.topk(_unwrapped(module.router).top_k)
    routed = _call_experts(module.experts, (x[:, None] * scores[:, :, None]).flatten(0, 1), ids.reshape(-1, 1))
    out = module.shared_expert(x)
    return out.add_(routed if ids.shape[1] == 1 else routed.unflatten(0, ids.shape).sum(1)), logits


def why_block_must_run(module: Any) -> str | None:
    layers = handover.layers_of(module.experts)
    if why := handover.why_not_received(layers[-1]):
        return why.reason
    for layer in layers:
        if reason := handover.why_watched(layer):
            return reason
    declined = describe(layers[-1]).declined
    return declined.reason if declined is not None else why_router_may_choose_more(module)


def why_router_may_choose_more(module: Any) -> str | None:
    for layer in handover.layers_of(module.router):
        if interception.is_hooked(layer, _HARMLESS_HOOKS) or interception.has_own_forward(layer, layer.__dict__):
            return "the router has a hook or a forward on the instance, and may give a token more than top_k experts"
    router = module.router
    if "parameter_name" not in router.__dict__ and "base_layer" in router._modules:
        return "the router is wrapped as if it were a plain Linear"
    if identify(type(_unwrapped(router)).forward)[0] != _ROUTER:
        return "the router's code is not one that moepatch knows"
    return None


@torch.compiler.assume_constant_result
def _block_has_warned(experts_target: str) -> bool:
    return bool(site_of(experts_target.replace("Experts.forward", "Moe.forward")).fallbacks)


def _unwrapped(module: Any) -> Any:
    return handover.layers_of(module)[-1]


def _call_experts(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    chosen = Chosen(ids)
    out = handover.send(experts, chosen, rows, (), {})
    return chosen.honour(lambda _, dense: experts(dense), _unwrapped(experts), rows) if out is None else out


KNOWN: dict[Forward, str] = {ByHandover(describe): "5e4628827a", block: "b18419c5b1"}
