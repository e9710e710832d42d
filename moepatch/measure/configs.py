"""Read, check and cut down a model's config, whatever names its architecture gives to the settings."""

from __future__ import annotations

import re
from typing import Any

from moepatch.errors import OptionError

MOST_LAYERS = 1024
MOST_EXPERTS = 16384
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOICES = ("num_experts_per_tok", "moe_topk", "moe_top_k", "top_k_experts")
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")

_ONE_PER_LAYER = re.compile(r"(?!mtp_).*(layer|_types|_limits|_limit_list).*")
_LAYER_NUMBERS = ("mlp_only_layers", "moe_layers", "index_layers")
_KINDS_WITH_A_ROUTER = ("sparse", "moe")
_FIRST_MOE_LAYER = (
    "first_k_dense_replace",
    "num_dense_layers",
    "num_dense_blocks",
    "moe_layer_start_index",
    "expert_layer_offset",
)
_MOE_PERIOD = ("decoder_sparse_step", "moe_layer_interval")


def check(config: Any) -> None:
    """transformers builds many senseless models, which then fail in the middle of a forward, or choose no expert."""

    def require(name: str, least: int, most: int | None = None, bound: str = "") -> None:
        value = _number(config, name)
        if value is not None and (value < least or (most is not None and value > most)):
            allowed = f"at least {least}" if value < least else f"at most {most:,}{bound}"
            raise OptionError(f"the model's config has {name} = {value}, which must be {allowed}")

    for name in _SIZES:
        require(name, 1)
    require("num_hidden_layers", 1, MOST_LAYERS)
    for name in _EXPERTS:
        require(name, 0, MOST_EXPERTS)
    if count := experts(config):
        for name in _CHOICES:
            require(name, 1, count, ", the number of experts")
    require("num_key_value_heads", 1, _number(config, "num_attention_heads"), ", the number of attention heads")


def experts(config: Any) -> int:
    """In one layer; 0 if the config does not say."""
    return next(filter(None, (_number(config, name) for name in _EXPERTS)), 0)


def choices(config: Any) -> int:
    """Experts per token; 0 if the config does not say."""
    return next(filter(None, (_number(config, name) for name in _CHOICES)), 0)


def keep_experts(config: Any, count: int) -> None:
    names = [name for name in _EXPERTS if _number(config, name)]
    if not names:
        raise OptionError(f"--experts is for an MoE model, and this {config.model_type} config has no experts")
    for name in names:
        setattr(_holder(config, name), name, min(count, experts(config)))
    check(config)
    groups = _number(config, "n_group") or 1
    if experts(config) % groups or (groups > 1 and experts(config) < 2 * groups):
        raise OptionError(
            f"this router has {groups} groups, so --experts must be a multiple of that, and at least twice"
        )


def keep_layers(config: Any, layers: int) -> None:
    """Keep the text stack's first layers. If none of those has a router and experts, the last one gets them."""
    text = config.get_text_config()
    depth = "num_layers" if "num_layers" in vars(text) else "num_hidden_layers"  # LongCat's layers are double ones
    before = getattr(text, depth)
    if layers >= before:
        return
    overrides = text.to_dict().get("per_layer_config")
    for name, value in list(vars(text).items()):
        if isinstance(value, list | tuple) and _ONE_PER_LAYER.fullmatch(name):
            setattr(text, name, _cut(name, list(value), before, layers))
        elif name in _FIRST_MOE_LAYER and value:
            setattr(text, name, min(value, layers - 1))
        elif name in _MOE_PERIOD and value:
            setattr(text, name, min(value, layers))
        elif name == "num_kv_shared_layers" and value:  # these are the last layers
            setattr(text, name, max(0, value - (before - layers)))
    setattr(text, depth, layers)
    if overrides:
        text.per_layer_config = None
        text.per_layer_config = {layer: value for layer, value in overrides.items() if int(layer) < layers} or None


def _cut(name: str, values: list[Any], before: int, layers: int) -> list[Any]:
    if name in _LAYER_NUMBERS:
        kept = [layer for layer in values if layer < layers]
        if name == "mlp_only_layers" and len(kept) == layers:
            return [layer for layer in kept if layer < layers - 1]
        return [layers - 1] if name == "moe_layers" and values and not kept else kept
    if len(values) < before:
        return values
    kept = values[:layers]
    for kind in _KINDS_WITH_A_ROUTER:
        if kind in values and kind not in kept:
            kept[-1] = kind
    return kept


def _holder(config: Any, name: str) -> Any:
    """DBRX keeps its experts' settings in a config of their own."""
    text = config.get_text_config()
    return next((part for part in vars(text).values() if hasattr(part, "to_dict") and name in vars(part)), text)


def _number(config: Any, name: str) -> int | None:
    """Read past the attribute, which raises for a setting that some layers override."""
    holder = config.get_text_config() if name in _SIZES else _holder(config, name)
    value = vars(holder).get(holder.attribute_map.get(name, name))
    if isinstance(value, list) and value and name in _EXPERTS + _CHOICES:  # a few families list one for each layer
        value = value[0]
    return value if isinstance(value, int) else None
