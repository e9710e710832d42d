"""Build or load the model to measure."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers
from torch import nn

from moepatch.errors import OptionError
from moepatch.measure import configs, weights
from moepatch.measure.failures import blamed
from moepatch.measure.presets import Preset
from moepatch.measure.sources import locate

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def preset_config(preset: Preset, layers: int, **settings: Any) -> Any:
    if preset.family not in transformers.CONFIG_MAPPING:
        raise OptionError(f"transformers {transformers.__version__} has no {preset.family} models")
    return transformers.AutoConfig.for_model(preset.family, **{**preset.settings(layers), **settings})


def read_config(name: str, *, trust_remote_code: bool = False) -> Any:
    """`name` is anything that `locate` takes."""
    source = locate(name)
    with blamed(f"cannot read a model config from {name!r}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        configs.check(config)
    return config


def keep_layers(config: Any, layers: int) -> None:
    """Cut the text stack down to its first layers, along with the settings that list one value per layer."""
    text = config.get_text_config()
    before = text.num_hidden_layers
    for key, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == before and key.endswith(("_types", "_layers")):
            if key != "mlp_only_layers":
                setattr(text, key, value[:layers])
    text.num_hidden_layers = min(layers, before)
    if getattr(text, "first_k_dense_replace", 0) >= text.num_hidden_layers:
        text.first_k_dense_replace = text.num_hidden_layers - 1
    if getattr(text, "mlp_only_layers", None) and text.num_hidden_layers < before:  # keep a layer of experts
        text.mlp_only_layers = [layer for layer in text.mlp_only_layers if layer < text.num_hidden_layers - 1]
    if getattr(text, "decoder_sparse_step", 1) > text.num_hidden_layers:
        text.decoder_sparse_step = text.num_hidden_layers
    if "quantization_config" in vars(config):
        del config.quantization_config


def build(config: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """With random weights."""
    with device:
        model = _auto_class(config).from_config(config, **_dtype_argument(dtype))
    return model.train()


def skeleton(config: Any, dtype: torch.dtype) -> nn.Module:
    """On the meta device, which shows quickly whether a user's config can be built at all."""
    with blamed("transformers cannot build a model from this config"):
        return build(config, dtype, torch.device("meta"))


def load(name: str, config: Any, dtype: torch.dtype, *, part: str = "", hint: str = "", **options: Any) -> Any:
    """Every weight of the submodule named `part`, or of the whole model, is the checkpoint's and is finite.

    `options` go to `from_pretrained`, and `hint` ends the message if that fails.
    """
    auto, source, what = _auto_class(config), locate(name), f"cannot load the weights of {name!r}"
    # With mismatched sizes allowed, they are listed by name and not raised as a page of text.
    options = {**options, **_dtype_argument(dtype), "output_loading_info": True, "ignore_mismatched_sizes": True}
    with blamed(what, hint), weights.named_in_one_line():
        model, loading = auto.from_pretrained(source, config=config, **options)
    if problem := weights.problem(model, loading, part):
        raise OptionError(f"{what}: {problem}")
    return model


def count_parameters(config: Any) -> int:
    return sum(parameter.numel() for parameter in build(config, torch.float32, torch.device("meta")).parameters())


def use_experts_backend(model: nn.Module, name: str) -> None:
    """transformers 4 has only its loop, and ignores this."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            module.config._experts_implementation_internal = name  # type: ignore[union-attr]


def _auto_class(config: Any) -> Any:
    for name in _AUTO_CLASSES:
        auto = getattr(transformers, name)
        if type(config) in auto._model_mapping:
            return auto
    raise OptionError(f"{config.model_type} is not a causal language model that transformers can build")


def _dtype_argument(dtype: torch.dtype) -> dict[str, torch.dtype]:
    renamed = isinstance(inspect.getattr_static(transformers.PretrainedConfig, "torch_dtype", None), property)
    return {"dtype" if renamed else "torch_dtype": dtype}
