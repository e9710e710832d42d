"""Dense Linears that share an input, each with or without a LoRA adapter."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.ops.dispatch import Op, product_dtype, run
from moepatch.ops.packed import Packed, why_unreadable
from moepatch.patching.site import Site


class Factors(NamedTuple):
    """A LoRA adapter, which adds `scale * x @ a.T @ b.T`. The factors are cast to the dtype of the products."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float


class Linear(NamedTuple):
    weight: Tensor | Packed | None
    """[outputs, inputs], plain or packed; or `None` for an adapter alone, whose base layer the caller runs."""
    bias: Tensor | None = None
    lora: Factors | None = None


def linears(site: Site, x: Tensor, layers: tuple[Linear, ...], *, x_stays: bool = False) -> tuple[Tensor, ...] | None:
    """x [..., inputs] -> [..., outputs] for each layer, in autocast's dtype or else that of x.

    `x_stays` promises that nobody writes to x before the backward, which saves a copy.
    """
    floats: list[Tensor | None] = [x]
    for weight, bias, lora in layers:
        plain = None if isinstance(weight, Packed) else weight
        floats += (plain, bias) if lora is None else (plain, bias, lora.a, lora.b)
    return run(_OP, site, tuple(floats), x, layers, x_stays)


def reference(x: Tensor, layers: tuple[Linear, ...], x_stays: bool = False) -> tuple[Tensor, ...]:
    dtype = product_dtype(x)
    return tuple([_project(x.to(dtype), layer) for layer in layers])


def _project(x: Tensor, layer: Linear) -> Tensor:
    weight, bias, lora = layer
    if isinstance(weight, Packed):
        weight = weight.stacked()[0]
    terms = [] if weight is None else [F.linear(x, weight, bias)]
    if lora is not None:
        terms.append(F.linear(F.linear(x, lora.a.to(x.dtype)), lora.b.to(x.dtype)) * lora.scale)
    return sum(terms[1:], terms[0])


def shape_of(weight: Tensor | Packed) -> tuple[int, ...]:
    if not isinstance(weight, Packed):
        return weight.shape
    shape = weight.shape
    return shape[1:] if shape is not None and shape[0] == 1 and not weight.transposed else ()


def _why_invalid(x: Tensor, layers: tuple[Linear, ...], x_stays: bool) -> str | None:
    if not x.ndim or not x.shape[-1]:
        return "the input's last axis is missing or empty"
    inputs, casts = x.shape[-1], torch.is_autocast_enabled(x.device.type)
    for weight, bias, lora in layers:
        outputs = None
        if lora is not None:
            if lora.b.ndim != 2 or lora.a.shape != (lora.b.shape[1], inputs):
                return "an adapter's factors do not match each other and the input (partitioned?)"
            outputs = lora.b.shape[0]
        if weight is None:
            continue
        if isinstance(weight, Packed) and (reason := why_unreadable(weight, x)):
            return reason
        shape = shape_of(weight)
        if len(shape) != 2 or shape != (shape[0] if outputs is None else outputs, inputs):
            return "a weight does not match the input and its adapter (partitioned?)"
        if bias is not None and bias.shape != shape[:1]:
            return "a bias does not match its weight (partitioned?)"
        if not casts and (weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype)):
            return "a weight or a bias has another dtype than the input"
    return None


_OP = Op("linears", reference, _why_invalid)
