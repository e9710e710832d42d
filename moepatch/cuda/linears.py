"""Linears that share an input, with their adapters, as one autograd function over cuBLAS.

Every sum happens inside a product, which adds to its destination, so there is no elementwise kernel. All the factors
are cast together into one flat tensor: the a's, which stack to [ranks, inputs], and then each b.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.opaque import applied, count
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.linears import Factors, Linear, reference
from moepatch.ops.saving import held, needs_backward, private


class _Part(NamedTuple):
    """One Linear, without its tensors. `rank` is 0 if it has no adapter."""

    outputs: int
    rank: int
    scale: float
    first_rank: int
    """Where its a starts among the stacked ones."""
    b_offset: int
    """Where its b starts in the flat tensor."""


class _Layout(NamedTuple):
    inputs: int
    ranks: int
    parts: tuple[_Part, ...]


@functools.lru_cache(maxsize=256)
def _layout(inputs: int, sizes: tuple[tuple[int, int, float], ...]) -> _Layout:
    """`sizes` holds each Linear's outputs, rank and scale."""
    ranks = sum(rank for _, rank, _ in sizes)
    parts, first_rank, offset = [], 0, ranks * inputs
    for outputs, rank, scale in sizes:
        parts.append(_Part(outputs, rank, scale, first_rank, offset))
        first_rank, offset = first_rank + rank, offset + outputs * rank
    return _Layout(inputs, ranks, tuple(parts))


def _all_a(flat: Tensor, layout: _Layout) -> Tensor:
    return flat.as_strided((layout.ranks, layout.inputs), (layout.inputs, 1))


def _b(flat: Tensor, part: _Part) -> Tensor:
    return flat.as_strided((part.outputs, part.rank), (part.rank, 1), flat.storage_offset() + part.b_offset)


def _columns(narrow: Tensor, part: _Part, layout: _Layout) -> Tensor:
    """One adapter's share of [T, ranks]."""
    return narrow if part.rank == layout.ranks else narrow.narrow(1, part.first_rank, part.rank)


def _forward(x: Tensor, flat: Any, bases: Sequence[Any], layout: _Layout) -> tuple[list[Tensor], Tensor | None]:
    """The results, and the input times all the a's. `bases` holds each Linear's weight and then its bias."""
    rows, leading = x.reshape(-1, layout.inputs), x.shape[:-1]
    narrow: Any = None if flat is None else torch.mm(rows, _all_a(flat, layout).t())
    results = []
    for part, weight, bias in zip(layout.parts, bases[::2], bases[1::2], strict=True):
        result = x.new_empty((*leading, part.outputs))  # not a view, which the caller could not write to
        out = result.view(rows.shape[0], part.outputs)
        # The adapter goes first: the large product hides the time that it takes to read the destination.
        terms = [(_columns(narrow, part, layout), _b(flat, part), part.scale)] if part.rank else []
        terms += [] if weight is None else [(rows, weight, 1.0)]
        for index, (left, right, scale) in enumerate(terms):
            if index == 0 and bias is not None:
                torch.addmm(bias, left, right.t(), alpha=scale, out=out)
            else:
                out.addmm_(left, right.t(), beta=index, alpha=scale)
        results.append(result)
    return results, narrow


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, target: str, x: Tensor, flat: Any, *bases: Any) -> tuple[Tensor, ...]:
        results, narrow = _forward(x, flat, bases, layout)
        want_x, want_flat, *wanted = ctx.needs_input_grad[2:]
        weights = bases[::2]
        ctx.save_for_backward(
            x if want_flat or any(wanted[::2]) else None,
            narrow if want_flat else None,
            flat if want_x or want_flat else None,
            *[weight if want_x else None for weight in weights],
        )
        ctx.layout, ctx.target, ctx.has_weight = layout, target, [weight is not None for weight in weights]
        if not want_x:  # as in eager code, a result that nothing trained went into needs no gradient
            trained = zip(results, layout.parts, wanted[::2], wanted[1::2], strict=True)
            ctx.mark_non_differentiable(*[y for y, part, w, b in trained if not (w or b or (part.rank and want_flat))])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = tuple([incoming(grad) for grad in grads])
        if needs_definition(ctx.target, *grads):
            return None, None, *_by_definition(ctx, grads)
        layout, (want_x, _, *wanted) = ctx.layout, ctx.needs_input_grad[2:]
        x, narrow, flat, *weights = ctx.saved_tensors
        d_rows = [grad.reshape(-1, part.outputs) for grad, part in zip(grads, layout.parts, strict=True)]
        rows: Any = None if x is None else x.reshape(-1, layout.inputs)
        d_x = d_flat = None
        to_x = [(d_y, weight) for d_y, weight in zip(d_rows, weights, strict=True) if weight is not None]
        if flat is not None:
            d_narrow, d_flat = _through_adapters(d_rows, rows, narrow, flat, layout)
            to_x.insert(0, (d_narrow, _all_a(flat, layout)))
        if want_x:
            d_x = grads[0].new_empty((*grads[0].shape[:-1], layout.inputs))
            out = d_x.view(-1, layout.inputs)
            for index, (left, right) in enumerate(to_x):
                out.addmm_(left, right, beta=min(index, 1))
        d_bases = []
        for d_y, want_weight, want_bias in zip(d_rows, wanted[::2], wanted[1::2], strict=True):
            d_bases += [torch.mm(d_y.t(), rows) if want_weight else None, d_y.sum(0) if want_bias else None]
        return None, None, d_x, d_flat, *d_bases


def _through_adapters(
    d_rows: list[Tensor], rows: Tensor, narrow: Tensor | None, flat: Tensor, layout: _Layout
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the narrow rows; and given those rows, that of the factors."""
    d_narrow = flat.new_empty((d_rows[0].shape[0], layout.ranks))
    d_flat: Any = None if narrow is None else flat.new_empty(flat.shape)
    for d_y, part in zip(d_rows, layout.parts, strict=True):
        if part.rank:
            _columns(d_narrow, part, layout).addmm_(d_y, _b(flat, part), beta=0, alpha=part.scale)
            if narrow is not None:
                _b(d_flat, part).addmm_(d_y.t(), _columns(narrow, part, layout), beta=0, alpha=part.scale)
    if narrow is not None:
        _all_a(d_flat, layout).addmm_(d_narrow.t(), rows, beta=0)
    return d_narrow, d_flat


def _by_definition(ctx: Any, grads: tuple[Tensor, ...]) -> list[Tensor | None]:
    """Zeros stand in for what was not saved, since no gradient that is wanted depends on it."""
    layout, wanted = ctx.layout, ctx.needs_input_grad[2:]
    x, _, flat, *weights = ctx.saved_tensors

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=grads[0].dtype, device=grads[0].device, requires_grad=True)

    inputs = [zeros(*grads[0].shape[:-1], layout.inputs) if x is None else x, flat]
    for part, weight, has_weight in zip(layout.parts, weights, ctx.has_weight, strict=True):
        missing = has_weight and weight is None
        inputs += [zeros(part.outputs, layout.inputs) if missing else weight, zeros(part.outputs)]

    def definition(x: Tensor, flat: Tensor | None, *bases: Tensor | None) -> tuple[Tensor, ...]:
        layers = []
        for part, weight, bias in zip(layout.parts, bases[::2], bases[1::2], strict=True):
            lora = None
            if part.rank and flat is not None:
                a = flat.narrow(0, part.first_rank * layout.inputs, part.rank * layout.inputs).view(part.rank, -1)
                b = flat.narrow(0, part.b_offset, part.outputs * part.rank).view(-1, part.rank)
                lora = Factors(a, b, part.scale)
            layers.append(Linear(weight, bias, lora))
        return reference(x, tuple(layers))

    return through_definition(definition, inputs, wanted, grads)


def _eager_saves(x: Tensor, layers: tuple[Linear, ...]) -> bool:
    """If it saves a cast of x, or nothing, then its caller is free to overwrite x."""
    return any(lora is not None and lora.a.dtype == x.dtype and lora.a.requires_grad for _, _, lora in layers)


def linears(target: str, x: Tensor, layers: tuple[Linear, ...], x_stays: bool) -> tuple[Tensor, ...]:
    count(target)
    dtype, sizes, every_a, every_b = product_dtype(x), [], [], []
    bases: list[Tensor | None] = []
    for weight, bias, lora in layers:
        if lora is not None:
            sizes.append((lora.b.shape[0], lora.b.shape[1], lora.scale))
            every_a.append(lora.a.flatten())
            every_b.append(lora.b.flatten())
        elif weight is not None:
            sizes.append((weight.shape[0], 0, 0.0))
        if weight is not None:
            weight = held(weight) if weight.dtype == dtype else weight.to(dtype)
        bases += weight, bias if bias is None or bias.dtype == dtype else bias.to(dtype)
    flat = torch.cat(every_a + every_b).to(dtype) if every_a else None
    layout = _layout(x.shape[-1], tuple(sizes))
    if not needs_backward(x, flat, *bases):
        return tuple(_forward(x.to(dtype), flat, bases, layout)[0])
    if x.dtype != dtype or (not x_stays and needs_backward(flat) and not _eager_saves(x, layers)):
        x = private(x, dtype)
    return applied(_Linears, layout, target, x, flat, *bases)
