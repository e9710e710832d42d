"""The MoE blocks of transformers 4, which hold a list of MLP modules and loop over it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf.adapters import lists
from moepatch.hf.lora import counts, listed
from moepatch.patching.site import Site, site_of


def plain(site: Site, block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    out, logits = _route_and_run(site, block, hidden.view(-1, hidden.shape[-1]), block.norm_topk_prob)
    return out.reshape(hidden.shape), logits


def with_shared_expert(site: Site, block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden.view(-1, hidden.shape[-1])
    out, logits = _route_and_run(site, block, x, block.norm_topk_prob)
    shared = block.shared_expert(x)
    return (out + torch.sigmoid(block.shared_expert_gate(x)) * shared).reshape(hidden.shape), logits


def mixtral(site: Site, block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    if block.training and block.jitter_noise > 0:
        hidden = hidden * torch.empty_like(hidden).uniform_(1.0 - block.jitter_noise, 1.0 + block.jitter_noise)
    out, logits = _route_and_run(site, block, hidden.view(-1, hidden.shape[-1]), True)
    return out.reshape(hidden.shape), logits


def routed_elsewhere(site: Site, block: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    return _run(site, block.experts, x, ids, scores)


def _route_and_run(site: Site, block: Any, x: Tensor, renormalize: bool) -> tuple[Tensor, Tensor]:
    logits = block.gate(x)
    router = site_of(site.target.removesuffix("forward") + "gate")
    routed = ops.route(router, logits, block.top_k, renormalize, x.dtype) if router.enabled else None
    if routed is None:
        scores, ids = logits.softmax(1, dtype=torch.float32).topk(block.top_k)
        routed = (scores / scores.sum(1, keepdim=True) if renormalize else scores).to(x.dtype), ids
    return _run(site, block.experts, x, routed[1], routed[0]), logits


def _run(site: Site, experts: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    weights = lists.read(experts)
    if not isinstance(weights, str) and weights.factors is not None:
        weights = listed.stack_obstacle(weights.factors, x) or weights
    if isinstance(weights, str):
        out = ops.decline(site, weights, expected=weights in listed.EXPECTED)
        if listed.SITE.enabled and lists.has_adapters(experts):
            counts.left_to_peft(listed.SITE, weights)
    elif weights.factors is None:
        out = ops.listed_experts(site, x, ids, scores, weights.matrices)
    else:
        out = ops.listed_experts(site, x, ids, scores, weights.matrices, listed.stack(weights.factors))
        if out is not None:
            return counts.fused(listed.SITE, out)
        counts.left_to_peft(listed.SITE, counts.EXPERTS_DECLINED)
    return _call_each(experts, x, ids, scores) if out is None else out


def _call_each(experts: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """The stock loop through the experts' own modules, except that idle experts are called too.

    Skipping them leaves gradients `None` and ranks with different collectives, which hangs DDP and ZeRO-3.
    """
    every = torch.is_grad_enabled() or (torch.distributed.is_available() and torch.distributed.is_initialized())
    # One sort and one host sync serve all experts. Rows go by slot and then by token, as in the Qwen and Mixtral
    # loops, so that an adapter's dropout draws the same masks.
    sorted_ids, order = ids.T.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(len(experts) + 1, device=ids.device)).tolist()
    tokens, weights = order % len(x), scores.T.flatten()[order, None]
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, scores.dtype))
    for expert, (start, end) in zip(experts, itertools.pairwise(bounds), strict=True):
        if every or end > start:
            token = tokens[start:end]
            out.index_add_(0, token, (expert(x[token]) * weights[start:end]).to(out.dtype))
    return out.to(x.dtype)
