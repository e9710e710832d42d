"""Most blocks of transformers 4 choose and run their experts inside one function, with no place for a hook.

While a tool is attached, this stands in for those whose code is recognised. It does stock's arithmetic in stock's
order, or moepatch's where that is applied, so that watching changes no number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import interception, recompute
from moepatch.hf.v4 import blocks
from moepatch.patching.changes import owner_of
from moepatch.patching.site import site_of
from moepatch.routing.layers import Layer, unsupported
from moepatch.routing.weighing import known_code, stock_function

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x [T, H], ids [T, K], weights [T, K]) -> [T, H]"""


class InlineBlock:
    def __init__(self, layer: Layer) -> None:
        block = layer.block
        function = stock_function(type(block).forward)
        self._fused = known_code(function)
        if not isinstance(self._fused, blocks.Block):
            raise unsupported(block, f"its forward, from {owner_of(function)}, is not one that moepatch knows")
        own = vars(block).get("_old_forward", vars(block).get("forward"))
        if own is not None and not owner_of(own).startswith(("transformers.", "moepatch.", function.__module__)):
            raise unsupported(block, f"{owner_of(own)} has set a forward on the instance")
        self._layer, self._target = layer, f"{function.__module__}.{function.__qualname__.rpartition('.')[0]}"
        self._code = interception.BypassedCode(f"{self._target} (routing tools)", function)

    def forward(self, steer: Callable[[RunExperts], RunExperts], hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        block: Any = self._layer.block
        known, site = self._fused, site_of(f"{self._target}.forward")
        x = known.rows(block, hidden_states)
        fused = site.enabled and ops.backend_for(site, x) is not None
        fused = fused and not recompute.declines(site, interception.why_intercepted(self._code))
        logits = block.gate(x)
        weights, ids = self._choose(logits, x.dtype, fused)
        if fused:
            run = functools.partial(known.experts, site, block)
        else:
            run = functools.partial(blocks.call_each, block.experts, every=known.calls_idle)
        return known.finish(block, x, steer(run)(x, ids, weights)).reshape(hidden_states.shape), logits

    def _choose(self, logits: Tensor, dtype: torch.dtype, fused: bool) -> tuple[Tensor, Tensor]:
        site, choice = site_of(f"{self._target}.gate"), (logits, self._fused.spec(self._layer.block), dtype)
        return (ops.route(site, *choice) if fused and site.enabled else None) or blocks.route_plainly(*choice)
