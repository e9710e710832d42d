"""Cast, pad and lay out several LoRA factors in one launch, and bring their gradients back in another.

PyTorch's copies take a launch each, and read PEFT's rank-major B factors at a third of the memory's speed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.cuda.device import INTERPRETED
from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, on_device
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.saving import needs_backward

MOST_TENSORS = 6
_BLOCK_ELEMENTS = 2**16 if INTERPRETED else 2**12
Sizes = tuple[int, ...]


@triton.jit
def _along(
    block, AXIS: tl.constexpr, SIZE: tl.constexpr, READ: tl.constexpr, WRITTEN: tl.constexpr, WIDE: tl.constexpr
):
    """The indices of a block along one of three axes; and which of them are read, and written."""
    index = block * SIZE + tl.arange(0, SIZE)
    if WIDE:
        index = index.to(tl.int64)
    if AXIS == 0:
        index = index[:, None, None]
    elif AXIS == 1:
        index = index[None, :, None]
    else:
        index = index[None, None, :]
    return index, index < READ, index < WRITTEN


@triton.jit
def _copy_block(source, target, COPY: tl.constexpr):
    """`_copy_plan` says what COPY holds."""
    if source is not None:
        block = tl.program_id(0) - COPY[0]
        if (block >= 0) & (block < COPY[1] * COPY[2] * COPY[3]):
            i, read_i, write_i = _along(block // (COPY[2] * COPY[3]), 0, COPY[4], COPY[7], COPY[10], COPY[19])
            j, read_j, write_j = _along(block // COPY[3] % COPY[2], 1, COPY[5], COPY[8], COPY[11], COPY[19])
            k, read_k, write_k = _along(block % COPY[3], 2, COPY[6], COPY[9], COPY[12], COPY[19])
            values = tl.load(source + i * COPY[13] + j * COPY[14] + k * COPY[15], read_i & read_j & read_k, other=0.0)
            values = values.to(tl.float32).to(target.dtype.element_ty)
            tl.store(target + i * COPY[16] + j * COPY[17] + k * COPY[18], values, write_i & write_j & write_k)


@triton.jit
def _copy_kernel(
    source_0, source_1, source_2, source_3, source_4, source_5,
    target_0, target_1, target_2, target_3, target_4, target_5,
    COPY_0: tl.constexpr, COPY_1: tl.constexpr, COPY_2: tl.constexpr,
    COPY_3: tl.constexpr, COPY_4: tl.constexpr, COPY_5: tl.constexpr,
):  # fmt: skip
    _copy_block(source_0, target_0, COPY_0)
    _copy_block(source_1, target_1, COPY_1)
    _copy_block(source_2, target_2, COPY_2)
    _copy_block(source_3, target_3, COPY_3)
    _copy_block(source_4, target_4, COPY_4)
    _copy_block(source_5, target_5, COPY_5)


@functools.lru_cache(maxsize=1024)
def _copy_plan(first: int, read: Sizes, read_strides: Sizes, written: Sizes, written_strides: Sizes) -> Sizes:
    """The copy's first program; then, for three axes each: the number of blocks, a block's size, the source's shape,
    the target's shape, the source's strides and the target's strides; and last, whether offsets need 64 bits."""
    read, written = (1, *read)[-3:], (1, *written)[-3:]
    read_strides, written_strides = (0, *read_strides)[-3:], (0, *written_strides)[-3:]  # 1 would hide the alignment
    limits, block = [next_power_of_2(size) for size in written], [1, 1, 1]
    # The axes along which each side is contiguous come first, so that both loads and stores are coalesced.
    orders = [sorted(range(3), key=lambda a: (written[a] == 1, side[a])) for side in (read_strides, written_strides)]
    for axis, most in [(orders[0][0], 32), (orders[1][0], 64), *((axis, _BLOCK_ELEMENTS) for axis in orders[1])]:
        block[axis] = max(block[axis], min(limits[axis], most, _BLOCK_ELEMENTS * block[axis] // math.prod(block)))
    counts = [ceil_div(size, step) for size, step in zip(written, block, strict=True)]
    wide = any(max(limits[a] * side[a] for a in range(3)) >= 2**29 for side in (read_strides, written_strides))
    return first, *counts, *block, *read, *written, *read_strides, *written_strides, int(wide)


@on_device
def _copy(_: Tensor, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Where a target is larger than its source it gets zeros, and where it is smaller the rest is left out."""
    plans, programs, unused = [], 0, [None] * (MOST_TENSORS - len(sources))
    for source, target in zip(sources, targets, strict=True):
        plans.append(_copy_plan(programs, source.shape, source.stride(), target.shape, target.stride()))
        programs += math.prod(plans[-1][1:4])
    launch(_copy_kernel, (programs,), *sources, *unused, *targets, *unused, *plans, *unused)


def _packed(factors: Sequence[Tensor], shapes: Sequence[Sizes], dtype: torch.dtype) -> tuple[Tensor, ...]:
    results = tuple([factors[0].new_empty(shape, dtype=dtype) for shape in shapes])
    _copy(factors[0], factors, results)
    return results


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shapes: Sequence[Sizes], dtype: torch.dtype, *factors: Tensor) -> tuple[Tensor, ...]:
        results = _packed(factors, shapes, dtype)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y, want in zip(results, ctx.needs_input_grad[2:], strict=True) if not want])
        ctx.layouts = [
            (factor.shape, _dense_strides(factor.shape, factor.stride()), factor.dtype) for factor in factors
        ]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """Each gradient is laid out as its factor, so the views that led to it copy nothing on the way back."""
        given = {index: incoming(grad) for index, grad in enumerate(grads) if grad is not None}
        by_definition, results = needs_definition(None, *given.values()), {}
        for index, grad in given.items():
            shape, strides, dtype = ctx.layouts[index]
            if by_definition:
                for axis, size in enumerate(shape):
                    grad = grad.narrow(axis, 0, size)
                results[index] = grad.to(dtype)
            else:
                results[index] = grad.new_empty_strided(shape, strides, dtype=dtype)
        if given and not by_definition:
            sources = list(given.values())
            _copy(sources[0], sources, list(results.values()))
        return None, None, *map(results.get, range(len(grads)))


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Sizes, strides: Sizes) -> Sizes:
    """With the axes in the same order, and neither gaps nor overlap."""
    dense, step = list(strides), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis)):
        dense[axis], step = step, step * shape[axis]
    return tuple(dense)


def pack(factors: Sequence[Tensor], shapes: Sequence[Sizes], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Contiguous copies in `dtype`, padded with zeros to `shapes`. At most `MOST_TENSORS`, of two or three axes."""
    if is_dynamo_compiling():
        return tuple([_padded(f, shape).to(dtype).contiguous() for f, shape in zip(factors, shapes, strict=True)])
    if needs_backward(*factors):
        return applied(_Pack, shapes, dtype, *factors)
    return _packed(factors, shapes, dtype)


def _padded(factor: Tensor, shape: Sizes) -> Tensor:
    return F.pad(factor, [n for axis in range(factor.ndim)[::-1] for n in (0, shape[axis] - factor.shape[axis])])


def padded_rank(rank: int) -> int:
    """The tensor cores reduce 16 at a time."""
    return ceil_div(rank, 16) * 16
