"""Tiny models of every family, on every release, each with the fused calls that one forward must make."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from moepatch.hf.families import FAMILIES
from moepatch.measure.models import use_experts_backend
from moepatch.patching.gates import satisfies
from tests.machine import DEVICE

VOCABULARY, HIDDEN, EXPERTS, CHOICES = 64, 32, 6, 2
IMAGE, VISION_START = 60, 61


def release(versions):
    return satisfies(transformers.__version__, versions)


def only(versions, reason):
    return pytest.mark.elsewhere(not release(versions), reason=f"needs transformers{versions}: {reason}")


class Specimen(NamedTuple):
    family: str
    make: Callable[[dict], nn.Module]
    """Takes settings that override those of the text model."""
    calls: dict[str, int]
    images: bool = False

    def build(self, dtype=torch.float32, **settings):
        model = self.make(settings)
        use_experts_backend(model, "eager")
        randomise(model)
        return model.to(DEVICE, dtype).train()

    def batch(self, model):
        return image_batch(model) if self.images else text_batch()


def randomise(model):
    """Stock initialisation hides errors: norm weights of one, biases of zero, and activations that stay linear."""
    generator = torch.Generator().manual_seed(0)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *biases]:
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("gate_up_proj_bias"):
                tensor.copy_(5 * noise)  # takes some of gpt-oss's activations past their clamp
            elif tensor.ndim > 1:
                tensor.copy_(noise / HIDDEN**0.5)
            else:
                tensor.copy_(0.2 * noise + name.endswith("weight"))


def text_batch(length=7):
    """Two rows, the second padded."""
    ids = torch.randint(3, IMAGE, (2, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def image_batch(model):
    """Each row holds an image: 2 x 4 patches in the first and 4 x 2 in the second, merged into two tokens."""
    batch = text_batch(8)
    batch["input_ids"][:, 1], batch["input_ids"][:, 2:4], batch["labels"][:, 1:4] = VISION_START, IMAGE, -100
    pixels = torch.randn(16, 3 * 2 * 2 * 2, generator=torch.Generator().manual_seed(0))
    batch["pixel_values"] = pixels.to(DEVICE, next(model.parameters()).dtype)
    batch["image_grid_thw"] = torch.tensor([[1, 2, 4], [1, 4, 2]], device=DEVICE)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    return batch


def _rope(**settings):
    settings = {"rope_type": "default", **settings}
    return {"rope_parameters": {"rope_theta": 100.0, **settings}} if release(">=5") else {"rope_scaling": settings}


_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "use_cache": False,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_experts_per_tok": CHOICES, "router_aux_loss_coef": 0.1}
_LOCAL = {**_ROUTED, "num_local_experts": EXPERTS}
_MOE = {**_ROUTED, "num_experts": EXPERTS, "moe_intermediate_size": 24}
_SHARED = {**_MOE, "shared_expert_intermediate_size": 20}
_FIRST_DENSE = {"mlp_only_layers": [0]}
_SIGMOID = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": CHOICES,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
_LATENT = {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "q_lora_rank": 12,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_MROPE = _rope(mrope_section=[4, 2, 2])
_HYBRID_VL = {**_HYBRID, **_rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5), "partial_rotary_factor": 0.5}
_INDEXED = {
    **_HYBRID_VL,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_VISION = {
    "depth": 1,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": HIDDEN,
}
_TOWER = {**_VISION, "num_position_embeddings": 16}
_DEEPSTACK = {**_TOWER, "deepstack_visual_indexes": [0]}
_WINDOWED = {**_VISION, "depth": 2, "window_size": 4, "fullatt_block_indexes": [1]}
_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START, "video_token_id": 62}


def _causal(family, text, **calls):
    def make(settings):
        config = transformers.AutoConfig.for_model(family, **{**_TEXT, **text, **settings})
        return transformers.AutoModelForCausalLM.from_config(config)

    return Specimen(family, make, {**calls, "loss": 1})


def _visual(family, text, vision, **calls):
    def make(settings):
        merged = {**_TEXT, **text, **settings}
        nested = {"text_config": merged} if release(">=4.53") else merged
        config = transformers.AutoConfig.for_model(family, vision_config=dict(vision), **nested, **_TOKENS)
        return transformers.AutoModelForImageTextToText.from_config(config)

    return Specimen(family, make, {**calls, "loss": 1}, images=True)


def _thinker(settings):
    audio = {"encoder_layers": 0, "d_model": 8, "num_mel_bins": 8, "downsample_hidden_size": 2, "output_dim": HIDDEN}
    text = {**_TEXT, **_MOE, **_FIRST_DENSE, **_MROPE, **settings}
    config = transformers.Qwen3OmniMoeThinkerConfig(
        audio_config=audio, vision_config=dict(_DEEPSTACK), text_config=text, **_TOKENS
    )
    return transformers.Qwen3OmniMoeThinkerForConditionalGeneration(config)


class Speech(nn.Module):
    """The omni model's three speech transformers in a row. Stock joins them only inside `generate`."""

    def __init__(self, settings):
        from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as configs
        from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

        super().__init__()
        text = {**_TEXT, "num_hidden_layers": 1}
        talker = configs.Qwen3OmniMoeTalkerTextConfig(**{**text, **_SHARED, **_MROPE, **settings})

        class PredictorConfig(configs.Qwen3OmniMoeTalkerCodePredictorConfig):
            use_sliding_window = False  # transformers 5.0 reads this without having set it

        predictor = PredictorConfig(**text, num_code_groups=1)
        self.talker = modeling.Qwen3OmniMoeTalkerModel(talker)
        self.predictor = modeling.Qwen3OmniMoeTalkerCodePredictorModel(predictor)
        self.code2wav = modeling.Qwen3OmniMoeCode2WavTransformerModel(configs.Qwen3OmniMoeCode2WavConfig(**text))
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.talker.codec_embedding(input_ids)
        for stage in (self.talker, self.predictor, self.code2wav):
            hidden = stage(inputs_embeds=hidden, attention_mask=attention_mask, use_cache=False).last_hidden_state
        logits = self.head(hidden)
        return SimpleNamespace(logits=logits, loss=F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()))


_ONE_MOE = {"experts": 1, "router": 1}
_TWO_MOE = {"experts": 2, "router": 2}
_GLM = {**_SIGMOID, "use_qk_norm": True, "attention_bias": True}
_GRANITE = {**_LOCAL, "residual_multiplier": 0.7, "attention_multiplier": 0.25}
_QWEN4_EXP = {**_INDEXED, **_SHARED, "output_gate_type": "sigmoid"}
# Until 5.26 the indexer pools its keys anew for each query that sees a whole group: 7 in each of two rows.
_POOLINGS = 1 if release(">=5.26") else 14

SPECIMENS = {
    "qwen3_moe": _causal(
        "qwen3_moe", {**_MOE, **_FIRST_DENSE, "norm_topk_prob": True}, **_ONE_MOE, rms_norm=9, rope=2, mlp=1
    ),
    "qwen3": _causal("qwen3", {}, rms_norm=9, rope=2, mlp=2),
    "qwen3_vl_moe": _visual(
        "qwen3_vl_moe", {**_MOE, **_FIRST_DENSE, **_MROPE}, _DEEPSTACK, **_ONE_MOE, rms_norm=9, rope=3, mlp=1
    ),
    "qwen3_vl": _visual("qwen3_vl", _MROPE, _DEEPSTACK, rms_norm=9, rope=3, mlp=2),
    "qwen2_5_vl": _visual("qwen2_5_vl", _MROPE, _WINDOWED, rms_norm=10, rope=4, mlp=4),
    "qwen2_moe": _causal("qwen2_moe", {**_SHARED, **_FIRST_DENSE}, **_ONE_MOE, rms_norm=5, rope=2, mlp=2),
    "qwen3_next": _causal("qwen3_next", {**_HYBRID, **_SHARED, **_FIRST_DENSE}, **_ONE_MOE, rms_norm=8, rope=1, mlp=2),
    "qwen3_5": _visual("qwen3_5", _HYBRID_VL, _TOWER, rms_norm=8, rope=2, mlp=2),
    "qwen3_5_moe": _visual("qwen3_5_moe", {**_HYBRID_VL, **_SHARED}, _TOWER, **_TWO_MOE, rms_norm=8, rope=2, mlp=2),
    "qwen3_omni_moe": Specimen(
        "qwen3_omni_moe", _thinker, {**_ONE_MOE, "rms_norm": 9, "rope": 3, "mlp": 1, "loss": 1}, images=True
    ),
    "qwen3_omni_moe-speech": Specimen("qwen3_omni_moe", Speech, {**_ONE_MOE, "rms_norm": 13, "rope": 3, "mlp": 3}),
    "qwen4_exp": _visual(
        "qwen4_exp", _QWEN4_EXP, _TOWER, **_TWO_MOE, rms_norm=9 + _POOLINGS, rope=3 + _POOLINGS, mlp=2
    ),
    "qwen4": _visual("qwen4", _INDEXED, _TOWER, rms_norm=10, rope=4, mlp=2),
    "qwen4_moe": _visual("qwen4_moe", {**_INDEXED, **_SHARED}, _TOWER, **_TWO_MOE, rms_norm=10, rope=4, mlp=2),
    "gpt_oss": _causal("gpt_oss", {**_LOCAL, "sliding_window": 4}, **_TWO_MOE, rms_norm=5, rope=2),
    "mixtral": _causal("mixtral", _LOCAL, **_TWO_MOE, rms_norm=5, rope=2),
    "olmoe": _causal("olmoe", {**_ROUTED, "num_experts": EXPERTS}, **_TWO_MOE, rms_norm=9, rope=2),
    "deepseek_v3": _causal("deepseek_v3", {**_SIGMOID, **_LATENT}, **_ONE_MOE, rms_norm=9, rope=2, mlp=2),
    "deepseek_v3-half_split": _causal(
        "deepseek_v3",
        {**_SIGMOID, **_LATENT, "rope_interleave": False, "num_hidden_layers": 1},
        rms_norm=5,
        rope=1,
        mlp=1,
    ),
    "glm4_moe": _causal("glm4_moe", _GLM, **_ONE_MOE, rms_norm=9, rope=2, mlp=2),
    "granitemoe": _causal("granitemoe", _GRANITE, **_TWO_MOE, rms_norm=5, rope=2),
}


ZOO = [family for family in FAMILIES if family.name in SPECIMENS]
"""The families that have a whole model here, for every release. `architectures` builds the others."""


def cases(names):
    """Names of specimens as parameters, each skipped on the releases before its family."""
    since = {family.name: family.since for family in FAMILIES}
    return [pytest.param(n, marks=only(f">={since[SPECIMENS[n].family]}", "the family is newer")) for n in names]


def having(group):
    return [name for name, specimen in SPECIMENS.items() if group in specimen.calls]


def moe_block(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))
