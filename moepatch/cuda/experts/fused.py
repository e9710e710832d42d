"""Experts whose activation has an epilogue: one autograd function from the input to the weighted sum."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.cuda.experts import late, passes
from moepatch.cuda.experts.operands import Saved
from moepatch.cuda.experts.packing import grads_of, needs_of, operand_of, tensors_of, to_save, unpacked, without_tensors
from moepatch.cuda.experts.passes import Call
from moepatch.cuda.experts.places import Numbered, by_place, rows_by_place
from moepatch.cuda.experts.sort import Order, ids_of
from moepatch.cuda.opaque import applied, on_device
from moepatch.ops import Experts, Projection, Received, Residual
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.experts import reference_in
from moepatch.ops.saving import needs_backward, private, saving_is_hooked


def fused_experts(
    x: Tensor, ids: Tensor, scores: Tensor, layer: Experts, call: Call, offered: Residual | None = None,
    received: Received | None = None, numbered: Numbered | None = None,
) -> Tensor:  # fmt: skip
    """`scores` is [T, K]; or [T * K, 1], which gives each slot's output.

    `received` slots may be `numbered`. The scores and the output then have a row for each place.
    """
    dtype = call.spec.dtype
    up, down = tensors_of(layer.up, dtype), tensors_of(layer.down, dtype)
    trains = needs_backward(x, scores, *up, *down)
    residual = offered.take(x) if offered is not None and (trains or not needs_backward(offered.tensor)) else None
    if not trains:
        operands = operand_of(layer.up, up), operand_of(layer.down, down)
        if received is None:
            return passes.forward(x.to(dtype), ids, scores, *operands, call, False, residual).out
        _, rest = _start(x.to(dtype), ids, scores, *operands, call, False, received.slots, numbered)
        return _finish(x, rest, None, residual)
    # A checkpoint ends its recomputation as the last tensor is saved. So what no backward reads runs after the saving.
    postponed = None
    if saving_is_hooked():
        ends_checkpoint = offered is not None and offered.ends_checkpoint and received is None
        postponed = _Postponed(activation_too=ends_checkpoint and late.gains(layer.up, ids, call))
    # Eager code saves gathered rows, so its caller is free to overwrite x and the scores.
    own_x, own_scores = (private(x, dtype), private(scores)) if received is None else (x.to(dtype), scores)
    out = applied(
        _Experts, postponed, received, numbered, call, without_tensors(layer.up), without_tensors(layer.down), residual,
        None if x.dtype == dtype else x, own_x, own_scores, ids, *to_save(up), *to_save(down),
    )  # fmt: skip
    return out if postponed is None else _finish(x, postponed.rest, out, residual)


_Rest = passes.RestOfForward | late.Products


@dataclass
class _Postponed:
    activation_too: bool
    """See `late`."""
    rest: _Rest = field(init=False)


_start = on_device(passes.start_forward)


@on_device
def _finish(_: Tensor, rest: _Rest, out: Tensor | None, residual: Tensor | None) -> Tensor:
    return rest.run(out, residual)


class _Experts(torch.autograd.Function):
    """`up` and `down` hold no tensors: theirs follow the ids.

    `uncast` is the input that autocast made `x` of, if it did. It takes the gradient, unrounded.
    Given `postponed`, the result is not yet filled in, and its `rest` becomes the work that fills it.
    """

    @staticmethod
    def forward(
        ctx: Any, postponed: _Postponed | None, received: Received | None, numbered: Numbered | None,
        call: Call, up: Projection, down: Projection, residual: Tensor | None, uncast: Tensor | None, x: Tensor,
        scores: Tensor, ids: Tensor, *tensors: Tensor | None,
    ) -> Tensor:  # fmt: skip
        cut = 3 + len(up.storage.tensors)
        operands = operand_of(up, tensors[:cut]), operand_of(down, tensors[cut:])
        if postponed is None and received is None:
            out, saved = passes.forward(x, ids, scores, *operands, call, True, residual)
        elif postponed is None:
            saved, rest = _start(x, ids, scores, *operands, call, True, received and received.slots, numbered)
            out = _finish(x, rest, None, residual)
        else:
            if postponed.activation_too:
                saved, postponed.rest = late.start_forward(x, ids, scores, *operands, call)
            else:
                slots = received and received.slots
                saved, postponed.rest = _start(x, ids, scores, *operands, call, True, slots, numbered)
            out = x.new_empty((scores.shape[0], x.shape[1]), dtype=call.dtype)
        places = (None, None) if numbered is None else numbered.places
        # The weights are saved as given, never a cast or a stack: ZeRO-3 and FSDP refill them before backward.
        ctx.save_for_backward(x, scores, saved.z, saved.up_narrow, saved.down_narrow, *places, *saved.order, *tensors)
        ctx.call, ctx.up, ctx.down = call, up, down
        ctx.send_back = None if received is None or uncast is not None else received.send_back
        ctx.residual_shape = None if residual is None else residual.shape
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out, call, up, down = incoming(d_out), ctx.call, ctx.up, ctx.down
        want_residual, want_uncast, want_x, want_scores, _, *wanted = ctx.needs_input_grad[6:]
        d_residual = d_out.reshape(ctx.residual_shape) if want_residual else None
        x, scores, z, up_narrow, down_narrow, row_of_place, place_of_row, *rest = ctx.saved_tensors
        order, tensors = Order(*rest[: len(Order._fields)]), rest[len(Order._fields) :]
        of_output = by_place(order, row_of_place, place_of_row)
        if needs_definition(call.target, d_out):
            ctx.send_back = None  # the graph of these gradients reads x too, so x will get more than this node gives
            ids = ids_of(of_output, scores.shape[1])
            definition = functools.partial(_definition, call, up, down, ids, order, row_of_place)
            grads = through_definition(definition, (x, scores, *tensors), (want_x, want_scores, *wanted), [d_out])
            return None, None, None, None, None, None, d_residual, None, *grads[:2], None, *grads[2:]
        if not is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `del z` below then frees it
        cut = 3 + len(up.storage.tensors)
        expanded = None
        if z is None:
            both = operand_of(up, tensors[:cut]), operand_of(down, tensors[cut:])
            expanded, (z, _, up_narrow, down_narrow) = late.start_backward(x, scores, *both, call, order)
        of_down, d_scores = passes.backward_down(
            d_out, scores, operand_of(down, tensors[cut:]), Saved(z, of_output, up_narrow, down_narrow),
            call, needs_of(True, wanted[cut:]),
        )  # fmt: skip
        del z
        needs = needs_of(want_x, wanted[:cut])
        operands = of_down.input, x, expanded or operand_of(up, tensors[:cut]), order, up_narrow, call
        if ctx.send_back is None:
            of_up = passes.backward_up(*operands, needs)
        else:
            of_up = passes.backward_up_sending(*operands, needs, ctx.send_back)
        return (
            None, None, None, None, None, None, d_residual,
            of_up.input if want_uncast else None,
            of_up.input if want_x and not want_uncast else None,
            d_scores if want_scores else None,
            None, *grads_of(up, of_up, wanted[:cut]), *grads_of(down, of_down, wanted[cut:]),
        )  # fmt: skip


def _definition(
    call: Call, up: Projection, down: Projection, ids: Tensor, order: Order, row_of_place: Tensor | None,
    x: Tensor, scores: Tensor, *tensors: Any,
) -> Tensor:  # fmt: skip
    spec, cut = call.spec, 3 + len(up.storage.tensors)
    assert spec.activation is not None
    projections = unpacked(up, tensors[:cut]), unpacked(down, tensors[cut:])
    if row_of_place is None:
        rows = x.to(call.dtype).repeat_interleave(call.choices // scores.shape[1], 0)
    else:
        rows = rows_by_place(x.to(call.dtype), order, row_of_place, call.choices)
    return reference_in(
        spec.dtype, rows, ids, scores, Experts(*projections, spec.activation, spec.gated, spec.interleaved)
    )
