"""A projection as an autograd function of its own, for experts whose activation runs between the two as PyTorch code.

That code is the model's, and may have parameters. So it gets what transformers' own backends give it: one row for each
slot, here in slot order, and never a row of padding. Of slots that came from other ranks, it gets a row for each place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts import passes
from moepatch.cuda.experts.combine import combine, to_rows
from moepatch.cuda.experts.operands import Grads, Needs, Operand, aligned, dense, empty_narrow
from moepatch.cuda.experts.packing import grads_of, needs_of, operand_of, tensors_of, to_save, unpacked, without_tensors
from moepatch.cuda.experts.passes import Call
from moepatch.cuda.experts.places import Places, by_place, rows_by_place
from moepatch.cuda.experts.plan import ProjectionPlan, plan
from moepatch.cuda.experts.sort import Order, empty_order, ids_of, sort_slots
from moepatch.cuda.experts.weight_grads import bias_grad
from moepatch.cuda.opaque import applied, count, on_device, opaque
from moepatch.ops import Projection, Received
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.experts import project_slots
from moepatch.ops.saving import needs_backward, private


class _Product(NamedTuple):
    by_slot: Tensor
    narrow: Tensor


@opaque("experts_sort", lambda ids, experts, target: empty_order(ids, experts))
def start(ids: Tensor, experts: int, target: str) -> Order:
    """The order that all of a call's projections share. It also counts the call."""
    count(target)
    return sort_slots(aligned(ids), experts)


def project(
    x: Tensor, projection: Projection, order: Order, call: Call, *, down: bool,
    places: Places | None = None, received: Received | None = None,
) -> Tensor:  # fmt: skip
    """x [n, inputs] -> [n * call.choices, outputs], with zeros for a slot without an expert; or [places, outputs]."""
    dtype, (row_of_place, place_of_row) = call.spec.dtype, places or (None, None)
    tensors = tensors_of(projection, dtype)
    if not needs_backward(x, *tensors):
        return _forward(x.to(dtype), operand_of(projection, tensors), order, row_of_place, call, down).by_slot
    # The down projection's input is the activation, which nobody else holds.
    copy = x.to(dtype) if down or received is not None else private(x, dtype)
    send_back = received.send_back if received is not None and x.dtype == dtype else None
    return applied(
        _Project, call, down, without_tensors(projection), send_back, copy, row_of_place, place_of_row, *order,
        *to_save(tensors),
    )  # fmt: skip


def result_dtype(products: torch.dtype, bias: Tensor | None) -> torch.dtype:
    """As in eager code, an fp32 bias lifts a projection's result out of autocast."""
    return products if bias is None else torch.promote_types(products, bias.dtype)


def _kernels(x: Tensor, call: Call, down: bool) -> ProjectionPlan:
    chosen = plan(call.spec, gpu_of(x))
    return chosen.down if down else chosen.up


def _fake_forward(
    x: Tensor, operand: Operand, order: Order, row_of_place: Tensor | None, call: Call, down: bool
) -> _Product:
    transposed = (call.spec.down if down else call.spec.up).transposed
    by_slot = x.new_empty(
        (
            (order.row_of_slot if row_of_place is None else row_of_place).shape[0],
            operand.matrices.shape[2 if transposed else 1],
        ),
        dtype=result_dtype(x.dtype, operand.bias),
    )
    return _Product(by_slot, empty_narrow(x, order.slot_of_row.shape[0], operand, transposed))


@opaque("projection_forward", _fake_forward)
def _forward(
    x: Tensor, operand: Operand, order: Order, row_of_place: Tensor | None, call: Call, down: bool
) -> _Product:
    x, kernels = dense(x, x.dtype), _kernels(x, call, down)
    weights, narrow = passes.weights_for(x, operand, order, kernels.transposed, call.choices)
    rows = kernels.forward(x, weights, order, call.choices)
    if row_of_place is not None:
        order = order._replace(row_of_slot=row_of_place)
    return _Product(combine(rows, None, order, 1, result_dtype(x.dtype, operand.bias)), narrow)


@opaque("projection_backward", lambda *args: passes.fake_backward_up(*args[:-2]))
def _backward(
    d_out: Tensor, x: Tensor, operand: Operand, order: Order, narrow: Tensor | None, call: Call, needs: Needs,
    down: bool, place_of_row: Tensor | None,
) -> Grads:  # fmt: skip
    return _through(d_out, x, operand, order, narrow, call, needs, down, place_of_row, None)


def _through(
    d_out: Tensor, x: Tensor, operand: Operand, order: Order, narrow: Tensor | None, call: Call, needs: Needs,
    down: bool, place_of_row: Tensor | None, send_back: Callable[[Tensor], None] | None,
) -> Grads:  # fmt: skip
    of_output = order if place_of_row is None else order._replace(slot_of_row=place_of_row)
    d_rows, kernels = to_rows(dense(d_out, x.dtype), of_output), _kernels(x, call, down)
    grads = passes.through_projection(
        kernels, d_rows, x, operand, order, narrow, call, needs._replace(bias=False), send_back
    )
    if not needs.bias or operand.bias is None:
        return grads
    ones = d_out.new_ones((len(d_out), 1), dtype=torch.float32)  # d_out may be wider than the rows, which are rounded
    return grads._replace(bias=bias_grad(aligned(d_out), ones, of_output, operand.bias.dtype))


_sending_back = on_device(_through)


class _Project(torch.autograd.Function):
    """After the places come the order's tensors, and then the projection's."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, down: bool, projection: Projection, send_back: Callable[[Tensor], None] | None, x: Tensor,
        row_of_place: Tensor | None, place_of_row: Tensor | None, *rest: Any,
    ) -> Tensor:  # fmt: skip
        order, tensors = Order(*rest[: len(Order._fields)]), rest[len(Order._fields) :]
        by_slot, narrow = _forward(x, operand_of(projection, tensors), order, row_of_place, call, down)
        ctx.save_for_backward(x, narrow, row_of_place, place_of_row, *rest)
        ctx.call, ctx.down, ctx.projection, ctx.send_back = call, down, projection, send_back
        return by_slot

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_out, call, projection, fields = incoming(d_out), ctx.call, ctx.projection, len(Order._fields)
        want_x, wanted = ctx.needs_input_grad[4], ctx.needs_input_grad[7 + fields :]
        x, narrow, row_of_place, place_of_row, *rest = ctx.saved_tensors
        order, tensors = Order(*rest[:fields]), rest[fields:]
        if needs_definition(call.target, d_out):
            ctx.send_back = None  # the graph of these gradients reads x too, so x will get more than this node gives
            ids = ids_of(by_place(order, row_of_place, place_of_row), 1).flatten()
            definition = functools.partial(_definition, call, projection, ids, order, row_of_place)
            dx, *grads = through_definition(definition, (x, *tensors), (want_x, *wanted), [d_out])
        else:
            needs = needs_of(want_x, wanted)
            args = d_out, x, operand_of(projection, tensors), order, narrow, call, needs, ctx.down, place_of_row
            found = _backward(*args) if ctx.send_back is None else _sending_back(*args, ctx.send_back)
            dx, grads = found.input if want_x else None, grads_of(projection, found, wanted)
        return None, None, None, None, dx, *[None] * (2 + fields), *grads


def _definition(
    call: Call, projection: Projection, ids: Tensor, order: Order, row_of_place: Tensor | None, x: Tensor, *tensors: Any
) -> Tensor:
    choices = call.choices
    if row_of_place is not None:
        x, choices = rows_by_place(x, order, row_of_place, choices), 1
    with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):
        return project_slots(x, ids, choices, unpacked(projection, tensors))
