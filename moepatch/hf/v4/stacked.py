"""gpt-oss and Qwen3-VL-MoE, whose experts are stacked on transformers 4 too, and take [T, E] scores."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward, experts, routers
from moepatch.hf.forwards.checks import why_not_silu
from moepatch.hf.lora.stacked import Handover
from moepatch.hf.v4 import dense_scores
from moepatch.hf.v4.blocks import route_plainly
from moepatch.patching.site import Site


def gpt_oss_experts(
    site: Site, module: Any, x: Tensor, ids: Tensor, dense: Tensor, lora: Handover | None = None
) -> Tensor | None:
    return _run_dense(site, module, x, ids, dense, experts.gpt_oss_weights(module), lora)


def qwen3_vl_experts(
    site: Site, module: Any, x: Tensor, dense: Tensor, ids: Tensor, lora: Handover | None = None
) -> Tensor | None:
    if recompute.declines(site, why_not_silu(module)):
        return None
    weights = ops.ExpertWeights(module.gate_up_proj, module.down_proj, transposed=True)
    return _run_dense(site, module, x, ids, dense, weights, lora)


def _run_dense(
    site: Site, module: Any, x: Tensor, ids: Tensor, dense: Tensor, weights: ops.ExpertWeights, lora: Handover | None
) -> Tensor | None:
    """transformers 4 passes x as [B, S, H], and the scores as [T, E]."""
    if ids is None or dense.shape[1] != module.num_experts:
        return ops.decline(site, "the scores do not cover all experts (transformers 4's expert parallelism?)")
    if not module.training and not dense_scores.only_chosen(module, dense, ids):
        return ops.decline(
            site, "the scores were edited, and in eval mode they also weigh experts that were not chosen"
        )
    out = experts.fuse(site, module, x.reshape(-1, x.shape[-1]), ids, dense.gather(1, ids), weights, lora)
    return None if out is None else out.unflatten(0, (x.shape[0], -1))


def gpt_oss_router(site: Site, module: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    routed = routers.gpt_oss(site, module, x.reshape(-1, module.hidden_dim))
    if routed is None:
        return None
    logits, scores, ids = routed
    return dense_scores.spread(logits, ids, scores, module), ids


def qwen3_vl_block(site: Site, block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """On 4.57 the block routes, and hands [T, E] scores to an experts module."""
    logits = block.gate(hidden.reshape(-1, block.hidden_size))
    choice = logits, ops.RouterSpec(block.top_k, "softmax", True), logits.dtype
    scores, ids = ops.route(site, *choice) or route_plainly(*choice)
    dense = dense_scores.spread(logits, ids, scores)
    return block.experts(hidden.reshape(hidden.shape[0], -1, block.hidden_size), dense, ids), logits


KNOWN_EXPERTS: dict[Forward, str] = {
    gpt_oss_experts: "cfbf2da83c 4fa14a2e02 e86e50077f",
    qwen3_vl_experts: "cd56cde9f7",
}
KNOWN_ROUTERS: dict[Forward, str] = {gpt_oss_router: "01456bf7f2", qwen3_vl_block: "8116775713"}
