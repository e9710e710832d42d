"""A tiny, trainable model of every MoE architecture in the installed transformers.

An architecture is named after its modeling module. Its config is the default one, shrunk by the rules in shrinking.py,
so a new architecture appears here by itself, and needs an entry in `_OVERRIDES` only if those rules do not fit it.
"""

import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers

from moepatch.measure import models
from tests.machine import DEVICE
from tests.models import zoo
from tests.models.shrinking import shrink

OWN_LAYOUT = ("dbrx", "llama4")
KINDS = (
    "deepseek_v3",  # a sigmoid router with groups
    "deepseek_v4",  # a clamped gate, and hash layers
    "gemma4",  # GELU, and no MoE block
    "nemotron_h",  # no gate
    "inkling2",  # a gate of its own
    "step3p7",  # a cap after the activation, in a model with a vision tower
    "ergo",  # a norm after the expert, with a weight for each expert
    "muse_spark",  # a latent width
    "diffusion_gemma",  # no loss of its own
    *OWN_LAYOUT,
)
UNSUPPORTED = {
    "doge": "its experts are single rows of two embedding tables",
    "jetmoe": "its experts are split by sizes that the host reads, in the attention too",
    "nllb_moe": "its experts are separate modules with dropout, behind a router with a capacity",
    "switch_transformers": "its experts are separate modules with dropout, behind a router with a capacity",
    "vitpose_backbone": "its experts are single linear layers, chosen by the dataset and not by a router",
}
_DECORATED = re.compile(r"^@use_experts_implementation\b", re.MULTILINE)
_EXPERTS = re.compile(r"^class \w*(Experts|MoE|Moe|MOE)\w*\(nn\.Module(Dict|List)?\)", re.MULTILINE)


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_SAM = {"vision_config": {"sam_config": {"downsample_channels": [8, 32]}}}
_OVERRIDES = {
    "dbrx": {"attn_config": {"rope_theta": 100.0}},
    "deepseek_ocr2": {**_DENSE_THEN_SPARSE, **_SAM},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
        "partial_rotary_factor": 0.5,
    },
    "diffusion_gemma": {"global_head_dim": 32},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "dots3_note": {
        "head_dim": 16,
        "sliding_window": 4,
        **{f"swa_{name}": 2 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 8 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim")},
        **{f"swa_{name}": 16 for name in ("head_dim", "v_head_dim")},
    },
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], **_mrope(3, 3, 2)},
    "gemma4": {"enable_moe_block": True, "global_head_dim": 32},
    "glm4v_moe": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "gpt_oss": {"swiglu_limit": 6.0},  # `randomise` makes its biases large
    "granitemoe_swa": {"shared_intermediate_size": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "position_embedding_type": "rope"},
    "granitemoeshared": {"shared_intermediate_size": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hy_v4_vl": _mrope(2, 1, 1),
    "inkling2_loop": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1},  # each holds two attention layers
    "mimo_v2_flash": {"head_dim": 24},  # a third of it is rotated
    "muse_spark": {"audio_config": {"patch_sizes": (2,), "hidden_sizes": (8,), "depths": (1,)}},
    "openai_privacy_filter": {"swiglu_limit": 6.0, "num_labels": zoo.VOCABULARY},
    "qwen3_omni_moe": _mrope(4, 2, 2),
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "step3p7": {"sliding_window": 4},
    "unlimited_ocr": _SAM,
    "zaya": {"num_experts_per_tok": 1},
}
_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


@functools.cache
def _sources():
    """Whether each modeling module with experts has the decorator."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        decorated = "@use_experts_implementation" in source and bool(_DECORATED.search(source))
        if decorated or _EXPERTS.search(source):
            found[path.stem.removeprefix("modeling_")] = decorated
    return found


UNSUPPORTED |= {
    name: "this release of transformers does not have its experts under `use_experts_implementation` yet"
    for name in ("aria", "longcat_flash", "step3p7")
    if _sources().get(name) is False
}


def all_moe_modules():
    """Every modeling module that looks as if it has experts."""
    return list(_sources())


def names():
    """The architectures that `build` takes; none before transformers 5.17. No modeling module is imported."""
    found = [name for name, decorated in _sources().items() if decorated or name in OWN_LAYOUT]
    return found if zoo.release(">=5.17") else []


def needs(name):
    """A mark that deselects a test on the releases without this architecture."""
    return pytest.mark.elsewhere(name not in names(), reason=f"needs a transformers release with {name}")


def cases(chosen):
    return [pytest.param(name, marks=needs(name)) for name in chosen]


def model_class(name):
    """The class that users train: the text model with its head if there is one, else the one that has towers too."""
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    for ending in ("ForCausalLM", "ThinkerForConditionalGeneration", "ForConditionalGeneration", r"For[A-Z]\w+"):
        for exported in module.__all__:
            if re.search(f"{ending}$", exported) and "_VL_" not in exported:
                return getattr(module, exported)
    raise LookupError(f"{module.__name__} has no model with a head")


def config(name, **settings):
    """`settings` override those of the text model. DBRX's nested ones are given as `ffn_config={...}`."""
    made = shrink(model_class(name).config_class, {**_OVERRIDES.get(name, {}), **settings})
    if name == "qwen3_omni_moe":
        made.vision_start_token_id = zoo.VISION_START  # its checkpoints have this, but its config class does not
    if name == "diffusion_gemma" and made.vision_config is None:  # older releases have no default for it
        made.vision_config = shrink(transformers.Gemma4VisionConfig, {}, text=False)
    return made


def build(name, dtype=torch.float32, **settings):
    """On DEVICE, in train mode, with random weights and the default experts implementation."""
    model = model_class(name)(config(name, **settings))
    _randomise(model)
    models.give_loss(model)
    return model.to(DEVICE, dtype).train()


def batch(name, model):
    """Text only. `model(**batch(name, model)).loss` depends on the experts."""
    text = zoo.text_batch()
    if name == "diffusion_gemma":
        text["decoder_input_ids"] = text.pop("labels").clamp(min=3).flip(0)
    if name == "ernie4_5_vl_moe":  # every third token goes to the second set of experts, as an image's tokens do
        text["moe_mm_token_type_ids"] = (text["input_ids"] % 3 == 0).int()
    return text


@torch.no_grad()
def _randomise(model):
    zoo.randomise(model)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(_BIASES):
            # Small enough that the scores still have a say in the choice.
            tensor.copy_(0.1 * torch.randn(tensor.shape, generator=generator))
        elif name.endswith(("scale", "layer_scalar")) and tensor.ndim == 1:
            tensor.copy_(1 + 0.2 * torch.randn(tensor.shape, generator=generator))
        elif name.endswith("tid2eid"):  # a hash layer's experts for each token id, all different
            order = torch.rand(len(tensor), model.config.num_local_experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
