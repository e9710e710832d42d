"""The routers whose scores are a softmax."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.routers.description import (
    IDS_FIRST,
    Router,
    fp32_linear,
    linear,
    linear_of_rows,
    own_bias,
    upcast_linear,
)
from moepatch.ops import Groups, RouterSpec


def _as_configured(module: Any) -> RouterSpec:
    return RouterSpec(module.top_k, "softmax", bool(module.norm_topk_prob))


def _over_chosen(module: Any) -> RouterSpec:
    return RouterSpec(module.top_k, "softmax", True)


def _softmax(module: Any, logits: Tensor) -> Tensor:
    return logits.softmax(-1)


def _fp32_softmax(module: Any, logits: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=torch.float32)


def _hunyuan_logits(module: Any, x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return module.wg(x.float() if module.wg.weight.dtype == torch.float32 else x)


def _cohere_spec(module: Any) -> RouterSpec:
    score = module.expert_selection_fn
    return RouterSpec(module.top_k, score, score == "softmax" or bool(module.norm_topk_prob))


def _deepseek_v2_spec(module: Any) -> RouterSpec:
    """Stock masks with zeros and weighs by the masked scores. No score is below 0, so only ties could differ."""
    groups = None if module.topk_method == "greedy" else Groups(module.num_group, module.topk_group, best=1)
    return RouterSpec(module.top_k, "given", scale=module.routed_scaling_factor, groups=groups)


def _why_not_deepseek_v2(module: Any, logits: Tensor) -> str | None:
    if module.topk_method == "greedy":
        return None
    if module.topk_method != "group_limited_greedy":
        return f"its topk_method is {module.topk_method}"
    too_few = logits.shape[-1] // module.num_group * module.topk_group < module.top_k
    return "the groups that are kept have fewer than top-k experts" if too_few else None


def _mistral_spec(module: Any, groups: int, renormalize: bool) -> RouterSpec:
    limit = Groups(groups, module.topk_group, zeroed=True)
    return RouterSpec(module.top_k, "given", renormalize, eps=1e-20, scale=module.routed_scaling_factor, groups=limit)


_qwen = Router(linear_of_rows, _as_configured, "logits")
_mixtral = Router(linear_of_rows, _over_chosen, "float32")
gpt_oss = Router(lambda module, x: F.linear(x, module.weight, module.bias), _over_chosen, "logits")
_granite = Router(lambda module, x: linear(module, x).float(), _over_chosen, "input")
_aria = Router(linear, _over_chosen, "quotient")
_jamba = Router(linear, lambda module: RouterSpec(module.top_k), "input")
_privacy_filter = Router(
    lambda module, x: F.linear(x.float(), module.weight.float(), module.bias.float()),
    lambda module: RouterSpec(module.top_k, "softmax", True, scale=1 / module.top_k),
    "logits",
)
_deepseek_v2 = Router(upcast_linear, _deepseek_v2_spec, "scores", _fp32_softmax, why_not=_why_not_deepseek_v2)
_mistral4 = Router(
    linear_of_rows,
    lambda module: _mistral_spec(module, module.num_group, bool(module.norm_topk_prob)),
    "scores",
    _softmax,
)
_mistral_large4 = Router(
    upcast_linear, lambda module: _mistral_spec(module, module.num_group, True), "scores", _softmax
)
_ernie = Router(
    fp32_linear,
    lambda module: RouterSpec(module.top_k, "given", True, min_sum=module.norm_min),
    "input",
    _fp32_softmax,
    keys=lambda module, scores: module.moe_statics(scores),
    calls_children=True,
)
_longcat = Router(
    lambda module, x: F.linear(x.reshape(-1, x.shape[-1]).float(), module.classifier.weight.float()),
    lambda module: RouterSpec(module.top_k, "given", scale=module.routed_scaling_factor),
    "logits",
    _softmax,
    own_bias,
)
_gemma4 = Router(
    lambda module, x: module.proj(module.norm(x) * module.scale * module.scalar_root_size),
    lambda module: RouterSpec(module.config.top_k_experts, "given", True),
    "scores",
    _fp32_softmax,
    finish=lambda module, weights, ids: weights * module.per_expert_scale[ids],
    returns=("scores", "weights", "ids"),
    calls_children=True,
)

KNOWN: dict[Forward, str] = {
    _qwen: "638566896b",
    replace(_qwen, spec=_over_chosen): "790236559b",
    _mixtral: "f4b7f31435",
    gpt_oss: "5dca370b2c",
    _granite: "4b519b7eff",
    _aria: "4b5c755e39",
    _jamba: "974ae1e411",
    _privacy_filter: "62aa78c37c",
    _deepseek_v2: "8bc7f0a896",
    _mistral4: "eae74b916c",
    _mistral_large4: "6416a11f7c",
    _ernie: "45b5ffe271 4821217221",
    _longcat: "1990491105",
    _gemma4: "a159c0cd9b",
    Router(upcast_linear, _as_configured, "input"): "7a65d59fa4",  # Lara
    Router(linear, _cohere_spec, "input"): "38c6061a86",
    Router(_hunyuan_logits, _over_chosen, "logits", calls_children=True): "59e7094e14",
    # Older releases return other results, or the same in another order.
    replace(_qwen, dtype="float32", returns=("probabilities", "weights", "ids")): "960a910aa9",
    replace(_mixtral, returns=("probabilities", "weights", "ids")): "cf45b8142b db563194f1",
    replace(_granite, returns=("ids", "weights", "logits")): "b62e710de2",
    replace(_aria, returns=("ids", "weights", "logits")): "ed120f7b1f",
    replace(_ernie, returns=("logits", "ids", "weights")): "7991addda0",
    replace(_longcat, returns=("weights", "ids")): "668402d728 54d0c8494e",
    replace(_longcat, dtype="scores", returns=IDS_FIRST): "df0e5c9526",
    replace(_gemma4, scores=_softmax): "7d37d74e2d",
    replace(
        _deepseek_v2,
        logits=lambda module, x: F.linear(x.flatten(0, 1).float(), module.weight.float()),
        returns=IDS_FIRST,
    ): "d6820f4ace",
    # In some releases the block chooses, in its `route_tokens_to_experts`.
    replace(_deepseek_v2, logits=None, returns=IDS_FIRST): "d2cac5a175",
    replace(_jamba, logits=None, returns=IDS_FIRST): "92b91ec7c5",
    Router(None, _over_chosen, "input", returns=IDS_FIRST): "35356e95c2",  # Hunyuan
    Router(
        None, lambda block: RouterSpec(block.config.moe_topk, "softmax", True), "quotient", returns=IDS_FIRST
    ): "ef6b84535f",  # Aria
    replace(
        _mistral4,
        logits=None,
        spec=lambda block: _mistral_spec(block, block.n_group, bool(block.norm_topk_prob)),
        returns=IDS_FIRST,
    ): "6183159ddc",
}
