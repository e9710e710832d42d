"""The experts op: fused from end to end where it can be, and around the model's own code where that must run."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.cuda.experts import separate
from moepatch.cuda.experts.fused import fused_experts
from moepatch.cuda.experts.passes import Call
from moepatch.cuda.experts.places import Numbered, by_place, number_slots
from moepatch.cuda.experts.sort import ids_of
from moepatch.cuda.experts.weighted_sum import weighted_sum
from moepatch.cuda.opaque import count
from moepatch.errors import KernelError
from moepatch.ops import Activation, Dense, Experts, Paired, Projection
from moepatch.ops.activation import activate
from moepatch.ops.experts import ExpertsSpec, between_products


def experts(target: str, x: Tensor, ids: Tensor, scores: Tensor, layer: Experts, spec: ExpertsSpec) -> Tensor:
    epilogue, received = _has_epilogue(layer), layer.received
    if epilogue and layer.post_norm is None:
        call = Call(spec, ids.shape[1], x.dtype, target)
        return fused_experts(x, ids, scores, layer, call, layer.residual, received)
    numbered = None if received is None else number_slots(ids, spec.experts, received.slots)
    rows = ids.numel() if received is None else received.slots
    if epilogue:
        ones = scores.new_ones((rows, 1), dtype=torch.float32)
        dtype = separate.result_dtype(spec.dtype, layer.down.bias)
        if received is not None and dtype != x.dtype:  # the gradient is not final until it has been cast back
            received = received._replace(send_back=None)
        call = Call(spec, ids.shape[1], dtype, target)
        by_slot = fused_experts(x.to(dtype), ids, ones, layer, call, None, received, numbered)
    else:
        by_slot = _in_two_products(x, ids, layer, Call(spec, ids.shape[1], spec.dtype, target), numbered, rows)
    if layer.post_norm is not None:
        by_slot = layer.post_norm(by_slot, _expert_of_each_row(ids, spec.experts, numbered))
        by_slot = _checked(by_slot, (rows, spec.hidden), x.device, "norm")
    if numbered is not None:
        return weighted_sum(by_slot, scores, numbered.place_of_slot, x.dtype, target)
    return weighted_sum(by_slot, scores.masked_fill((ids < 0) | (ids >= spec.experts), 0), None, x.dtype, target)


def _has_epilogue(layer: Experts) -> bool:
    """A fused product reads gate and up from one tensor, and joining a pair would copy the weights in every pass."""
    return isinstance(layer.activation, Activation) and not isinstance(layer.up.storage, Paired)


def _in_two_products(
    x: Tensor, ids: Tensor, layer: Experts, call: Call, numbered: Numbered | None, rows: int
) -> Tensor:
    """The output of each slot, or of each place: [rows, H]."""
    spec, up, received = call.spec, layer.up, layer.received
    if numbered is None:
        order = of_output = separate.start(ids, spec.experts, call.target)
        places = None
    else:
        count(call.target)
        order, places, of_output = numbered.order, numbered.places, by_place(numbered.order, *numbered.places)
    if isinstance(up.storage, Paired) and spec.activation is not None and up.bias is None and up.lora is None:
        if received is not None:  # neither half has the whole gradient
            received = received._replace(send_back=None)
        halves = [
            separate.project(x, Projection(Dense(half)), order, call, down=False, places=places, received=received)
            for half in up.storage.tensors
        ]
        hidden = activate(halves[0], halves[1], spec.activation)
    else:
        hidden = between_products(
            separate.project(x, up, order, call, down=False, places=places, received=received), layer
        )
    hidden = _checked(hidden, (rows, spec.width), x.device, "activation")
    return separate.project(hidden, layer.down, of_output, Call(spec, 1, call.dtype, call.target), down=True)


def _expert_of_each_row(ids: Tensor, experts: int, numbered: Numbered | None) -> Tensor:
    if numbered is None:
        return ids.flatten().clamp(0, experts - 1)
    return ids_of(by_place(numbered.order, *numbered.places), 1).flatten().to(ids.dtype)


def _checked(rows: Tensor, shape: tuple[int, int], device: torch.device, what: str) -> Tensor:
    """What the model's own code has returned. A kernel would read past the end of anything smaller."""
    if rows.shape != shape or rows.device != device:
        raise KernelError(f"the experts' {what} gave {list(rows.shape)} on {rows.device}, not {list(shape)}")
    return rows
