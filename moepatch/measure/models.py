"""Build or load the model to measure."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from moepatch.errors import OptionError
from moepatch.hf.quantized.loaded import stacked_experts
from moepatch.measure import configs, packing, weights
from moepatch.measure.failures import blamed
from moepatch.measure.presets import CONFIGS, NAMES, PRESETS, Preset
from moepatch.measure.sources import locate

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForTokenClassification")


def preset_config(preset: Preset, layers: int, **settings: Any) -> Any:
    return _config_of(preset.family, **{**preset.settings(layers), **settings})


def _config_of(model_type: str, **settings: Any) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise OptionError(f"transformers {transformers.__version__} has no {model_type} models")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def read_config(name: str, *, trust_remote_code: bool = False) -> Any:
    """`name` is anything that `locate` takes."""
    source = locate(name)
    with blamed(f"cannot read a model config from {name!r}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        config = getattr(config, "thinker_config", config)  # an omni model as a whole can only generate
        configs.check(config)
    return config


def cut_config(name: str, layers: int, experts: int | None = None) -> Any:
    """For a model with random weights. `name` is a preset's, or anything that `locate` takes."""
    if name in PRESETS:
        whole = preset_config(PRESETS[name], layers)
    else:
        whole = _config_of(**CONFIGS[name]) if name in CONFIGS else read_config(name)
    vars(whole).pop("quantization_config", None)
    config = copy.deepcopy(whole)
    with blamed(f"cannot cut this config down to {layers} layers"):
        configs.keep_layers(config, layers)
    if experts:
        configs.keep_experts(config, experts)
    if not moe_blocks(skeleton(config, torch.float32)) and moe_blocks(skeleton(whole, torch.float32)):
        raise OptionError(f"none of the first {layers} layers has experts; give more --layers")
    return config


def chosen_format(name: str | None, asked: str | None) -> str | None:
    """What `--quantize` names; or without it, the format of the model's own checkpoint."""
    if asked is not None or name is None or name in NAMES:
        return None if asked == "none" else asked
    config = read_config(name)
    return packing.format_of(config) if configs.experts(config) else None


def bytes_needed(skeleton: nn.Module, for_each: int, packed_as: str | None) -> int:
    """`for_each` parameter that is trained. A packed one takes a byte at most, and a copy of the model another."""
    packed = sum(matrices.numel() for matrices in stacked_experts(skeleton).values()) if packed_as else 0
    return (sum(parameter.numel() for parameter in skeleton.parameters()) - packed) * for_each + 2 * packed


def moe_blocks(model: Any) -> list[Any]:
    """The modules that have `experts`: MoE blocks, or Gemma's decoder layers. A vision tower's are left out."""
    blocks = [(name, module) for name, module in model.named_modules() if "experts" in module._modules]
    return [module for name, module in blocks if not in_tower(name)]


def in_tower(name: str) -> bool:
    """Whether the module of this name serves images or sound, which text never reaches."""
    return name.removeprefix("model.").startswith(("vis", "audio"))


def build(config: Any, dtype: torch.dtype, device: torch.device, packed_as: str | None = None) -> nn.Module:
    """With random weights. `packed_as` is the format of its experts, if they are to be quantised."""
    with device, packing.experts_left_empty() if packed_as else contextlib.nullcontext():
        model = _auto_class(config).from_config(config, **_dtype_argument(dtype))
    if packed_as:
        packing.pack_experts(model, packed_as, device)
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


@torch.no_grad()
def fill_blanks(model: Any) -> None:
    """Draw what transformers leaves at zero for a checkpoint to fill, or all tokens would go to the same experts."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("bias") and not weight.any():
            weight.normal_(std=0.02)
    for module in model.modules():
        if (table := module._buffers.get("tid2eid")) is not None:  # a hash layer's experts for each token id
            order = torch.rand(len(table), module.num_experts, device=table.device).argsort()
            table.copy_(order[:, : table.shape[1]])


def keep_tokens_apart(model: nn.Module) -> None:
    """Random attention adds much the same vector to every token, and the more so the wider the model is.

    The tokens then crowd onto a few experts. The others go untested, and a router's gradient comes down to so few
    numbers that in bf16 correct code fails about one step in thirty.
    """
    for name, weight in model.named_parameters():
        if name.endswith((".o_proj.weight", ".out_proj.weight", ".o_b_proj.weight")):
            weight.data *= min(1, 64 / len(weight))


def dtype_of(model: nn.Module) -> torch.dtype:
    """The narrowest: a 16-bit model may keep its embedding, norms or routers in fp32."""
    return min((p.dtype for p in model.parameters() if p.is_floating_point()), key=lambda dtype: dtype.itemsize)


def text_batch(model: Any, ids: Tensor) -> dict[str, Any]:
    """Arguments for which the model returns a loss. A diffusion model needs `give_loss` too."""
    if _is_diffusion(model):
        return {"input_ids": ids, "decoder_input_ids": ids.flip(1)}
    labels = ids % model.num_labels if type(model).__name__.endswith("ForTokenClassification") else ids
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def give_loss(model: nn.Module) -> None:
    """A diffusion model leaves the loss to its trainer. This one asks it to restore the input."""

    def add_loss(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        output["loss"] = F.cross_entropy(output.logits.flatten(0, 1), kwargs["input_ids"].flatten())

    if _is_diffusion(model):
        model.register_forward_hook(add_loss, with_kwargs=True)


def _is_diffusion(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForBlockDiffusion")


@contextlib.contextmanager
def eager_experts(model: nn.Module) -> Iterator[None]:
    before = [(config, config._experts_implementation) for config in _experts_configs(model)]
    use_experts_backend(model, "eager")
    try:
        yield
    finally:
        for config, name in before:
            config._experts_implementation_internal = name


def use_experts_backend(model: nn.Module, name: str) -> None:
    """transformers 4 has only its loop, and ignores this."""
    for config in _experts_configs(model):
        config._experts_implementation_internal = name


def _experts_configs(model: nn.Module) -> list[Any]:
    found = (getattr(module, "config", None) for module in model.modules())
    return [config for config in found if hasattr(config, "_experts_implementation")]


def _auto_class(config: Any) -> Any:
    for name in _AUTO_CLASSES:
        auto = getattr(transformers, name)
        if type(config) in auto._model_mapping:
            return auto
    raise OptionError(f"{config.model_type} is not a causal language model that transformers can build")


def _dtype_argument(dtype: torch.dtype) -> dict[str, torch.dtype]:
    renamed = isinstance(inspect.getattr_static(transformers.PretrainedConfig, "torch_dtype", None), property)
    return {"dtype" if renamed else "torch_dtype": dtype}
