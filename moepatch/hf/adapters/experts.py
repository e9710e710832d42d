"""Modules that hold all their experts in two stacked tensors.

Weights are read by attribute on every call and never kept: FSDP regathers them, and PEFT substitutes its own.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf.adapters.obstacles import chosen_backend, mlp_obstacle
from moepatch.patching.site import Site


def stacked(site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor | None:
    if reason := mlp_obstacle(module):
        return ops.decline(site, reason)
    return _run(site, module, x, ids, scores, ops.ExpertWeights(module.gate_up_proj, module.down_proj))


def gpt_oss(site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor | None:
    return _run(site, module, x, ids, scores, _gpt_oss_weights(module))


def gpt_oss_v4(site: Site, module: Any, x: Tensor, ids: Tensor, dense_scores: Tensor) -> Tensor | None:
    return _run_dense(site, module, x, ids, dense_scores, _gpt_oss_weights(module))


def qwen3_vl_v4(site: Site, module: Any, x: Tensor, dense_scores: Tensor, ids: Tensor) -> Tensor | None:
    if reason := mlp_obstacle(module):
        return ops.decline(site, reason)
    weights = ops.ExpertWeights(module.gate_up_proj, module.down_proj, transposed=True)
    return _run_dense(site, module, x, ids, dense_scores, weights)


def _gpt_oss_weights(module: Any) -> ops.ExpertWeights:
    tensors = (module.gate_up_proj, module.down_proj, module.gate_up_proj_bias, module.down_proj_bias)
    clamp = ops.Clamp(float(module.alpha), float(module.limit))
    return ops.ExpertWeights(*tensors, transposed=True, interleaved=True, clamp=clamp)


def _run(site: Site, module: Any, x: Tensor, ids: Tensor, scores: Tensor, weights: ops.ExpertWeights) -> Tensor | None:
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
    return ops.experts(site, x, ids, scores, weights)


def _run_dense(
    site: Site, module: Any, x: Tensor, ids: Tensor, dense_scores: Tensor, weights: ops.ExpertWeights
) -> Tensor | None:
    """transformers 4 passes x as [B, S, H], and the scores as [T, E]."""
    if ids is None or dense_scores.shape[1] != module.num_experts:
        return ops.decline(site, "the scores do not cover all experts (transformers 4's expert parallelism?)")
    out = ops.experts(site, x.reshape(-1, x.shape[-1]), ids, dense_scores.gather(1, ids), weights)
    return None if out is None else out.unflatten(0, (x.shape[0], -1))
