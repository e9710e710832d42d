"""Between a `Projection`, the flat list of tensors that autograd tracks, and the `Operand` of a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.experts.low_rank import pack_factors, unpack_factors
from moepatch.cuda.experts.operands import Grads, Needs, Operand
from moepatch.ops import Packed, Projection
from moepatch.ops.saving import private


def tensors_of(projection: Projection, dtype: torch.dtype) -> list[Any]:
    """`Projection.tensors`, with the factors packed for products in `dtype`."""
    storage, bias, lora = projection
    return [bias, *pack_factors(lora, dtype, storage.transposed), *storage.tensors]


def to_save(tensors: list[Any]) -> list[Any]:
    """Eager code does not save a bias, so its caller is free to overwrite one before the backward."""
    return tensors if tensors[0] is None else [private(tensors[0]), *tensors[1:]]


def without_tensors(projection: Projection) -> Projection:
    return projection.holding([None] * (3 + len(projection.storage.tensors)))


def operand_of(projection: Projection, tensors: Sequence[Any]) -> Operand:
    """A list is stacked for each pass, rather than keep a second copy of the model."""
    scale = 0.0 if projection.lora is None else float(projection.lora.scale)
    storage = projection.storage.holding(tensors[3:])
    matrices: Any = storage if type(storage) is Packed else storage.stacked()
    return Operand(matrices, tensors[0], tensors[1], tensors[2], scale)


def unpacked(projection: Projection, tensors: Sequence[Any]) -> Projection:
    """For the definition."""
    storage, bias, lora = projection.holding(tensors)
    return Projection(storage, bias, None if lora is None else unpack_factors(lora, storage.transposed))


def needs_of(of_input: bool, wanted: Sequence[bool]) -> Needs:
    return Needs(of_input, any(wanted[3:]), wanted[0], wanted[1] or wanted[2])


def grads_of(projection: Projection, grads: Grads, wanted: Sequence[bool]) -> list[Tensor | None]:
    """One for each of the projection's tensors."""
    storage: Any = projection.storage  # a packed one is never wanted
    matrices = storage.split(grads.matrices) if any(wanted[3:]) else [None] * len(wanted[3:])
    return [
        grad if want else None for grad, want in zip((grads.bias, grads.a, grads.b, *matrices), wanted, strict=True)
    ]
