"""The routers that score each expert on its own, most by a sigmoid, and mostly choose with a bias."""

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
    passed_bias,
    rows,
    upcast_linear,
)
from moepatch.ops import Groups, RouterSpec
from moepatch.patching.gates import satisfies

_HAS_MIXED_PRODUCT = satisfies(torch.__version__, ">=2.8")


def _sigmoid(module: Any, logits: Tensor) -> Tensor:
    return logits.sigmoid()


def _fp32_sigmoid(module: Any, logits: Tensor) -> Tensor:
    return logits.float().sigmoid()


def _normalized(module: Any, scale: float = 1.0, eps: float = 1e-20) -> RouterSpec:
    return RouterSpec(module.top_k, "given", True, eps=eps, scale=scale)


def _scaled(module: Any) -> RouterSpec:
    return _normalized(module, module.routed_scaling_factor)


def _plain_sigmoid(module: Any) -> RouterSpec:
    return RouterSpec(module.top_k, "sigmoid", bool(module.norm_topk_prob))


def _grouped(module: Any, groups: int | None, scale: float, *, zeroed: bool = False) -> RouterSpec:
    limit = None if groups is None else Groups(groups, module.topk_group, zeroed=zeroed)
    return RouterSpec(module.top_k, "given", bool(module.norm_topk_prob), eps=1e-20, scale=scale, groups=limit)


def _lfm2_spec(module: Any) -> RouterSpec:
    return RouterSpec(module.top_k, "given", bool(module.norm_topk_prob), eps=1e-6, scale=module.routed_scaling_factor)


def _fp32_linear_of_rows(module: Any, x: Tensor) -> Tensor:
    return fp32_linear(module, rows(module, x))


def _laguna_logits(module: Any, x: Tensor) -> Tensor:
    logits, cap = linear_of_rows(module, x).float(), module.router_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap > 0.0 else logits


def _kolibri_logits(module: Any, x: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == module.weight.dtype and not torch.is_grad_enabled() and _HAS_MIXED_PRODUCT:
        return torch.mm(rows(module, x), module.weight.t(), out_dtype=torch.float32)
    return upcast_linear(module, x)


_deepseek_v3 = Router(
    upcast_linear,
    lambda module: _grouped(module, module.num_group, module.routed_scaling_factor),
    "scores",
    _sigmoid,
    own_bias,
)
_axk2 = replace(
    _deepseek_v3, spec=lambda module: _grouped(module, module.num_group, module.routed_scaling_factor, zeroed=True)
)
_deepseek_v4 = Router(
    linear_of_rows, _scaled, "quotient", lambda module, logits: module.score_fn(logits), own_bias, calls_children=True
)
_muse = Router(
    lambda module, x: upcast_linear(module, x) * module.output_multiplier,
    lambda module: _normalized(module, module.routed_scaling_factor, module.norm_topk_prob_eps),
    "quotient",
    lambda module, logits: module.scoring_function(logits),
    own_bias,
    calls_children=True,
)
_minimax_m2 = Router(
    lambda module, x: linear_of_rows(module, x.to(module.weight.dtype)),
    lambda module: _normalized(module, eps=0.0),
    "scores",
    _fp32_sigmoid,
    passed_bias,
)
_hy_v3 = Router(
    upcast_linear, lambda module: _normalized(module, module.router_scaling_factor), "quotient", _sigmoid, passed_bias
)
_afmoe = Router(
    lambda module, x: module.gate(x.flatten(0, 1)).float(),
    lambda module: _normalized(module, module.route_scale),
    "scores",
    _sigmoid,
    passed_bias,
    calls_children=True,
)
_ergo = Router(
    lambda module, x: module.linear(x.reshape(-1, module.linear.in_features)),
    _scaled,
    "input",
    _sigmoid,
    own_bias,
    finish=lambda module, weights, ids: weights.float(),
    calls_children=True,
)
_lfm2 = Router(linear, _lfm2_spec, "quotient", _sigmoid, lambda module, bias: bias if module.use_expert_bias else None)

# Until 5.13 DeepSeek-V3's block chooses, in its `route_tokens_to_experts`. Until 5.6 it masks with zeros.
_deepseek_v3_block = Router(
    None,
    lambda block: _grouped(block, block.n_group, block.routed_scaling_factor),
    "scores",
    _sigmoid,
    lambda block: own_bias(block.gate),
    returns=IDS_FIRST,
)
_zeroing_block = replace(
    _deepseek_v3_block, spec=lambda block: _grouped(block, block.n_group, block.routed_scaling_factor, zeroed=True)
)

KNOWN: dict[Forward, str] = {
    _deepseek_v3: "dc42cba020",
    replace(_deepseek_v3, logits=_fp32_linear_of_rows): "98b7a379c5",  # MiniCPM-5
    replace(_deepseek_v3, spec=lambda module: _grouped(module, module.num_group, 1.0)): "c7dba1f710",  # Beam
    _axk2: "894bd53aee",
    _deepseek_v4: "a6617e09c3",
    replace(_deepseek_v4, logits=lambda module, x: linear_of_rows(module, x.float())): "164f0de3d0",  # Inkling 2
    _muse: "7f4b608a67",
    _minimax_m2: "0767d3c6c7",
    replace(_minimax_m2, bias=own_bias): "9ce0518ddd",  # MiniMax-M3
    _hy_v3: "a98c94e36e",
    _afmoe: "0d055330b6",
    _ergo: "988071edb9",
    _lfm2: "7490e4022b",
    Router(_laguna_logits, lambda module: _normalized(module, eps=0.0), "input", _sigmoid, own_bias): "330a861147",
    Router(_kolibri_logits, _plain_sigmoid, "quotient", bias=own_bias): "2f8c6d79e3",
    Router(_fp32_linear_of_rows, _plain_sigmoid, "float32"): "d2e405cee3",  # Flint
    # Older releases.
    _deepseek_v3_block: "eea1ac3445",
    _zeroing_block: "851d6b9127",
    replace(
        _zeroing_block,
        logits=lambda module, x: F.linear(x.reshape(-1, x.shape[-1]).float(), module.weight.float()),
        bias=own_bias,
    ): "77c5616b45",
    replace(_afmoe, returns=("weights", "ids")): "0820374b42",
    replace(
        _lfm2, logits=None, bias=lambda block: block.expert_bias if block.use_expert_bias else None, returns=IDS_FIRST
    ): "55208c997b",
}
