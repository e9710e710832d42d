"""What a model's forward and its loss function may do to the logits on their way from the head to the loss."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    kind: str
    """`float`, `contiguous`, `divide`, `multiply`, `tanh`; `index` or `flatten` of tokens; `keep` of the vocabulary."""
    value: Any = None

    def __call__(self, logits: Tensor) -> Tensor:
        match self.kind:
            case "float":
                return logits.float()
            case "contiguous":
                return logits.contiguous()
            case "divide":
                return logits / self.value
            case "multiply":
                return logits * self.value
            case "tanh":
                return torch.tanh(logits)
            case "keep":
                return logits[..., : self.value]
        return arranged(logits, [self])

    def shape_after(self, shape: torch.Size) -> torch.Size:
        if self.kind == "keep":
            return torch.Size((*shape[:-1], min(shape[-1], self.value)))
        if self.kind in ("index", "flatten"):
            return torch.Size((*self(torch.empty((*shape[:-1], 0), device="cpu")).shape[:-1], shape[-1]))
        return shape

    def gradient(self, grad: Tensor, shape: torch.Size, dtype: torch.dtype, logits: Tensor | None) -> Tensor:
        """That of the step's input, which has this shape and dtype. Only `tanh` needs the input itself."""
        if self.kind in ("divide", "multiply"):
            return self(grad)
        if logits is not None:
            return torch.ops.aten.tanh_backward(grad, torch.tanh(logits))
        if self.kind in ("index", "keep"):
            whole = grad.new_zeros(shape)
            self(whole).copy_(grad)
            return whole
        return grad.reshape(shape).to(dtype)


def arranged(rows: Tensor, steps: Iterable[Step]) -> Tensor:
    """The steps that only pick and order tokens, which do the same to the head's input as to its output."""
    for kind, value in steps:
        if kind == "index":
            rows = rows[value]
        elif kind == "flatten":
            rows = rows.flatten(0, -2)
    return rows
