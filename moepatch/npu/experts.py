"""The experts op: sort the slots by expert, run two grouped products with the activation between, and combine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.npu.calls import count, with_definition
from moepatch.npu.products import bias_by_row, grouped_linear, low_rank
from moepatch.npu.slots import combine, scatter, scatter_local
from moepatch.npu.swiglu import swiglu_of_halves
from moepatch.ops import Experts, Paired, Projection
from moepatch.ops.activation import SWIGLU
from moepatch.ops.experts import ExpertsSpec, between_products, reference_in
from moepatch.ops.saving import needs_backward, private


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, layer: Experts, spec: ExpertsSpec) -> Tensor:
    count(target)
    local = layer.all_local and ids.numel() > 1  # a single row's strides would not show what is transposed
    rows, slots = (scatter_local if local else scatter)(x.to(spec.dtype), ids, scores, spec.experts)
    # The definition needs x as it is now. Rows that the up product keeps anyway hold that, and spare a copy.
    kept = rows.detach() if local and _keeps_rows(layer.up) else None
    rows = activation(_project(rows, slots.ends, layer.up), layer)
    rows = _project(rows.to(spec.dtype), slots.ends, layer.down)  # as in stock, an fp32 bias lifts it out of autocast
    out = combine(rows, slots).to(x.dtype)
    if not out.requires_grad:
        return out
    empty = layer.holding([None] * len(layer.tensors))  # the definition holds no tensor, so a checkpoint frees them

    def definition(x: Tensor, kept: Tensor | None, row_of_slot: Tensor, ids: Tensor, *tensors: Any) -> Tensor:
        if kept is not None:
            x = x + kept[row_of_slot[:: ids.shape[1]]].to(x.dtype)
        return reference_in(spec.dtype, x, ids, tensors[0], empty.holding(tensors[1:]))

    inputs = private(x) if kept is None else _Zeros.apply(x), kept, slots.row_of_slot, private(ids), private(scores)
    return with_definition(target, out, definition, *inputs, *_to_save(layer.up), *_to_save(layer.down))


def _keeps_rows(projection: Projection) -> bool:
    return needs_backward(*projection.storage.tensors, None if projection.lora is None else projection.lora.a)


class _Zeros(torch.autograd.Function):
    """Zeros that take no memory, and stand for x in the graph: their gradient becomes that of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def activation(z: Tensor, layer: Experts) -> Tensor:
    """z [M, 2I or I] -> [M, I]."""
    if layer.activation != SWIGLU or not layer.gated:  # npu_clipped_swiglu, for one, has no derivative
        return between_products(z, layer).contiguous()
    return swiglu_of_halves(torch.cat(z.unflatten(1, (-1, 2)).unbind(2), 1) if layer.interleaved else z)


def _to_save(projection: Projection) -> list[Tensor | None]:
    """Eager code saves neither the bias nor the factors themselves, so its caller may overwrite those."""
    tensors = projection.tensors
    return [*(None if tensor is None else private(tensor) for tensor in tensors[:3]), *tensors[3:]]


def _project(rows: Tensor, ends: Tensor, projection: Projection) -> Tensor:
    storage, bias, lora = projection
    if isinstance(storage, Paired):  # joining the results copies less than joining the weights
        out = torch.cat([grouped_linear(rows, ends, [half]) for half in storage.tensors], 1)
    else:
        out = grouped_linear(rows, ends, storage.tensors, transposed=storage.transposed)
    if bias is not None:
        out = out + bias_by_row(bias, ends, rows)
    return out if lora is None else out + low_rank(rows, ends, lora)
