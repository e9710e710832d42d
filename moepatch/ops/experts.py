"""The experts of one MoE layer: each token through its K chosen MLPs, summed by routing score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch.ops.activation import SWIGLU, Activation, activate
from moepatch.ops.dispatch import Op, _unreadable, product_dtype, run
from moepatch.ops.packed import Packed, why_unreadable
from moepatch.ops.projection import Projection
from moepatch.ops.scalars import with_constant_floats
from moepatch.patching.site import Site

Gate = Callable[[Tensor], Tensor]
"""A model's own code, which takes each row of the up projection's output to a row of the down projection's input."""
PostNorm = Callable[[Tensor, Tensor], Tensor]
"""A model's own code, which takes the experts' outputs [S, H] and their ids [S] to [S, H]."""


class Residual:
    """[..., H], with a row for each token. A backend may `take` it, and then adds it to its rounded result."""

    def __init__(self, tensor: Tensor, ends_checkpoint: bool = False) -> None:
        self.tensor, self.is_added = tensor, False
        self.ends_checkpoint = ends_checkpoint
        """Whether a recomputation is likely to stop once the experts have saved. No result depends on it."""

    def take(self, x: Tensor) -> Tensor | None:
        """The tensor, if it is laid out as the result for the input x will be."""
        own = self.tensor
        self.is_added = (own.dtype, own.device, own.numel()) == (x.dtype, x.device, x.numel()) and own.is_contiguous()
        return own if self.is_added else None


class Received(NamedTuple):
    """Says that nobody will overwrite the input or the scores, which came from other ranks. A backend may ignore it."""

    slots: int
    """Exactly this many ids lie in [0, E). Otherwise a kernel would read or write out of bounds."""
    send_back: Callable[[Tensor], None] | None = None
    """A backward may call this with the input's gradient, which it also returns, before it computes the weights'."""


class Experts(NamedTuple):
    """What a layer's experts compute, with the parameters exactly as the model stores them."""

    up: Projection
    """From H to 2I, the gate and up; or to I, for experts without a gate."""
    down: Projection
    """From I to H."""
    activation: Activation | Gate = SWIGLU
    gated: bool = True
    interleaved: bool = False
    """The 2I axis runs gate, up, gate, up. Otherwise it holds the gate half and then the up half."""
    post_norm: PostNorm | None = None
    all_local: bool = False
    """No slot is expected to be remote. A backend may then drop one by a score of zero, which NaN and inf survive."""
    residual: Residual | None = None
    received: Received | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return *self.up.tensors, *self.down.tensors

    def holding(self, tensors: Sequence[Any]) -> Experts:
        cut = 3 + len(self.up.storage.tensors)
        up, down = self.up.holding(tensors[:cut]), self.down.holding(tensors[cut:])
        return Experts(up, down, self.activation, self.gated, self.interleaved, self.post_norm, self.all_local)


class ProjectionSpec(NamedTuple):
    inputs: int
    outputs: int
    transposed: bool
    biased: bool
    packed: bool = False


class ExpertsSpec(NamedTuple):
    """All that the choice of kernels depends on. It holds no tensor, and nothing that depends on the batch."""

    experts: int
    up: ProjectionSpec
    down: ProjectionSpec
    activation: Activation | None
    """`None` for a `Gate`."""
    gated: bool
    interleaved: bool
    dtype: torch.dtype
    """That of the products."""

    @property
    def hidden(self) -> int:
        return self.up.inputs

    @property
    def width(self) -> int:
        return self.down.inputs


def experts(site: Site, x: Tensor, ids: Tensor, scores: Tensor, layer: Experts) -> Tensor | None:
    """x [T, H], ids [T, K], scores [T, K] -> [T, H] in the dtype of x.

    A slot whose id lies outside [0, E), as expert parallelism marks remote ones, adds nothing and has no gradient.
    An expert without tokens gets a zero gradient. Under autocast the products run in the autocast dtype.
    """
    floats = x, scores, *_floats_of(layer.up), *_floats_of(layer.down)
    return run(_OP, site, floats, x, ids, scores, layer, spec_of(layer, product_dtype(x)))


def checked_by(
    declines: Callable[..., str | None], x: Tensor, ids: Tensor, scores: Tensor, layer: Experts
) -> ExpertsSpec | None:
    """The spec that `experts` would call a backend with, or `None` if it would not. Nothing is run or recorded."""
    tensors = [one for one in (x, scores, *_floats_of(layer.up), *_floats_of(layer.down)) if one is not None]
    args = x, ids, scores, layer, spec_of(layer, product_dtype(x))
    return None if _unreadable(tensors) or _why_invalid(*args) or declines("experts", tensors, args) else args[4]


def _floats_of(projection: Projection) -> tuple[Tensor | None, ...]:
    return projection.tensors[:3] if type(projection.storage) is Packed else projection.tensors


def spec_of(layer: Experts, dtype: torch.dtype) -> ExpertsSpec | None:
    """`None` if the weights do not fit together."""
    up, down = layer.up.storage.shape, layer.down.storage.shape
    if (
        up is None
        or down is None
        or up[0] != down[0]
        or up[2] != down[1]
        or not (up[0] and up[1] and up[2] and down[2])
    ):
        return None
    activation = layer.activation if isinstance(layer.activation, Activation) else None
    if activation is not None and is_dynamo_compiling():
        activation = with_constant_floats(activation)
    if activation is not None and up[1] != (2 if layer.gated else 1) * down[2]:
        return None
    up_spec, down_spec = _projection_spec(layer.up, up), _projection_spec(layer.down, down)
    return ExpertsSpec(up[0], up_spec, down_spec, activation, layer.gated, layer.interleaved, dtype)


def _projection_spec(projection: Projection, shape: tuple[int, int, int]) -> ProjectionSpec:
    storage, bias, _ = projection
    return ProjectionSpec(shape[2], shape[1], storage.transposed, bias is not None, type(storage) is Packed)


def reference(x: Tensor, ids: Tensor, scores: Tensor, layer: Experts, spec: ExpertsSpec | None = None) -> Tensor:
    if layer.post_norm is not None or not isinstance(layer.activation, Activation):
        return _around_own_code(x, ids, scores, layer)
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for e, expert in enumerate(each_expert(layer)):
        token, slot = torch.where(ids == e)
        out.index_add_(0, token, expert(x[token]).to(out.dtype) * scores[token, slot, None])
    return out.to(x.dtype)


def _around_own_code(x: Tensor, ids: Tensor, scores: Tensor, layer: Experts) -> Tensor:
    """The model's code is called once, with a row for each slot. A slot without an expert is a row of zeros."""
    count, flat = layer.up.storage.shape[0], ids.flatten()  # type: ignore[index]
    hidden = between_products(project_slots(x, flat, ids.shape[1], layer.up), layer)
    y = project_slots(hidden, flat, 1, layer.down)
    if layer.post_norm is not None:
        y = layer.post_norm(y, flat.clamp(0, count - 1))
    scores = scores.masked_fill((ids < 0) | (ids >= count), 0)
    exact = torch.promote_types(x.dtype, torch.float32)
    return (y.view(*ids.shape, x.shape[1]).to(exact) * scores[:, :, None]).sum(1).to(x.dtype)


def project_slots(x: Tensor, ids: Tensor, choices: int, projection: Projection) -> Tensor:
    """x [n, inputs] and ids [n * choices] -> each slot's product, [n * choices, outputs]."""
    products = each_product(projection)
    slots = [torch.where(ids == e)[0] for e in range(len(products))]
    rows = torch.cat([product(x[slot // choices]) for product, slot in zip(products, slots, strict=True)])
    return rows.new_zeros((len(ids), rows.shape[1])).index_copy(0, torch.cat(slots), rows)


def reference_in(dtype: torch.dtype, x: Tensor, ids: Tensor, scores: Tensor, layer: Experts) -> Tensor:
    """`reference` with its products in `dtype`, as they were in a forward that ran under autocast."""
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        return reference(x, ids, scores, layer)


def each_expert(layer: Experts) -> list[Callable[[Tensor], Tensor]]:
    """The definition of each expert, from its rows [n, H] to their outputs [n, H]."""
    ups, downs = each_product(layer.up), each_product(layer.down)

    def expert(e: int) -> Callable[[Tensor], Tensor]:
        def run_rows(rows: Tensor) -> Tensor:
            y = downs[e](between_products(ups[e](rows), layer))
            return y if layer.post_norm is None else layer.post_norm(y, y.new_full((len(y),), e, dtype=torch.int64))

        return run_rows

    return [expert(e) for e in range(len(ups))]


def each_product(projection: Projection) -> list[Callable[[Tensor], Tensor]]:
    """The definition of each expert's product, from [n, inputs] to [n, outputs]."""
    storage, bias, lora = projection
    matrices = (storage.stacked().mT if storage.transposed else storage.stacked()).unbind()

    def product(e: int) -> Callable[[Tensor], Tensor]:
        def multiply(x: Tensor) -> Tensor:
            y = F.linear(x, matrices[e])
            if lora is not None:
                y = y + (F.linear(x, lora.a[e].to(x.dtype)) * lora.scale) @ lora.b[e].to(y.dtype)
            return y if bias is None else y + bias[e]  # as in stock, an fp32 bias lifts the activation out of autocast

        return multiply

    return [product(e) for e in range(len(matrices))]


def between_products(z: Tensor, layer: Experts) -> Tensor:
    """The up projection's output [n, 2I or I] -> the down projection's input [n, I]."""
    if not isinstance(layer.activation, Activation):
        return layer.activation(z)
    if not layer.gated:
        return activate(z, None, layer.activation)
    gate, up = (z[:, 0::2], z[:, 1::2]) if layer.interleaved else z.chunk(2, dim=1)
    return activate(gate, up, layer.activation)


def _why_invalid(x: Tensor, ids: Tensor, scores: Tensor, layer: Experts, spec: ExpertsSpec | None) -> str | None:
    if type(ids) is not Tensor or ids.dtype not in (torch.int64, torch.int32) or ids.device != x.device:
        return "the expert ids are not a plain int32 or int64 tensor on the input's device"
    if x.ndim != 2 or ids.ndim != 2 or ids.shape != scores.shape or ids.shape[0] != x.shape[0] or not ids.shape[1]:
        return "the input, ids and scores are not [T, H], [T, K] and [T, K]"
    for storage in (layer.up.storage, layer.down.storage):
        if isinstance(storage, Packed) and (reason := why_unreadable(storage, x)):
            return reason
        if not torch.is_autocast_enabled(x.device.type):
            for matrix in (storage,) if isinstance(storage, Packed) else storage.tensors:
                if matrix.dtype != x.dtype:
                    return f"the input is {x.dtype} and the weights are {matrix.dtype}, without autocast"
    if spec is None or spec.hidden != x.shape[1]:
        return _MISSHAPEN
    return _why_misfit(layer.up, spec.experts, spec.up) or _why_misfit(layer.down, spec.experts, spec.down)


def _why_misfit(projection: Projection, count: int, spec: ProjectionSpec) -> str | None:
    _, bias, lora = projection
    if bias is not None and bias.shape != (count, spec.outputs):
        return _MISSHAPEN
    if lora is not None:
        rank = lora.a.shape[1] if lora.a.ndim == 3 else 0
        if not rank or lora.a.shape != (count, rank, spec.inputs) or lora.b.shape != (count, rank, spec.outputs):
            return "an adapter's factors do not have the shapes of its experts (partitioned?)"
    return None


_MISSHAPEN = "the expert weights do not have the shapes of their layout (partitioned or packed?)"
_OP = Op("experts", reference, _why_invalid)
