"""Have the experts add the layer's last residual, as they sum each token's slots.

From there to the layer, the sum stands in for their output. So it may only pass through code that is known to do
nothing but reshape it and return it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from moepatch import ops
from moepatch.hf import handover, interception, offers
from moepatch.hf.layer.capturing import RECORDERS
from moepatch.hf.recognise import identify, is_replacement
from moepatch.patching import rehearsal

_BLOCKS = {"f052c7a698", "25bf49c177", "508b0ab9e5", "7292d57ddc", "e2e46d6c19", "3a8da38b93", "c679c68b2a"}
"""They return their experts' output in their input's shape: Qwen3-MoE, Mixtral, gpt-oss, OLMoE, PhiMoE, MiniMax-M2
and MiMo-V2-Flash."""
_NEVER_CALL_EXPERTS = (*RECORDERS, "moepatch.")
_as_no_view = torch.ops.aten._unsafe_view.default
"""FSDP2 hooks a layer's output, and a view loses its hooks when it is written to."""


def can_offer(block: Any, x: Any, residual: Any) -> bool:
    digest, key = identify(getattr(type(block), "forward", None))
    if digest not in _BLOCKS or type(x) is not Tensor or type(residual) is not Tensor or x.shape != residual.shape:
        return False
    experts = handover.layers_of(block.experts)
    if not all(is_replacement(type(module).forward) for module in experts):
        return False
    for module in (block, *experts):
        if _is_watched(module) or type(module).__call__ is not nn.Module.__call__:
            return False
    # A hook on the router could call the experts before the block does.
    for router in handover.layers_of(block._modules.get("gate") or block.router):
        if interception.is_hooked(router, _NEVER_CALL_EXPERTS) or interception.has_own_forward(router, router.__dict__):
            return False
    return not (interception.why_not_skippable(interception.LINEAR) or interception.code_of(key).why_replaced())


def _is_watched(module: nn.Module) -> bool:
    """The routing tools' hook before the experts does not see their output."""
    state = module.__dict__
    if not interception.is_intercepted(module, state):
        return False
    return bool(
        state["_forward_hooks"]
        or interception.is_hooked(module, ("moepatch.routing.",))
        or interception.has_own_forward(module, state)
    )


def call_and_add(block: Any, x: Tensor, residual: Tensor, paired: bool) -> Any:
    """The block's output, plus the residual. If that is `paired` with the router's scores, the first of the two."""
    heard = rehearsal.thread.rehearsal  # only a recording is sure to save the same tensors in its recomputation
    offered = ops.Residual(residual, ends_checkpoint=heard is not None and heard.stops_early)
    outer, offers.thread.residual = offers.thread.residual, (handover.layers_of(block.experts)[-1], offered)
    try:
        output = block(x)
    finally:  # a checkpoint ends its recomputation by raising
        offers.thread.residual = outer
    y = output[0] if paired else output
    total = _as_no_view(y, y.shape) if offered.is_added else residual + y
    return (total, *output[1:]) if paired else total
