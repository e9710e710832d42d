"""What a model with packed weights can and cannot do after loading, whichever quantizer loaded it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from moepatch.errors import OptionError
from moepatch.hf.quantized.weight import HOW_TO_MERGE, PackedWeight, as_parameter

MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def stacked_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The 3-D matrices of its experts, by name."""
    return {name: p for name, p in model.named_parameters() if p.ndim == 3 and name.rpartition(".")[2] in MATRICES}


def packed_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, PackedWeight]]:
    """Under expert parallelism, a rank's own experts are buffers."""
    for module in model.modules():
        for name, weight in [*module._parameters.items(), *module._buffers.items()]:
            if isinstance(weight, PackedWeight):
                yield module, name, weight


def expand_all(model: nn.Module, dtype: torch.dtype | None) -> None:
    if any(name in module._buffers for module, name, _ in packed_weights(model)):
        raise OptionError("each rank holds only its own packed experts; dequantise before expert_parallelize")
    for module, name, weight in packed_weights(model):
        values = weight.to(dtype or weight.dtype).values_now()  # type: ignore[attr-defined]
        setattr(module, name, as_parameter(values.contiguous()))


def refuse_saving(model: nn.Module) -> None:
    """transformers saves only the adapter of a model that was given one by `add_adapter`."""
    if not getattr(model, "_hf_peft_config_loaded", False) and any(packed_weights(model)):
        raise OptionError(
            "a model with packed weights cannot be saved whole. They are frozen, so save its adapter alone; or call "
            "model.dequantize() first, which gives a 16-bit model."
        )


def refuse_merging(model: nn.Module) -> None:
    """Before PEFT changes any layer. It would also round an adapter away in each of bitsandbytes' Linears."""
    if not any(packed_weights(model)):
        return
    for name, wrapper in model.named_modules():
        if "base_layer" in wrapper._modules:
            base: Any = wrapper.get_base_layer()
            attribute = getattr(wrapper, "parameter_name", "weight")
            weight = base._parameters.get(attribute, base._buffers.get(attribute))
            if isinstance(weight, PackedWeight) or hasattr(weight, "quant_state"):
                raise OptionError(f"{name} is quantised, and rounding would lose its adapter. {HOW_TO_MERGE}")
