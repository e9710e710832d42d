"""Scale an fp32 gradient and round it, in one pass. PyTorch's own mixed-dtype product takes twice as long."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import opaque


@triton.jit(do_not_specialize=["height"])
def _scale_kernel(source, factor, out, height, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < tl.cast(height, tl.int64) * WIDTH
    tl.store(out + offsets, tl.load(source + offsets, mask=mask) * tl.load(factor), mask=mask)


@opaque("scale", lambda source, factor, dtype: source.new_empty(source.shape, dtype=dtype))
def scaled(source: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`source * factor` in `dtype`. `source` is a contiguous fp32 matrix, and `factor` holds one number."""
    out, block = source.new_empty(source.shape, dtype=dtype), 2**18 if gpu_of(source).interpreted else 2**11
    launch(_scale_kernel, (ceil_div(source.numel(), block),), source, factor, out, *source.shape, block)
    return out
