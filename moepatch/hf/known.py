"""The code that moepatch knows, by fingerprint, and the adapter that stands in for each.

`tools/fingerprints.py` lists the code of a release that is missing here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moepatch.hf.adapters import experts, mlp, norms, rope, routers
from moepatch.hf.v4 import blocks, stacked

Adapter = Callable[..., Any]

_KNOWN: list[tuple[Adapter, str]] = [
    (experts.stacked, "22bd16e65a 60b5cc2ef6"),
    (experts.gpt_oss, "7acdec0f80"),
    (stacked.gpt_oss_experts, "cfbf2da83c 4fa14a2e02 e86e50077f"),
    (stacked.qwen3_vl_experts, "cd56cde9f7"),
    (blocks.Block(calls_idle=True), "ba4feded4a"),
    (blocks.Block(), "d3583f14d0 0f6b7071c3"),
    (blocks.Block(shared_expert=True, calls_idle=True), "217aac8024"),
    (blocks.Block(shared_expert=True), "da5e17a2d9 d4db11b01c 8b552017e2"),
    (blocks.Block(mixtral=True, calls_idle=True), "87a8759193"),
    (blocks.Block(mixtral=True), "1d6d29fca4 c37f7f56e4 b227460f6d"),
    (blocks.routed_elsewhere, "8e093b10eb"),
    (routers.softmax(), "638566896b"),
    (routers.softmax(always_renormalize=True), "790236559b"),
    (routers.softmax(always_renormalize=True, fp32_scores=True), "f4b7f31435"),
    # 5.0 to 5.5 hand out probabilities where later releases hand out logits.
    (routers.softmax(fp32_scores=True, probabilities=True), "960a910aa9"),
    (routers.softmax(always_renormalize=True, fp32_scores=True, probabilities=True), "cf45b8142b db563194f1"),
    (routers.gpt_oss, "5dca370b2c"),
    (stacked.gpt_oss_router, "01456bf7f2"),
    (routers.granite, "4b519b7eff"),
    (routers.granite_ids_first, "b62e710de2"),
    (stacked.qwen3_vl_block, "8116775713"),
    (norms.round_first, "1e5c5a8d60"),
    (norms.round_last, "0293b43800"),
    (norms.zero_centered, "3e6bac6023"),
    (norms.zero_centered_groups, "69d9528302"),
    (norms.silu_gated, "e0f37ba4fa"),
    (norms.gated, "0525559377 cf316c0f10"),
    (rope.whole, "5f5cfee307 201465894f"),
    (rope.partial, "c5107f356a 0d8d52a9df 354ce36cec"),
    (rope.half_tables, "69620a9380 0e398875a2"),
    (rope.adjacent, "6c4e6804b0"),
    (rope.adjacent_first_half, "c9289a9ea0"),
    (rope.multimodal, "2270cfa1cc"),
    (rope.vision, "b48592d684"),
    (mlp.gated, mlp.FINGERPRINTS),
]

ADAPTERS: dict[str, Adapter] = {digest: adapter for adapter, digests in _KNOWN for digest in digests.split()}
