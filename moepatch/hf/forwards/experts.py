"""Modules that hold all their experts in two stacked tensors.

Weights are read by attribute on every call and never kept: FSDP regathers them, and PEFT substitutes its own.
`lora` holds the adapters that PEFT's wrappers have handed down instead of merging them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.checks import backend_name, chosen_backend, why_backend_intercepts, why_not_silu
from moepatch.hf.lora.stacked import Handover, adapters_of, note_merged
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.saving import held, is_fsdp_managed
from moepatch.patching.site import Site


def stacked(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, lora: Handover | None = None
) -> Tensor | None:
    if _declines(site, module, why_not_silu(module)):
        return None
    return _run(site, module, x, ids, scores, ops.ExpertWeights(module.gate_up_proj, module.down_proj), lora)


def gpt_oss(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, lora: Handover | None = None
) -> Tensor | None:
    return None if _declines(site, module) else _run(site, module, x, ids, scores, gpt_oss_weights(module), lora)


def gpt_oss_weights(module: Any) -> ops.ExpertWeights:
    tensors = (module.gate_up_proj, module.down_proj, module.gate_up_proj_bias, module.down_proj_bias)
    return ops.ExpertWeights(*tensors, transposed=True, interleaved=True, clamp=ops.Clamp(module.alpha, module.limit))


def _declines(site: Site, module: Any, reason: str | None = None) -> bool:
    if chosen := chosen_backend(module):
        return recompute.declines(site, chosen, expected=True)
    return recompute.declines(site, reason or why_backend_intercepts(module))


def _run(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, weights: ops.ExpertWeights, lora: Handover | None
) -> Tensor | None:
    # transformers' own backends follow these flags rather than the eager code that was recognised.
    flags = {
        "has_gate": True,
        "has_post_expert_norm": False,
        "has_bias": weights.down_bias is not None,
        "is_transposed": weights.transposed,
        "is_concatenated": not weights.interleaved,
    }
    for flag, value in flags.items():
        if module.__dict__.get(flag, value) != value:
            return ops.decline(site, f"the module's {flag} is not {value}")
    return fuse(site, module, x, ids, scores, weights, lora)


def fuse(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, weights: ops.ExpertWeights, lora: Handover | None
) -> Tensor | None:
    if "parametrizations" in module._modules:
        note_merged(module)
    adapters = adapters_of(lora, weights)
    if torch.is_grad_enabled() and not is_dynamo_compiling():
        # Stock's backward reads a weight only for the gradient of its input, and reads a copy if PEFT merges.
        before_down = x.requires_grad or weights.gate_up.requires_grad
        weights = weights._replace(
            gate_up=_for_backward(module, weights.gate_up, x, x.requires_grad and adapters.gate_up is None),
            down=_for_backward(module, weights.down, x, before_down and adapters.down is None),
        )
    return ops.experts(site, x, ids, scores, weights, adapters)


def _for_backward(module: Any, weight: Tensor, x: Tensor, stock_reads_it: bool) -> Tensor:
    """A copy wherever stock's backward would not notice a write to the weight, and a write is to be expected."""
    if is_fsdp_managed(module):
        return held(weight)
    if weight.dtype != product_dtype(x) and torch.is_autocast_enabled(x.device.type):
        stock_casts = backend_name(module) not in ("grouped_mm", "auto")
        return held(weight, product_dtype(x) if weight.requires_grad or stock_casts else None)
    return held(weight, weight.dtype if weight.requires_grad and not stock_reads_it else None)


KNOWN: dict[Forward, str] = {
    stacked: "22bd16e65a 60b5cc2ef6",
    gpt_oss: "7acdec0f80",
}
