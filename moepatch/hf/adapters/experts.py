"""Modules that hold all their experts in two stacked tensors.

Weights are read by attribute on every call and never kept: FSDP regathers them, and PEFT substitutes its own.
`lora` holds the adapters that PEFT's wrappers have handed down instead of merging them.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf.adapters.obstacles import chosen_backend, mlp_obstacle
from moepatch.hf.lora.stacked import Handover, adapters_of
from moepatch.patching.site import Site


def stacked(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, lora: Handover | None = None
) -> Tensor | None:
    if reason := mlp_obstacle(module):
        return ops.decline(site, reason)
    return _run(site, module, x, ids, scores, ops.ExpertWeights(module.gate_up_proj, module.down_proj), lora)


def gpt_oss(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, lora: Handover | None = None
) -> Tensor | None:
    return _run(site, module, x, ids, scores, _gpt_oss_weights(module), lora)


def gpt_oss_v4(
    site: Site, module: Any, x: Tensor, ids: Tensor, dense_scores: Tensor, lora: Handover | None = None
) -> Tensor | None:
    return _run_dense(site, module, x, ids, dense_scores, _gpt_oss_weights(module), lora)


def qwen3_vl_v4(
    site: Site, module: Any, x: Tensor, dense_scores: Tensor, ids: Tensor, lora: Handover | None = None
) -> Tensor | None:
    if reason := mlp_obstacle(module):
        return ops.decline(site, reason)
    weights = ops.ExpertWeights(module.gate_up_proj, module.down_proj, transposed=True)
    return _run_dense(site, module, x, ids, dense_scores, weights, lora)


def _gpt_oss_weights(module: Any) -> ops.ExpertWeights:
    tensors = (module.gate_up_proj, module.down_proj, module.gate_up_proj_bias, module.down_proj_bias)
    clamp = ops.Clamp(float(module.alpha), float(module.limit))
    return ops.ExpertWeights(*tensors, transposed=True, interleaved=True, clamp=clamp)


def _run(
    site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, weights: ops.ExpertWeights, lora: Handover | None
) -> Tensor | None:
    if reason := chosen_backend(module):
        return ops.decline(site, reason, expected=True)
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
    return ops.experts(site, x, ids, scores, weights, adapters_of(lora, weights))


def _run_dense(
    site: Site,
    module: Any,
    x: Tensor,
    ids: Tensor,
    dense_scores: Tensor,
    weights: ops.ExpertWeights,
    lora: Handover | None,
) -> Tensor | None:
    """transformers 4 passes x as [B, S, H], and the scores as [T, E]."""
    if ids is None or dense_scores.shape[1] != module.num_experts:
        return ops.decline(site, "the scores do not cover all experts (transformers 4's expert parallelism?)")
    rows, scores = x.reshape(-1, x.shape[-1]), dense_scores.gather(1, ids)
    out = ops.experts(site, rows, ids, scores, weights, adapters_of(lora, weights))
    return None if out is None else out.unflatten(0, (x.shape[0], -1))
