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
    depth: int = 2
    """The number of layers in the whole model."""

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
    "qwen3-30b-a3b": Preset("qwen3_moe", 2048, 768, 128, 8, (32, 4, 128), 151936, 48),
    "qwen3-235b-a22b": Preset("qwen3_moe", 4096, 1536, 128, 8, (64, 4, 128), 151936, 94),
    "qwen3-next-80b-a3b": Preset("qwen3_next", 2048, 512, 512, 10, (16, 2, 256), 151936, 48),
    "gpt-oss-20b": Preset("gpt_oss", 2880, 2880, 32, 4, (64, 8, 64), 201088, 24),
    "gpt-oss-120b": Preset("gpt_oss", 2880, 2880, 128, 4, (64, 8, 64), 201088, 36),
    "small": Preset("qwen3_moe", 512, 384, 16, 4, (8, 2, 64), 1024),
    "tiny": Preset("qwen3_moe", 64, 48, 8, 2, (4, 2, 16), 256),
}

# One model of each other kind of experts or router, as its config.json would give it. What is left out is the config
# class's default, which is the published size. Text never reaches a vision tower, so one layer of it is enough.
_SHORT_TOWER = {"vision_config": {"num_hidden_layers": 1}}
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "minimax-m2": {"model_type": "minimax_m2"},
    "deepseek-v4-flash": {"model_type": "deepseek_v4"},
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "nemotron-3-nano-30b-a3b": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "llama-4-scout": {"model_type": "llama4_text"},
    "dbrx": {
        "model_type": "dbrx",
        "d_model": 6144,
        "n_heads": 48,
        "n_layers": 40,
        "max_seq_len": 32768,
        "vocab_size": 100352,
        "attn_config": {"kv_n_heads": 8, "clip_qkv": 8.0, "rope_theta": 500000.0},
        "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
    },
    "inkling-2-small": {"model_type": "inkling2_text"},
    # The default config has no cap after the activation and no window, so these two are ours and not the model's.
    "step-3.7-flash": {
        "model_type": "step3p7",
        "text_config": {"swiglu_limits": [7.0] * 45, "sliding_window": 512},
        **_SHORT_TOWER,
    },
    "ergo": {"model_type": "ergo"},
    "muse-spark": {"model_type": "muse_spark", **_SHORT_TOWER},
}
NAMES = (*PRESETS, *CONFIGS)
