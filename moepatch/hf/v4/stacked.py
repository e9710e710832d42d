"""gpt-oss and Qwen3-VL-MoE, whose experts are stacked on transformers 4 too, and take [T, E] scores."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf.experts import gates, llama4
from moepatch.hf.experts.description import Description
from moepatch.hf.experts.stacked import Batched, Describe
from moepatch.hf.forwards import Forward, routers
from moepatch.hf.handover import Handover
from moepatch.hf.v4 import dense_scores
from moepatch.hf.v4.blocks import route_plainly
from moepatch.ops.scalars import not_a_number
from moepatch.patching.site import Fallback, Site

_EDITED = "the scores were edited, and in eval mode they also weigh experts that were not chosen"


class DenseScores(Batched):
    def __init__(self, describe: Describe, *, ids_last: bool = False) -> None:
        super().__init__(describe)
        self.ids_last = ids_last

    def choices(
        self, module: Any, x: Tensor, routing: tuple[Any, ...], handover: Handover | None
    ) -> tuple[Tensor, Tensor] | Fallback:
        ids, dense = routing[::-1] if self.ids_last else routing
        if ids is None or dense.shape[1] != module.num_experts:
            return Fallback("the scores do not cover all experts (transformers 4's expert parallelism?)", False)
        if not module.training and not dense_scores.only_chosen(module, dense, ids):
            return Fallback(_EDITED, False)
        return ids, dense.gather(1, ids.clamp(0, dense.shape[1] - 1))  # a slot without an expert uses no score


def describe_gpt_oss(module: Any) -> Description | Fallback:
    activation = gates.epilogue(module, gates.GPT_OSS)
    if not isinstance(activation, ops.Activation):
        return Fallback(not_a_number("the activation's alpha or limit"), False)
    return Description(activation, transposed=True, interleaved=True, biased=True)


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
    DenseScores(describe_gpt_oss): "cfbf2da83c 4fa14a2e02 e86e50077f",
    DenseScores(llama4.describe, ids_last=True): "cd56cde9f7",  # Qwen3-VL-MoE stores its experts as Llama 4 does
}
KNOWN_ROUTERS: dict[Forward, str] = {gpt_oss_router: "01456bf7f2", qwen3_vl_block: "8116775713"}
