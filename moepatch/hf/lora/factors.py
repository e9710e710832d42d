"""What an adapter's two factors must be for a call, whichever wrapper holds them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from moepatch.ops.dispatch import FLOATS

_UNDERFLOW = "an fp32 adapter is trained on fp16 weights without autocast, so its gradient would underflow"


def why_factors_unusable(a: Tensor, b: Tensor, x: Tensor) -> str | None:
    """Ask only during a call, whose input is `x`: between steps FSDP2 and ZeRO-3 hold only shards."""
    for factor in (a, b):
        kind = type(factor)
        if (kind is not nn.Parameter and kind is not Tensor) or factor.dtype not in FLOATS:
            return f"an adapter's factor is a {kind.__name__} of {factor.dtype} (sharded or quantised?)"
        if factor.ndim != 2 or factor.device != x.device:
            return "an adapter's factor is partitioned, or is not on the input's device"
    # A's gradient passes through B, which starts at zero. PEFT keeps that product in fp32, or sums over the tokens
    # first. Autocast comes with loss scaling. Grad mode plays no part, so that a recompute takes its forward's path.
    if x.dtype is torch.float16 and a.dtype is torch.float32 and a.requires_grad:
        return None if torch.is_autocast_enabled(x.device.type) else _UNDERFLOW
    return None
