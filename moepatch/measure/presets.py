"""The shapes of well-known models, so that they can be measured without a download."""

from __future__ import annotations

from typing import Any, NamedTuple


class Preset(NamedTuple):
    family: str
    hidden: int
    width: int
    experts: int
    choices: int
    heads: tuple[int, int, int]
    """Query heads, key heads and head size."""
    vocabulary: int

    def settings(self, layers: int) -> dict[str, Any]:
        """Arguments for the family's config class."""
        settings: dict[str, Any] = {
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "num_experts_per_tok": self.choices,
            "num_attention_heads": self.heads[0],
            "num_key_value_heads": self.heads[1],
            "head_dim": self.heads[2],
            "vocab_size": self.vocabulary,
            "num_hidden_layers": layers,
            "use_cache": False,
        }
        if self.family == "gpt_oss":
            return {**settings, "num_local_experts": self.experts}
        return {**settings, "num_experts": self.experts, "moe_intermediate_size": self.width, "norm_topk_prob": True}


PRESETS = {
    "qwen3-30b-a3b": Preset("qwen3_moe", 2048, 768, 128, 8, (32, 4, 128), 151936),
    "qwen3-235b-a22b": Preset("qwen3_moe", 4096, 1536, 128, 8, (64, 4, 128), 151936),
    "qwen3-next-80b-a3b": Preset("qwen3_next", 2048, 512, 512, 10, (16, 2, 256), 151936),
    "gpt-oss-20b": Preset("gpt_oss", 2880, 2880, 32, 4, (64, 8, 64), 201088),
    "small": Preset("qwen3_moe", 512, 384, 16, 4, (8, 2, 64), 1024),
    "tiny": Preset("qwen3_moe", 64, 48, 8, 2, (4, 2, 16), 256),
}
