"""Tiny quantised checkpoints as publishers write them, each with a twin: the plain model of its dequantised weights.

The twin's weights come from the format's own library, and never from moepatch.
"""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moepatch
from moepatch.hf.quantized.weight import PackedWeight
from tests.machine import DEVICE
from tests.trainers.harness import need
from tests.trainers.lora import one_layer

BLOCK = [32, 32]
"""FP8's. The experts are 96 wide and k_proj has 48 rows, so some blocks end short."""
SIZES = {"moe_intermediate_size": 96, "intermediate_size": 96}
PROJECTIONS = r"(experts\.\d+|self_attn)\.\w+_proj\.weight$"
NEEDS_LIBRARY = ["nf4", "fp4_nested", "int4", "nvfp4"]
FORMATS = ["fp8", "mxfp4", *(pytest.param(name, marks=pytest.mark.slow) for name in NEEDS_LIBRARY)]


def fp8(weight):
    """transformers' decoder takes only whole blocks, so it gets the weight padded."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    (rows, columns), (down, across) = weight.shape, BLOCK
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % across, 0, -rows % down))
    blocks = padded.unflatten(0, (-1, down)).unflatten(2, (-1, across))
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)
    return {"": codes[:rows, :columns].contiguous(), "_scale_inv": scales}, values[:rows, :columns]


def mxfp4(weight):
    """Random codes, for gpt-oss's [E, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    count, inputs, outputs = weight.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales).cpu()


def compressed_tensors_scheme(name):
    scheme = need("compressed_tensors.quantization").preset_name_to_scheme(
        "W4A16" if name == "int4" else "NVFP4A16", ["Linear"]
    )
    scheme.weights.group_size = 32 if name == "int4" else 16
    return scheme


def compressed_tensors(name, weight):
    compressors, helpers = need("compressed_tensors.compressors"), need("compressed_tensors.quantization.utils")
    scheme, weight = compressed_tensors_scheme(name), weight.bfloat16()
    groups, state = weight.unflatten(1, (-1, scheme.weights.group_size)), {"weight": weight}
    if name == "nvfp4":
        state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
    state["weight_scale"], _ = helpers.calculate_qparams(
        groups.amin(2), groups.amax(2), scheme.weights, global_scale=state.get("weight_global_scale")
    )
    compressor = compressors.PackedQuantizationCompressor if name == "int4" else compressors.NVFP4PackedCompressor
    parts = compressor.compress(state, scheme)
    values = compressor.decompress(parts, scheme)["weight"]
    return {key.removeprefix("weight"): part.contiguous() for key, part in parts.items()}, values


def settings_of(name):
    if name in ("fp8", "mxfp4"):
        return {"quant_method": name, **({"weight_block_size": BLOCK} if name == "fp8" else {})}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if name == "int4" else "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": compressed_tensors_scheme(name).model_dump(mode="json")},
        "ignore": ["lm_head"],
    }


def rewrite(folder, edit=None, **settings):
    """Edit the tensors of a checkpoint, as a dict, and its `quantization_config`."""
    if edit is not None:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {**config.get("quantization_config", {}), **settings}
        (folder / "config.json").write_text(json.dumps(config))


def plain_model(name, family=None, **settings):
    family = family or ("gpt_oss" if name == "mxfp4" else "qwen3_moe")
    return one_layer(family, **{**SIZES, "head_dim": 24, "num_experts_per_tok": 2, **settings})


def write(name, folder, model=None, pattern=None, quantise=None):
    """`folder / "quantized"`, and its `folder / "twin"`."""
    model, decoded = plain_model(name) if model is None else model, {}
    quantise = quantise or {"fp8": fp8, "mxfp4": mxfp4}.get(name, lambda weight: compressed_tensors(name, weight))

    def pack(tensors):
        for key in [
            key for key in tensors if re.search(pattern or (r"_proj$" if name == "mxfp4" else PROJECTIONS), key)
        ]:
            parts, values = quantise(tensors.pop(key))
            tensors.update({key + suffix: part for suffix, part in parts.items()})
            decoded[key] = values.float().contiguous()

    for part in ("quantized", "twin"):
        model.save_pretrained(folder / part)
    rewrite(folder / "quantized", pack, **settings_of(name))
    rewrite(folder / "twin", lambda tensors: tensors.update(decoded))
    assert decoded
    return folder / "quantized"


def load(folder, dtype=torch.float32, **arguments):
    arguments.setdefault("device_map", {"": DEVICE})
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **arguments)


def load_packed(folder, **arguments):
    with moepatch.patched(enable="quantized"):
        return load(folder, **arguments)


def four_bits(name, **settings):
    need("bitsandbytes")
    kind, nested = name.partition("_")[0], name.endswith("nested")
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested, **settings
    )


def through_bitsandbytes(matrix, settings):
    functional = need("bitsandbytes.functional")
    options = {"quant_type": settings.bnb_4bit_quant_type, "compress_statistics": settings.bnb_4bit_use_double_quant}
    return functional.dequantize_4bit(*functional.quantize_4bit(matrix, **options))


def with_twin(name, folder, model=None, dtype=torch.float32, **for_bitsandbytes):
    """The model as the `quantized` group loads it, and its twin."""
    if name.partition("_")[0] not in ("nf4", "fp4"):
        return load_packed(write(name, folder, model), dtype=dtype), load(folder / "twin", dtype)
    (plain_model(name) if model is None else model).save_pretrained(folder)
    settings = four_bits(name, **for_bitsandbytes)
    packed, twin = load_packed(folder, dtype=dtype, quantization_config=settings), load(folder, dtype)
    for key, weight in packed.named_parameters():
        plain = twin.get_parameter(key).data
        if type(weight) is not torch.nn.Parameter:
            matrices = plain.view(-1, *plain.shape[-2:])
            matrices.copy_(torch.stack([through_bitsandbytes(matrix, settings) for matrix in matrices]))
    return packed, twin


def packed_names(model):
    return {name.rpartition("layers.0.")[2] for name, p in model.named_parameters() if isinstance(p, PackedWeight)}
