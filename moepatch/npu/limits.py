"""The calls that the npu backend refuses, and why. The numbers are those that torch_npu 2.13 documents."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from moepatch.npu.slots import filler_tokens
from moepatch.ops import Activation, Experts, RopeStyle
from moepatch.ops.experts import ExpertsSpec

MAX_EXPERTS = 1024
MAX_CHOICES = 512
MAX_SLOTS = 16_777_214
MAX_MATRIX_SIDE = 65_535
MAX_ROTATED = 894
MAX_BATCH_OR_HEADS = 999

# Atlas A2 chips are Ascend910B1 to B4. The 910B without a digit is of the first generation.
_OLDER_CHIP = re.compile(r"Ascend(310\w*|910(Premium|Pro)?[AB]?)")


def declines(op: str, tensors: list[Tensor], args: tuple[Any, ...]) -> str | None:
    x = tensors[0]
    if torch.compiler.is_compiling():
        return "the npu backend does not run under torch.compile"
    if reason := device_problem(x.device.type, x.device.index):
        return reason
    if op == "experts":
        return why_own_code(args[3]) or _experts_problem(args[1], args[4])
    return _rope_problem(*args) if op == "rope" else None


@functools.cache
def device_problem(kind: str, index: int | None) -> str | None:
    if kind != "npu":
        return f"the npu backend needs NPU tensors, and got {kind}"
    chip = torch.get_device_module("npu").get_device_name(index)
    return f"the npu backend needs an Atlas A2 or newer, and this is an {chip}" if _OLDER_CHIP.fullmatch(chip) else None


def why_own_code(layer: Experts) -> str | None:
    """The grouped product needs filler rows, and those would reach the gradients of such code's parameters."""
    if layer.post_norm is not None:
        return "the npu backend takes no norm after the experts"
    return None if isinstance(layer.activation, Activation) else "the npu backend takes only activations that it knows"


def _experts_problem(ids: Tensor, spec: ExpertsSpec) -> str | None:
    (tokens, choices), experts, longest_side = ids.shape, spec.experts, max(spec.up.inputs, spec.up.outputs)
    if spec.up.packed or spec.down.packed:
        return "the npu backend takes no quantised weights"
    if experts > MAX_EXPERTS:
        return f"there are more than {MAX_EXPERTS} experts, the limit of npu_grouped_matmul"
    if longest_side > MAX_MATRIX_SIDE:
        return f"an expert's matrix has a side longer than {MAX_MATRIX_SIDE}, the limit of npu_grouped_matmul"
    if choices > MAX_CHOICES:
        return f"a token has more than {MAX_CHOICES} experts, the limit of npu_moe_token_permute"
    if (tokens + filler_tokens(experts, choices)) * choices > MAX_SLOTS:
        return f"tokens times top-k is more than {MAX_SLOTS}, the limit of npu_moe_token_permute"
    return None


def _rope_problem(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, style: RopeStyle) -> str | None:
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return "cos or sin needs a gradient"
    if cos.shape[2] * (2 if style.half_tables else 1) > MAX_ROTATED:
        return f"more than {MAX_ROTATED} channels are rotated, the limit of npu_rotary_mul"
    if max(*q.shape[:2], 0 if k is None else k.shape[1]) > MAX_BATCH_OR_HEADS:
        return f"the batch or the number of heads is more than {MAX_BATCH_OR_HEADS}, the limit of npu_rotary_mul"
    if not torch.get_device_module("npu").is_jit_compile_false():
        return "npu_rotary_mul is restricted while JIT compilation is on; see torch.npu.set_compile_mode"
    return None
