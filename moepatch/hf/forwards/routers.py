"""Routers. The logits come from the same `F.linear` as stock's, so the aux loss sees the same bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch import ops
from moepatch.hf.forwards import Forward
from moepatch.patching.site import Site

Routed = tuple[Tensor, Tensor, Tensor]


def softmax(
    *, always_renormalize: bool = False, fp32_scores: bool = False, probabilities: bool = False
) -> Callable[[Site, Any, Tensor], Routed | None]:
    """The Qwen and Mixtral routers: (logits or `probabilities`, scores, ids)."""

    def forward(site: Site, module: Any, x: Tensor) -> Routed | None:
        logits = F.linear(x.reshape(-1, module.hidden_dim), module.weight)
        renormalize = always_renormalize or bool(module.norm_topk_prob)
        routed = ops.route(site, logits, module.top_k, renormalize, torch.float32 if fp32_scores else logits.dtype)
        if routed is None:
            return None
        return logits.softmax(-1, dtype=torch.float32) if probabilities else logits, *routed

    return forward


def gpt_oss(site: Site, module: Any, x: Tensor) -> Routed | None:
    logits = F.linear(x, module.weight, module.bias)
    routed = ops.route(site, logits, module.top_k, True, logits.dtype)
    return None if routed is None else (logits, *routed)


def granite(site: Site, module: Any, x: Tensor) -> Routed | None:
    logits = F.linear(x, module.weight).float()
    routed = ops.route(site, logits, module.top_k, True, x.dtype)
    return None if routed is None else (logits, *routed)


def granite_ids_first(site: Site, module: Any, x: Tensor) -> Routed | None:
    routed = granite(site, module, x)
    return None if routed is None else routed[::-1]


KNOWN: dict[Forward, str] = {
    softmax(): "638566896b",
    softmax(always_renormalize=True): "790236559b",
    softmax(always_renormalize=True, fp32_scores=True): "f4b7f31435",
    # 5.0 to 5.5 hand out probabilities where later releases hand out logits.
    softmax(fp32_scores=True, probabilities=True): "960a910aa9",
    softmax(always_renormalize=True, fp32_scores=True, probabilities=True): "cf45b8142b db563194f1",
    gpt_oss: "5dca370b2c",
    granite: "4b519b7eff",
    granite_ids_first: "b62e710de2",
}
