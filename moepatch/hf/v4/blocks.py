"""The MoE blocks of transformers 4, which hold a list of MLP modules and loop over it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.lora import counts
from moepatch.hf.v4 import idle, listed_lora, lists
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.saving import is_fsdp_managed
from moepatch.patching.site import Site, site_of


class Block:
    """A block that routes for itself. In some releases its loop `calls_idle` experts too, with an empty input."""

    def __init__(self, *, shared_expert: bool = False, mixtral: bool = False, calls_idle: bool = False) -> None:
        self.shared_expert, self.mixtral, self.calls_idle = shared_expert, mixtral, calls_idle

    def __call__(self, site: Site, block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = self.rows(block, hidden)
        logits = block.gate(x)
        spec = self.spec(block)
        router = site_of(site.target.removesuffix("forward") + "gate")
        routed = ops.route(router, logits, spec, x.dtype) if router.enabled else None
        scores, ids = routed or route_plainly(logits, spec, x.dtype)
        return self.finish(block, x, self.experts(site, block, x, ids, scores)).reshape(hidden.shape), logits

    def spec(self, block: Any) -> ops.RouterSpec:
        return ops.RouterSpec(block.top_k, "softmax", self.mixtral or bool(block.norm_topk_prob))

    def rows(self, block: Any, hidden: Tensor) -> Tensor:
        if self.mixtral and block.training and block.jitter_noise > 0:
            hidden *= torch.empty_like(hidden).uniform_(1.0 - block.jitter_noise, 1.0 + block.jitter_noise)
        return hidden.view(-1, hidden.shape[-1])

    def experts(self, site: Site, block: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        every = self.calls_idle or idle.in_distributed_job()
        out = _fuse(site, block, x, ids, scores, every)
        return call_each(block.experts, x, ids, scores, every) if out is None else out

    def finish(self, block: Any, x: Tensor, out: Tensor) -> Tensor:
        if not self.shared_expert:
            return out
        shared = block.shared_expert(x)
        return out + torch.sigmoid(block.shared_expert_gate(x)) * shared


def route_plainly(logits: Tensor, spec: ops.RouterSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Stock's arithmetic, for a block whose `gate` has run already: the original code would call it a second time."""
    scores, ids = logits.softmax(1, dtype=torch.float32).topk(spec.k)
    return (scores / scores.sum(1, keepdim=True) if spec.renormalize else scores).to(dtype), ids


def routed_elsewhere(site: Site, block: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor | None:
    every = idle.in_distributed_job()
    out = _fuse(site, block, x, ids, scores, every)
    return call_each(block.experts, x, ids, scores, every, by_slot=False) if out is None and every else out


def _fuse(site: Site, block: Any, x: Tensor, ids: Tensor, scores: Tensor, every: bool) -> Tensor | None:
    """With `every`, an idle expert gets a zero gradient, and else none."""
    weights = lists.read(block.experts)
    if not isinstance(weights, str) and weights.factors is not None:
        weights = listed_lora.why_not_stackable(weights.factors, x) or weights
    reason = weights if isinstance(weights, str) else None
    declined = recompute.declines(site, reason, expected=reason in listed_lora.EXPECTED)
    if reason and not declined:  # a recomputation, whose forward ran before there were hooks
        weights = lists.read(block.experts, despite_hooks=True)
    if declined or isinstance(weights, str):
        if listed_lora.SITE.enabled and lists.has_adapters(block.experts):
            counts.left_to_peft(listed_lora.SITE, reason or counts.EXPERTS_DECLINED, expected=True)
        return None
    if torch.is_grad_enabled():
        weights = _lent(block, weights, x, None if every else ids)
    matrices, factors, activation = weights
    up_lora, down_lora = (None, None) if factors is None else listed_lora.stack(factors)
    count, gates_and_ups = len(matrices) // 3, [matrix for i, matrix in enumerate(matrices) if i % 3 != 2]
    up = ops.Projection(lists.storage_of(gates_and_ups, count, x.dtype), None, up_lora)
    down = ops.Projection(lists.storage_of(matrices[2::3], count, x.dtype), None, down_lora)
    out = ops.experts(site, x, ids, scores, ops.Experts(up, down, activation, all_local=True))
    if factors is None:
        return out
    if out is not None:
        return counts.fused(listed_lora.SITE, out)
    counts.left_to_peft(listed_lora.SITE, counts.EXPERTS_DECLINED, expected=True)
    return None


def _casts(block: Any, matrices: list[Tensor], x: Tensor) -> list[torch.dtype | None]:
    """A matrix is copied where stock's backward would not notice a write to it."""
    if not is_fsdp_managed(block):
        if matrices[0].dtype != product_dtype(x) and torch.is_autocast_enabled(x.device.type):
            return [product_dtype(x)] * len(matrices)
        if not x.requires_grad:  # stock reads a matrix only for the gradient of its input
            return [matrix.dtype if matrix.requires_grad else None for matrix in matrices]
    return [None] * len(matrices)


def _lent(block: Any, weights: lists.Weights, x: Tensor, ids: Tensor | None) -> lists.Weights:
    """The factors need no copy, since stacking makes one."""
    matrices, factors, activation = weights
    count = len(matrices) // 3
    if not isinstance(matrices[0], ops.Packed):
        matrices = idle.lend(matrices, [i // 3 for i in range(len(matrices))], count, ids, _casts(block, matrices, x))
    if factors is None or ids is None:
        return lists.Weights(matrices, factors, activation)
    flat = [factor for entry in factors if entry is not None for factor in entry[:2]]
    owners = [i // 3 for i, entry in enumerate(factors) if entry is not None for _ in range(2)]
    lent = iter(idle.lend(flat, owners, count, ids, [None] * len(flat)))
    return lists.Weights(
        matrices, [entry and ops.Factors(next(lent), next(lent), entry.scale) for entry in factors], activation
    )


def call_each(experts: Any, x: Tensor, ids: Tensor, scores: Tensor, every: bool, *, by_slot: bool = True) -> Tensor:
    """The stock loop through the experts' own modules; with `every`, through the idle ones too.

    An expert's rows go in stock's order, so that an adapter's dropout draws the same masks: `by_slot` and then by
    token for Qwen and Mixtral, and by token for DeepSeek. One sort and one host sync serve all experts.
    """
    flat_ids, flat_scores = (ids.T.flatten(), scores.T.flatten()) if by_slot else (ids.flatten(), scores.flatten())
    sorted_ids, order = flat_ids.sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(len(experts) + 1, device=ids.device)).tolist()
    tokens, weights = order % len(x) if by_slot else order // ids.shape[1], flat_scores[order, None]
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, scores.dtype))
    for expert, (start, end) in zip(experts, itertools.pairwise(bounds), strict=True):
        if every or end > start:
            token = tokens[start:end]
            out.index_add_(0, token, (expert(x[token]) * weights[start:end]).to(out.dtype))
    return out.to(x.dtype)


KNOWN: dict[Forward, str] = {
    Block(calls_idle=True): "ba4feded4a",
    Block(): "d3583f14d0 0f6b7071c3",
    Block(shared_expert=True, calls_idle=True): "217aac8024",
    Block(shared_expert=True): "da5e17a2d9 d4db11b01c 8b552017e2",
    Block(mixtral=True, calls_idle=True): "87a8759193",
    Block(mixtral=True): "1d6d29fca4 c37f7f56e4 b227460f6d",
    routed_elsewhere: "8e093b10eb",
}
