"""Tell transformers' flash attention where the packed sequences begin, or it asks the device in every layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

MODEL_TYPES = {"deepseek_v3", "glm4_moe", "gpt_oss", "mixtral", "olmoe", "qwen2_moe", "qwen3", "qwen3_moe"}
"""These hand both the positions and the bounds to the attention function, and nothing else reads the bounds.

With another model the bounds could change the result: a linear-attention layer resets its state at them, a vision
tower has bounds of its own, and an attention that is not given the positions would stop running across sequences.
"""


def takes_bounds(wrapped: nn.Module) -> bool:
    model = next((module for module in wrapped.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None or (name := model.config.model_type) not in MODEL_TYPES:
        return False
    # Remote code may have the same model type. FSDP2 puts a class of its own in front.
    own = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    return (
        own.__module__ == f"transformers.models.{name}.modeling_{name}"
        and ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation or "") is flash_attention_forward
    )


def bounds(offsets: Tensor, positions: Tensor) -> dict[str, Any]:
    """The keywords for a row of several sequences, from tensors on the CPU. Empty unless transformers would find these.

    It goes by the positions alone, and gives a row of one sequence to another kernel.
    """
    lengths = offsets.diff().tolist()
    if len(lengths) < 2 or min(lengths) < 1:
        return {}
    counted = torch.cat([torch.arange(length, dtype=positions.dtype, device="cpu") for length in lengths])
    if not torch.equal(positions, counted[None]):
        return {}
    starts, longest = offsets.int(), max(lengths)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
