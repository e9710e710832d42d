"""Which functions of which model families are patched. Adding a family is one row.

A row only names targets. How each behaves on the installed release (its layout, dtypes and return values) is
decided by recognising its code; see `known`.
"""

from __future__ import annotations

from typing import NamedTuple

OLDEST = "4.51"
NEWEST_TESTED = "5.27"
FUSE_THE_HEAD = ("liger_kernel", "verl", "trl")
"""Packages that replace a model's `forward` in order to do without the logits themselves."""


class Part(NamedTuple):
    group: str
    attribute: str
    """In the family's modeling module. `{}` stands for the family's class prefix."""
    versions: str = ""


class Family(NamedTuple):
    name: str
    prefix: str
    since: str
    parts: tuple[Part, ...]

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


def _norm(name: str = "{}RMSNorm", versions: str = "") -> Part:
    return Part("rms_norm", f"{name}.forward", versions)


def _mlp(name: str = "{}MLP") -> Part:
    return Part("mlp", f"{name}.forward")


def _head(name: str = "{}ForCausalLM") -> Part:
    return Part("loss", f"{name}.forward")


def _vl_head(prefix: str = "{}") -> Part:
    return _head(f"{prefix}ForConditionalGeneration")


def _both_heads(prefix: str = "{}") -> tuple[Part, ...]:
    return _head(f"{prefix}ForCausalLM"), _vl_head(prefix)


def _stacked(prefix: str = "{}", versions: str = ">=5") -> tuple[Part, ...]:
    return Part("experts", f"{prefix}Experts.forward", versions), Part(
        "router", f"{prefix}TopKRouter.forward", versions
    )


def _moe(prefix: str = "{}") -> tuple[Part, ...]:
    """On transformers 4 the block holds a list of experts and does the routing itself, after its Linear `gate`."""
    block = f"{prefix}SparseMoeBlock"
    return *_stacked(prefix), Part("experts", f"{block}.forward", "<5"), Part("router", f"{block}.gate", "<5")


_ROPE = Part("rope", "apply_rotary_pos_emb")
_VISION = Part("rope", "apply_rotary_pos_emb_vision")
_DENSE = (_norm(), _ROPE, _mlp())
_HYBRID = (*_DENSE, _norm("{}RMSNormGated"))
_SIGMOID_MOE = (
    Part("experts", "{}MoE.moe", "<5"),
    Part("experts", "{}NaiveMoe.forward", ">=5,<5.13"),
    Part("experts", "{}Experts.forward", ">=5.13"),
)
_VL_MOE = (
    Part("experts", "{}Experts.forward"),
    Part("router", "{}TopKRouter.forward", ">=5"),
    Part("router", "{}SparseMoeBlock.forward", "<5"),
)
_QWEN2_5_VL = (
    _norm("Qwen2RMSNorm", "<5.2"),
    _norm(versions=">=5.2"),
    Part("rope", "apply_multimodal_rotary_pos_emb", "<5.17"),
    _ROPE._replace(versions=">=5.17"),
    _VISION,
    _mlp("Qwen2MLP"),
    _mlp(),
)
_OMNI = (
    *_moe("{}ThinkerText"),
    *_moe("{}TalkerText"),
    *[_norm(f"{{}}{tower}RMSNorm") for tower in ("ThinkerText", "Text", "Code2Wav", "")],
    _ROPE,
    _VISION,
    *[_mlp(f"{{}}{tower}MLP") for tower in ("ThinkerText", "TalkerText", "")],
    _mlp("{}Code2WavMlp"),
)
_PAIRS = Part("rope", "apply_rotary_pos_emb_interleave")

FAMILIES = (
    Family("qwen3_moe", "Qwen3Moe", "4.51", (*_moe(), *_DENSE, _head())),
    Family("qwen3", "Qwen3", "4.51", (*_DENSE, _head())),
    Family("qwen3_vl_moe", "Qwen3VLMoeText", "4.57", (*_VL_MOE, *_DENSE, _VISION, _vl_head("Qwen3VLMoe"))),
    Family("qwen3_vl", "Qwen3VLText", "4.57", (*_DENSE, _VISION, _vl_head("Qwen3VL"))),
    Family("qwen2_5_vl", "Qwen2_5_VL", "4.51", (*_QWEN2_5_VL, _vl_head())),
    Family("qwen2_moe", "Qwen2Moe", "4.51", (*_moe(), *_DENSE, _head())),
    Family("qwen3_next", "Qwen3Next", "4.57", (*_moe(), *_HYBRID, _head())),
    Family("qwen3_5", "Qwen3_5", "5.2", (*_HYBRID, _VISION, *_both_heads())),
    Family("qwen3_5_moe", "Qwen3_5Moe", "5.2", (*_stacked(), *_HYBRID, _VISION, *_both_heads())),
    Family("qwen3_omni_moe", "Qwen3OmniMoe", "4.57", (*_OMNI, _vl_head("{}Thinker"))),
    Family("qwen4_exp", "Qwen4ExpText", "5.16", (*_stacked(), *_HYBRID, _VISION, *_both_heads("Qwen4Exp"))),
    Family("qwen4", "Qwen4Text", "5.26", (*_HYBRID, _VISION, *_both_heads("Qwen4"))),
    Family("qwen4_moe", "Qwen4MoeText", "5.26", (*_stacked(), *_HYBRID, _VISION, *_both_heads("Qwen4Moe"))),
    Family("gpt_oss", "GptOss", "4.55", (*_stacked(versions=""), _norm(), _ROPE, _head())),
    Family("mixtral", "Mixtral", "4.51", (*_moe(), _norm(), _ROPE, _head())),
    Family("olmoe", "Olmoe", "4.51", (*_moe(), _norm(), _ROPE, _head())),
    Family("deepseek_v3", "DeepseekV3", "4.51", (*_SIGMOID_MOE, *_DENSE, _PAIRS, _head())),
    Family("glm4_moe", "Glm4Moe", "4.54", (*_SIGMOID_MOE, *_DENSE, _head())),
    Family("granitemoe", "GraniteMoe", "5.13", (*_stacked(), _norm(), _ROPE, _head())),
)
