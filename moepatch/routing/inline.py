"""Most blocks of transformers 4 choose and run their experts inside one function, with no place for a hook.

While a tool is attached, this stands in for those whose code is recognised. It does stock's arithmetic in stock's
order, or moepatch's where that is applied, so that watching changes no number.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moepatch import ops
from moepatch.hf.adapters import ADAPTERS, blocks
from moepatch.hf.replace import is_replacement
from moepatch.patching.changes import owner_of
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.site import site_of
from moepatch.routing.layers import Layer, unsupported

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x [T, H], ids [T, K], weights [T, K]) -> [T, H]"""


class InlineBlock:
    def __init__(self, layer: Layer) -> None:
        block = layer.block
        function = type(block).forward
        function = function.__wrapped__ if is_replacement(function) else function  # type: ignore[attr-defined]
        self._adapter = _adapter_of(function)
        if self._adapter not in (blocks.plain, blocks.with_shared_expert, blocks.mixtral):
            raise unsupported(block, f"its forward, from {owner_of(function)}, is not one that moepatch knows")
        own = vars(block).get("_old_forward", vars(block).get("forward"))
        if own is not None and not owner_of(own).startswith(("transformers.", "moepatch.", function.__module__)):
            raise unsupported(block, f"{owner_of(own)} has set a forward on the instance")
        self._layer, self._target = layer, f"{function.__module__}.{function.__qualname__.rpartition('.')[0]}"

    def forward(self, steer: Callable[[RunExperts], RunExperts], hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        block: Any = self._layer.block
        if self._adapter is blocks.mixtral and block.training and block.jitter_noise > 0:
            noise = torch.empty_like(hidden_states).uniform_(1 - block.jitter_noise, 1 + block.jitter_noise)
            hidden_states = hidden_states * noise
        x = hidden_states.view(-1, hidden_states.shape[-1])
        logits = block.gate(x)
        site = site_of(f"{self._target}.forward")
        fused = site.enabled and ops.backend_for(site, x) is not None
        weights, ids = self._choose(logits, x.dtype, fused)
        run = functools.partial(blocks.routed_elsewhere, site, block) if fused else functools.partial(_loop, block)
        out = steer(run)(x, ids, weights)
        if self._adapter is blocks.with_shared_expert:
            shared = block.shared_expert(x)
            out = out + torch.sigmoid(block.shared_expert_gate(x)) * shared
        return out.reshape(hidden_states.shape), logits

    def _choose(self, logits: Tensor, dtype: torch.dtype, fused: bool) -> tuple[Tensor, Tensor]:
        layer, site = self._layer, site_of(f"{self._target}.gate")
        if fused and site.enabled and (routed := ops.route(site, logits, layer.top_k, layer.renormalize, dtype)):
            return routed
        weights, ids = logits.softmax(1, dtype=torch.float32).topk(layer.top_k)
        return (weights / weights.sum(1, keepdim=True) if layer.renormalize else weights).to(dtype), ids


def _loop(block: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Like stock's, it waits for the device, and leaves the gradients of idle experts `None`."""
    experts: nn.ModuleList = block.experts
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        slot, token = torch.where(expert == ids.T)
        out.index_add_(0, token, (experts[expert](x[token]) * weights[token, slot, None]).to(x.dtype))
    return out


@functools.lru_cache(maxsize=64)
def _adapter_of(function: Any) -> Any:
    if hasattr(function, "__wrapped__"):
        return None
    try:
        defined = definitions(inspect.getsource(sys.modules[function.__module__]))
        return ADAPTERS.get(fingerprint(defined, function.__qualname__).digest)
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        return None
