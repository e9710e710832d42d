"""Linears that share an input, with their adapters, as one autograd function.

The adapters' kernels write each result first, and cuBLAS adds the large product to it. That hides the time that it
takes to read the destination, and leaves no elementwise kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.expand import expand
from moepatch.cuda.linears import low_rank
from moepatch.cuda.opaque import applied, count, on_device
from moepatch.cuda.pack import pack, padded_rank
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.linears import Factors, Linear, reference, shape_of
from moepatch.ops.packed import Packed
from moepatch.ops.saving import held, needs_backward, private


class _Layout(NamedTuple):
    """The Linears without their tensors. Those come as one list: all weights, all biases, all a's and all b's."""

    inputs: int
    outputs: list[int]
    adapted: list[int]
    """Which of the Linears have an adapter."""
    scales: list[float]
    packed: dict[int, Packed]
    """The weights that are packed, by their Linear's index. In the list they are `None`."""

    def weight(self, weights: Sequence[Any], index: int, dtype: torch.dtype) -> Any:
        return expand(self.packed[index], dtype)[0] if index in self.packed else weights[index]

    def split(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        layers, adapters = len(self.outputs), len(self.adapted)
        factors = values[2 * layers :]
        return [values[:layers], values[layers : 2 * layers], factors[:adapters], factors[adapters:]]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()


@on_device
def _forward(x: Tensor, layout: _Layout, tensors: Sequence[Any]) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """The results, and the input times each a."""
    weights, biases, every_a, every_b = layout.split(tensors)
    rows, adapted, narrow = _rows(x), layout.adapted, None
    results = [x.new_empty((*x.shape[:-1], width)) for width in layout.outputs]  # the caller could not write to views
    if adapted:
        narrow = low_rank.narrow_rows([rows] * len(adapted), every_a, [1.0] * len(adapted), rank_last=False)
        added = [None if biases[i] is None else biases[i].contiguous() for i in adapted]
        low_rank.write_outputs(narrow, every_b, layout.scales, added, [results[i] for i in adapted])
    for index, (result, bias) in enumerate(zip(results, biases, strict=True)):
        out, weight = result.view(rows.shape[0], result.shape[-1]), layout.weight(weights, index, x.dtype)
        if index not in adapted and bias is not None:
            torch.addmm(bias, rows, weight.t(), out=out)
        elif weight is not None:
            out.addmm_(rows, weight.t(), beta=int(index in adapted))
    return tuple(results), narrow


@on_device
def _backward(
    first: Tensor, grads: Sequence[Tensor], layout: _Layout, saved: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x and of the other tensors, in the order of `wanted`."""
    narrow, x, *tensors = saved
    weights, _, every_a, every_b = layout.split(tensors)
    want_weights, want_biases, _, _ = layout.split(wanted[1:])
    d_rows = [_rows(grad) for grad in grads]
    rows: Any = None if x is None else _rows(x)
    d_x = first.new_empty((*first.shape[:-1], layout.inputs)) if wanted[0] else None
    d_factors: Sequence[Tensor | None] = [None] * 2 * len(every_a)
    if every_a and (d_x is not None or narrow is not None):
        d_ys = [d_rows[i] for i in layout.adapted]
        d_narrow = low_rank.narrow_rows(d_ys, every_b, layout.scales, rank_last=True)
        if narrow is not None:
            d_factors = low_rank.factor_grads(rows, narrow, d_narrow, d_ys, layout.scales)
        if d_x is not None:
            low_rank.write_input_grad(d_narrow, every_a, d_x)
    if d_x is not None:
        out, written = d_x.view(-1, layout.inputs), bool(every_a)
        for index, d_y in enumerate(d_rows):
            if (weight := layout.weight(weights, index, d_y.dtype)) is not None:
                out.addmm_(d_y, weight, beta=int(written))
                written = True
    d_weights = [torch.mm(d_y.t(), rows) if want else None for d_y, want in zip(d_rows, want_weights, strict=True)]
    d_biases = [d_y.sum(0) if want else None for d_y, want in zip(d_rows, want_biases, strict=True)]
    return [d_x, *d_weights, *d_biases, *d_factors]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, target: str, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        results, narrow = _forward(x, layout, tensors)
        want_x, *wanted = ctx.needs_input_grad[2:]
        (weights, _, every_a, every_b), (want_w, want_bias, want_a, want_b) = map(layout.split, (tensors, wanted))
        want_factors = any(want_a) or any(want_b)
        ctx.save_for_backward(
            narrow if want_factors else None,
            x if want_factors or any(want_w) else None,
            *[weight if want_x else None for weight in weights],
            *[None] * len(weights),
            *[factor if want_x or want_factors else None for factor in (*every_a, *every_b)],
        )
        ctx.layout, ctx.target, ctx.shapes = layout, target, [None if t is None else t.shape for t in (x, *tensors)]
        if not want_x:  # as in eager code, a result that nothing trained went into needs no gradient
            trained = [i for i, a, b in zip(layout.adapted, want_a, want_b, strict=True) if a or b]
            frozen = [i for i in range(len(results)) if not (want_w[i] or want_bias[i] or i in trained)]
            ctx.mark_non_differentiable(*[results[i] for i in frozen])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = tuple([incoming(grad) for grad in grads])
        if needs_definition(ctx.target, *grads):
            return None, None, *_by_definition(ctx, grads)
        return None, None, *_backward(grads[0], grads, ctx.layout, ctx.saved_tensors, ctx.needs_input_grad[2:])


def _by_definition(ctx: Any, grads: tuple[Tensor, ...]) -> list[Tensor | None]:
    """Zeros stand in for what was not saved, since no gradient that is wanted depends on it."""
    layout, inputs = ctx.layout, list(ctx.saved_tensors[1:])
    for index, shape in enumerate(ctx.shapes):
        if inputs[index] is None and shape is not None:
            inputs[index] = torch.zeros(shape, dtype=grads[0].dtype, device=grads[0].device, requires_grad=True)

    def definition(x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        weights, biases, every_a, every_b = layout.split(tensors)
        adapters = dict(zip(layout.adapted, map(Factors, every_a, every_b, layout.scales), strict=True))
        given = [layout.packed[i]._replace(dtype=x.dtype) if i in layout.packed else w for i, w in enumerate(weights)]
        return reference(x, tuple([Linear(weight, biases[i], adapters.get(i)) for i, weight in enumerate(given)]))

    return through_definition(definition, inputs, ctx.needs_input_grad[2:], grads)


def _eager_saves(x: Tensor, adapters: list[Factors]) -> bool:
    """If it saves a cast of x, or nothing, then its caller is free to overwrite x."""
    return any(lora.a.dtype == x.dtype and lora.a.requires_grad for lora in adapters)


def _packed(adapters: list[Factors], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """All the a's and then all the b's, padded to one rank."""
    if not adapters:
        return ()
    rank = padded_rank(max([lora.a.shape[0] for lora in adapters]))
    shapes = [(rank, lora.a.shape[1]) for lora in adapters] + [(lora.b.shape[0], rank) for lora in adapters]
    return pack([lora.a for lora in adapters] + [lora.b for lora in adapters], shapes, dtype)


def linears(target: str, x: Tensor, layers: tuple[Linear, ...], x_stays: bool) -> tuple[Tensor, ...]:
    count(target)
    dtype, layout, adapters = product_dtype(x), _Layout(x.shape[-1], [], [], [], {}), []
    weights: list[Tensor | None] = []
    biases: list[Tensor | None] = []
    for index, (weight, bias, lora) in enumerate(layers):
        if lora is not None:
            adapters.append(lora)
            layout.adapted.append(index)
            layout.scales.append(float(lora.scale))
            layout.outputs.append(lora.b.shape[0])
        elif weight is not None:
            layout.outputs.append(shape_of(weight)[0])
        if isinstance(weight, Packed):
            layout.packed[index], weight = weight, None
        weights.append(None if weight is None else held(weight) if weight.dtype == dtype else weight.to(dtype))
        biases.append(None if bias is None else bias.to(dtype))
    factors = _packed(adapters, dtype)
    tensors = *weights, *biases, *factors
    if not needs_backward(x, *tensors):
        return _forward(x.to(dtype), layout, tensors)[0]
    if x.dtype != dtype or (not x_stays and needs_backward(*factors) and not _eager_saves(x, adapters)):
        x = private(x, dtype)
    return applied(_Linears, layout, target, x, *tensors)
