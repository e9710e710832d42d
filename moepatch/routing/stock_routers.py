"""How the routers weigh that no fused forward replaces, and so no `Router` in `hf` describes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.hf.forwards.routers import Router, gpt_oss
from moepatch.hf.known import KNOWN
from moepatch.ops import RouterSpec


class _Dbrx(Router):
    def weigh(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        weights, p = super().weigh(module, logits, ids), module.moe_normalize_expert_weights
        return weights if p is None else weights / torch.linalg.vector_norm(weights, p, dim=1, keepdim=True)


class _SparseMixer(Router):
    def weigh(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        """Phi-MoE's, as in eval mode: a softmax over the experts near the best that is left, and the chosen one."""
        left, weights = logits.float(), []
        for chosen in ids.split(1, 1):
            best = left.detach().amax(1, keepdim=True)
            far = (best - logits.detach()) / logits.detach().abs().clamp(min=best) > 2 * module.router_jitter_noise
            weights.append(left.masked_fill(far.scatter(1, chosen, False), -torch.inf).softmax(1).gather(1, chosen))
            left = left.scatter(1, chosen, -torch.inf)
        return torch.cat(weights, 1)


class Rewritten(Router):
    """The experts' arguments do not hold all of this router's choice, so the tools read and rewrite its results."""

    def read(self, module: Any, x: Tensor, results: Any, needs_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, weights and ids."""
        raise NotImplementedError

    def write(self, module: Any, results: Any, logits: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError


class _Zaya(Rewritten):
    """Its last class skips the experts. It returns that as expert 0, with a weight of 0."""

    def weigh(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        return super().weigh(module, logits, ids).masked_fill(ids == module.num_experts, 0)

    def read(self, module: Any, x: Tensor, results: Any, needs_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, ids, _ = results
        return logits, weights, ids.masked_fill((ids == 0) & (weights == 0), module.num_experts)

    def write(self, module: Any, results: Any, logits: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        return results[0], weights, ids.masked_fill(ids == module.num_experts, 0), results[3]


class _Inkling(Rewritten):
    """It normalises the chosen scores together with the shared experts', whose logits follow the others."""

    def weigh(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        return self._with_shared(module, logits, ids)[:, : module.top_k]

    def read(self, module: Any, x: Tensor, results: Any, needs_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, ids, _ = results
        if needs_logits:
            with torch.autocast(x.device.type, enabled=False):
                shared = F.linear(
                    x.flatten(0, -2).to(logits.dtype), module.weight[module.num_experts :].to(logits.dtype)
                )
            logits = torch.cat([logits, shared], 1)
        return logits, weights, ids

    def write(self, module: Any, results: Any, logits: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        routed_logits, _, free, shared = results
        if ids is not free:
            theirs = self._with_shared(module, logits, ids)[:, module.top_k :].to(shared.dtype)
            shared = torch.where((ids != free).any(1, keepdim=True), theirs, shared)
        return routed_logits, weights, ids, shared

    def _with_shared(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        chosen = torch.cat([logits.gather(1, ids), logits[:, module.num_experts :]], 1).float()
        return F.logsigmoid(chosen).softmax(1) * module.route_scale * module.global_scale.float()


def _softmax(module: Any) -> RouterSpec:
    return RouterSpec(module.top_k)


_OVER_CHOSEN = Router(None, lambda module: RouterSpec(module.top_k, "softmax", True), "logits")
_INKLING = _Inkling(
    None,
    lambda module: RouterSpec(module.top_k, "sigmoid", scale=module.route_scale),
    "logits",
    finish=lambda module, weights, ids: weights * module.global_scale,
)
BY_FINGERPRINT: dict[str, Any] = {
    "5f83b67ccb": KNOWN["a6617e09c3"].forward,  # DeepSeek-V4's hash layers weigh as its other layers do
    "0ef8d87f9e": Router(None, lambda module: RouterSpec(module.top_k, "sigmoid"), "logits"),  # Llama 4
    "1353565666": _Dbrx(None, _softmax, "logits"),
    "7e64a059a5": _SparseMixer(None, _softmax, "logits"),
    "f82a8b5935": _Zaya(None, _softmax, "logits"),
    "faa38ddc44": _INKLING,
    "a08c0f58f5": _INKLING,
    "effb81f4f4": _OVER_CHOSEN,  # Granite before 5.13
    "8116775713": _OVER_CHOSEN,  # Qwen3-VL-MoE on transformers 4
    "01456bf7f2": replace(gpt_oss, returns=("weights", "ids")),  # on transformers 4
}
