"""Refuse a model's config whose sizes make no sense, before any weights are downloaded."""

from __future__ import annotations

from typing import Any

from moepatch.errors import OptionError

MOST_LAYERS = 1024
MOST_EXPERTS = 16384
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def check(config: Any) -> None:
    """transformers builds many such models, which then fail in the middle of a forward, or choose no expert."""
    text = config.get_text_config()

    def number(name: str) -> int | None:
        value = getattr(text, name, None)
        return value if isinstance(value, int) else None  # a few families list one for each layer

    def require(name: str, least: int, most: int | None = None, bound: str = "") -> None:
        value = number(name)
        if value is not None and (value < least or (most is not None and value > most)):
            allowed = f"at least {least}" if value < least else f"at most {most:,}{bound}"
            raise OptionError(f"the model's config has {name} = {value}, which must be {allowed}")

    for name in _SIZES:
        require(name, 1)
    require("num_hidden_layers", 1, MOST_LAYERS)
    for name in _EXPERTS:
        require(name, 0, MOST_EXPERTS)
    if experts := next(filter(None, map(number, _EXPERTS)), None):
        require("num_experts_per_tok", 1, experts, ", the number of experts")
    require("num_key_value_heads", 1, number("num_attention_heads"), ", the number of attention heads")
