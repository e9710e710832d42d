"""One of the experts' two projections: how its E matrices are stored, its bias, and its LoRA adapter.

Every kind of storage has the same members. `shape` is the logical (E, outputs, inputs), or `None` if the tensors do not
make one, as when they are partitioned. `stacked()` is one 3-D tensor, which is [E, inputs, outputs] if `transposed`;
`split` cuts its gradient into one for each of `tensors`; and `holding` is the same storage with other tensors.
Quantised matrices are `Packed`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.ops.packed import Packed

Shape = tuple[int, int, int]


class Dense(NamedTuple):
    """One tensor, as transformers 5 has it."""

    tensor: Tensor
    transposed: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    @property
    def shape(self) -> Shape | None:
        if self.tensor.ndim != 3:
            return None
        count, rows, columns = self.tensor.shape
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    def stacked(self) -> Tensor:
        return self.tensor

    def split(self, grad: Tensor) -> Sequence[Tensor]:
        return (grad,)

    def holding(self, tensors: Sequence[Any]) -> Dense:
        return Dense(tensors[0], self.transposed)


class Listed(NamedTuple):
    """The weights of transformers 4's Linears, expert by expert; for the up projection, gate and then up."""

    tensors: tuple[Tensor, ...]
    experts: int
    transposed: bool = False

    @property
    def shape(self) -> Shape | None:
        first = self.tensors[0].shape
        if len(first) != 2 or [tensor.shape for tensor in self.tensors] != [first] * len(self.tensors):
            return None
        return self.experts, len(self.tensors) // self.experts * first[0], first[1]

    def stacked(self) -> Tensor:
        return torch.cat(self.tensors).view(self.experts, -1, self.tensors[0].shape[1])

    def split(self, grad: Tensor) -> Sequence[Tensor]:
        return grad.view(len(self.tensors), -1, grad.shape[2]).unbind()

    def holding(self, tensors: Sequence[Any]) -> Listed:
        return Listed(tuple(tensors), self.experts)


class Paired(NamedTuple):
    """The gate and the up matrices in a tensor each, both [E, I, H], as DBRX has them."""

    gate: Tensor
    up: Tensor
    transposed: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.gate, self.up

    @property
    def shape(self) -> Shape | None:
        if self.gate.ndim != 3 or self.gate.shape != self.up.shape:
            return None
        return self.gate.shape[0], 2 * self.gate.shape[1], self.gate.shape[2]

    def stacked(self) -> Tensor:
        return torch.cat([self.gate, self.up], 1)

    def split(self, grad: Tensor) -> Sequence[Tensor]:
        return grad.chunk(2, 1)

    def holding(self, tensors: Sequence[Any]) -> Paired:
        return Paired(tensors[0], tensors[1])


Storage = Dense | Listed | Paired | Packed


class LowRank(NamedTuple):
    """A LoRA adapter: expert e adds `scale * (x @ a[e].T) @ b[e]` to its product, for any storage.

    The factors may have any strides, and any float dtype: they are cast to that of the products.
    """

    a: Tensor
    """[E, rank, inputs]"""
    b: Tensor
    """[E, rank, outputs], with the outputs in the order of the weight's."""
    scale: float


class Projection(NamedTuple):
    storage: Storage
    bias: Tensor | None = None
    """[E, outputs]"""
    lora: LowRank | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The bias, a, b, and then the storage's."""
        lora = self.lora
        if lora is None:
            return self.bias, None, None, *self.storage.tensors
        return self.bias, lora.a, lora.b, *self.storage.tensors

    def holding(self, tensors: Sequence[Any]) -> Projection:
        """The same projection with other `tensors`. With `None` for all, a backward can keep it without any memory."""
        lora = None if self.lora is None else LowRank(tensors[1], tensors[2], self.lora.scale)
        return Projection(self.storage.holding(tensors[3:]), tensors[0], lora)
