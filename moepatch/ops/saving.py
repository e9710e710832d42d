"""What to hand an op so that its backward sees what its forward used, wherever eager code's would.

Eager code saves intermediate results, casts and views. A fused op saves its operands, which the caller may overwrite
or swap before the backward. Compiled code takes care of that itself.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling


def needs_backward(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def saving_is_hooked() -> bool:
    """As under non-reentrant checkpointing, in the forward and in its recomputation alike."""
    return not is_dynamo_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def private(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy that nobody else can write to. Unlike a tensor made under `inference_mode`, it can also be saved."""
    if dtype is None or dtype == tensor.dtype:
        return tensor if is_dynamo_compiling() else tensor.clone(memory_format=torch.contiguous_format)
    return tensor.to(dtype, memory_format=torch.contiguous_format)


def held(weight: Tensor, copy_as: torch.dtype | None = None) -> Tensor:
    """A view, which keeps the weight's memory when `weight.data` is swapped or freed; or a copy, given its dtype.

    Only a copy survives an optimizer step. Eager code has one wherever autocast casts the weight.
    """
    if is_dynamo_compiling() or not torch.is_grad_enabled() or not can_hold(weight):
        return weight
    if copy_as is not None or weight.is_inference():
        return weight.to(copy_as or weight.dtype, copy=True)
    return weight.view_as(weight) if weight.is_leaf else weight


def can_hold(weight: Tensor) -> bool:
    """ZeRO-3 frees a weight by swapping its data, and gathers it again for the backward."""
    kind = type(weight)
    if kind is not nn.Parameter and kind is not Tensor:
        return False
    return weight.is_floating_point() and weight.layout is torch.strided and not hasattr(weight, "ds_id")


def is_fsdp_managed(module: nn.Module) -> bool:
    """FSDP frees the gathered weights between forward and backward, which a copy would defeat."""
    return bool(module.__dict__.get("_is_fsdp_managed_module"))
