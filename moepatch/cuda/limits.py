"""The calls that the Triton backend refuses, and why."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import triton
from packaging.version import Version
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.cuda.device import INTERPRETED
from moepatch.cuda.linears.low_rank import MOST_ADAPTERS
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.modes import is_checkpoint_selective
from moepatch.ops.packed import Packed

MIN_TRITON = "3.6"
MAX_EXPERTS = 2048
"""The router and the sort hold one value per expert in registers."""
MAX_NORM_WIDTH = 16384
"""RMSNorm holds one row in registers, unless it has no weight, gate or groups."""
MAX_FUSED_NORM_WIDTH = 8192
"""With a residual or RoPE, a row has more operands to hold."""


def declines(op: str, tensors: list[Tensor], args: tuple[Any, ...]) -> str | None:
    x = tensors[0]
    reason = _device_problem("cuda", x.get_device()) if x.is_cuda else _device_problem(x.device.type, x.device.index)
    if reason is not None:
        return reason
    if op in ("linears", "residual_norm", "norm_rope") and is_dynamo_compiling():
        return "torch.compile fuses these steps by itself"
    if op == "experts" and is_dynamo_compiling() and (args[4].up.packed or args[4].down.packed):
        return "packed weights do not run under torch.compile"
    if op == "linears" and is_checkpoint_selective():
        return "selective checkpointing chooses among PyTorch's own products"
    if op == "linears" and sum([layer.lora is not None for layer in args[1]]) > MOST_ADAPTERS:
        return f"more than {MOST_ADAPTERS} adapters share an input"
    if INTERPRETED and (product_dtype(x) == torch.bfloat16 or any(t.dtype == torch.bfloat16 for t in tensors)):
        return "Triton's interpreter computes bfloat16 wrongly; use float32 or float16 there"
    if _expert_count(op, args) > MAX_EXPERTS:
        return f"there are more than {MAX_EXPERTS} experts"
    if op == "rms_norm" and (args[3].group_size or x.shape[-1]) > MAX_NORM_WIDTH:
        if len(tensors) > 1 or args[3].group_size:
            return f"the rows are wider than {MAX_NORM_WIDTH}"
    if op in ("residual_norm", "norm_rope") and x.shape[-1] > MAX_FUSED_NORM_WIDTH:
        return f"the rows are wider than {MAX_FUSED_NORM_WIDTH}"
    if (
        op in ("rope", "norm_rope")
        and torch.is_grad_enabled()
        and (tensors[-2].requires_grad or tensors[-1].requires_grad)
    ):
        return "cos or sin needs a gradient"
    return None


def can_expand(packed: Packed) -> bool:
    device = packed.tensors[0].device
    return device_problem(device.type, device.index) is None and not (INTERPRETED and packed.dtype == torch.bfloat16)


def _expert_count(op: str, args: tuple[Any, ...]) -> int:
    if op == "experts":
        return int(args[4].experts)
    return int(args[0].shape[1]) if op == "route" else 0


@torch.compiler.assume_constant_result
def _device_problem(kind: str, index: int | None) -> str | None:
    return device_problem(kind, index)


@functools.cache
def device_problem(kind: str, index: int | None) -> str | None:
    if Version(triton.__version__).release < Version(MIN_TRITON).release:
        return f"Triton {triton.__version__} is older than {MIN_TRITON}"
    if triton.knobs.runtime.interpret != INTERPRETED:
        return f"TRITON_INTERPRET became {os.environ.get('TRITON_INTERPRET')!r} after Triton was imported; set it first"
    if INTERPRETED and kind in ("cpu", "cuda"):
        return None
    if kind != "cuda":
        return f"the triton backend needs CUDA tensors, or TRITON_INTERPRET=1 for CPU ones, and got {kind}"
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs, and this is a ROCm build of torch"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return f"{torch.cuda.get_device_name(index)} is older than Ampere"
    return None
