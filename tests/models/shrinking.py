"""Shrink a config class's defaults to a tiny model, by the names of its settings."""

import copy
import dataclasses
import re

from tests.models.zoo import HIDDEN, VOCABULARY

EXPERTS, CHOICES = 8, 2

# The first pattern that matches a whole name gives its value. Widths are multiples of 8, which grouped_mm needs.
_ALWAYS = {
    r"(moe_num|num|num_local|n_routed)_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": CHOICES,
    r"(moe_intermediate|expert_ffn_hidden)_size": 24,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
    r"use_cache": False,
    r".*(dropout|pdrop|jitter_noise|jitter_eps|drop_path_rate)": 0.0,
    r"mlp_only_layers": [0],
    # Limits that activations of about unit size go past, and factors that are not 1.
    r"swiglu_limit|mlp_gate_softcap": 0.8,
    r"mlp_up_softcap|clip_qkv": 1.3,
    r"final_logit_softcapping|moe_router_logit_softcapping|logits_scaling": 2.0,
    r"(moe_)?route[dr]_scaling_factor|route_scale": 2.5,
}
# These leave a setting alone if it is None or 0, which means that it is derived or switched off.
_IF_SET = {
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|(out|text)_hidden_size": HIDDEN,
    r".*shared?_.*(intermediate_size|dim)|moe_(hidden|latent)_size": 16,
    r".*(intermediate_size(_mlp)?|ffn_hidden_size)": 40,
    r".*(num_key_value|kv_n|_kv|num_key)_heads": 1,
    r".*_heads": 2,
    r"qk_(rope|nope)_head_dim": 8,
    r".*head_dim": 16,
    r".*(_rank|lowrank|_state_size|_d_state|router_hidden_size|hidden_size_per_layer_input)|output_channels": 8,
    r".*(hidden_size|_dim)": HIDDEN,
    r"sliding_window(_size)?|.*chunk_size|block_size|index_(topk|pool_size)|indexer_budget": 4,
    r"n_group|num_expert_group|hc_(mult|count|sinkhorn_iters)|o_groups|zero_expert_num|patch_size": 2,
    r"index_(kpool|compression|num_(local|sink)_tokens)|indexer_compress_ratio": 2,
    r"topk_group|n_groups|first_k_dense_replace|num_dense_(layers|blocks)": 1,
    r"(max_)?image_size|num_position_embeddings|position_embedding_size|max_source_positions|rel_extent": 16,
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layers", "depth", "encoder_layers")


def shrink(config_class, settings, text=True):
    """`settings` go to the text model, wherever it is nested; under a nested config's name, they go to that config."""
    default = config_class()
    inner = default.get_text_config()
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    small = {name: value for name, declared in fields.items() if (value := _size(name, declared)) is not None}
    if "kv_lora_rank" in fields:  # latent attention has a key for every query, and rotates a part of each head
        small["num_key_value_heads"] = small["num_attention_heads"]
        small |= {"head_dim": small["qk_rope_head_dim"]} if fields.get("head_dim") else {}
    small |= _layers(default, fields, settings, text and inner is default)
    own = {key: value for key, value in settings.items() if key not in config_class.sub_configs}
    for name in config_class.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            small[name] = shrink(type(part), own if part is inner else settings.get(name, {}), text and part is inner)
    return config_class(**copy.deepcopy(small | own if inner is default else small))


def _size(name, declared):
    for rules in (_ALWAYS, _IF_SET):
        for pattern, value in rules.items():
            if re.fullmatch(pattern, name):
                return value if rules is _ALWAYS or (type(declared) is int and declared) else None
    return None


def _layers(default, fields, settings, text):
    """A text model keeps the first layer of each kind, and at least two. Any other tower keeps one."""
    key = next((name for name in _DEPTHS if name in fields), None)
    if key is None:
        return {}
    lists = {name: vars(default).get(name) for name in fields if name.endswith("_types")}
    lists = {name: kinds for name, kinds in lists.items() if kinds and len(kinds) == getattr(default, key)}
    firsts = sorted({kinds.index(kind) for kinds in lists.values() for kind in kinds})
    kept = [0] if not text else firsts if len(firsts) > 1 else [0, 1]
    depth = settings.get(key, len(kept)) if text else 1
    kept = (kept * depth)[:depth]
    limits = {name: [0.8] * depth for name in fields if re.search("swiglu_limit(s|_list)", name)}
    return {key: depth, **limits} | {name: [kinds[layer] for layer in kept] for name, kinds in lists.items()}
