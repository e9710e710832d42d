"""Packed experts at the end of a checkpoint, whose backward computes the activation for itself.

The recomputation then stops before their first product. That product and the input's gradient both run in the backward,
where one expansion of the up projection serves the two.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from moepatch.cuda.expand import expand, fits_at_once
from moepatch.cuda.experts.operands import Operand, Saved, aligned
from moepatch.cuda.experts.passes import Call, activate
from moepatch.cuda.experts.sort import Order, sort_slots
from moepatch.cuda.opaque import UNWANTED, count, on_device
from moepatch.ops import Packed, Projection


def gains(up: Projection, ids: Tensor, call: Call) -> bool:
    spec = call.spec
    return isinstance(up.storage, Packed) and fits_at_once(up.storage, spec.dtype, ids.numel() / spec.experts)


class Products(NamedTuple):
    """All of a forward but the sort."""

    x: Tensor
    scores: Tensor
    up: Operand
    down: Operand
    call: Call
    order: Order

    def run(self, out: Tensor | None, residual: Tensor | None) -> Tensor:
        _, rest = activate(self.x, self.scores, self.up, self.down, self.call, False, self.order, self.order)
        return rest.run(out, residual)


@on_device
def start_forward(
    x: Tensor, ids: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call
) -> tuple[Saved, Products]:
    count(call.target)
    order = sort_slots(aligned(ids), call.spec.experts)
    return Saved(UNWANTED, order, UNWANTED, UNWANTED), Products(x, scores, up, down, call, order)


@on_device
def start_backward(
    x: Tensor, scores: Tensor, up: Operand, down: Operand, call: Call, order: Order
) -> tuple[Operand, Saved]:
    """The up projection with its matrices expanded, and what a forward would have saved."""
    assert isinstance(up.matrices, Packed)
    up = up._replace(matrices=expand(up.matrices, x.dtype))
    return up, activate(x, scores, up, down, call, True, order, order)[0]
