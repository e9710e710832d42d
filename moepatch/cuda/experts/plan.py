"""Choose the kernels for a layer's experts. This is the one place that does, and it does so once for each spec and GPU.

Each product runs on the plain kernels, on `few_rows`, or on those in `hopper`, which are imported only if they run.
They can follow each other in any mix: none needs more of an expert's padding than fills its last 64 rows. A product
in `large` may need all of it, and follows only the plain kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moepatch.cuda.device import Gpu
from moepatch.cuda.experts import few_rows, large, products, weight_grads
from moepatch.cuda.experts.activation import activation_backward
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.tiles import ExpertTiles, Tile, expert_tiles, few_rows_tile
from moepatch.ops.experts import ExpertsSpec
from moepatch.ops.packed import Packed


class Weights(NamedTuple):
    """The right-hand side of one product."""

    matrices: Tensor | Packed
    bias: Tensor | None = None
    update: Update | None = None


Multiply = Callable[[Tensor, Weights, Order, int | None], Tensor]
"""(source, weights, order, k) -> [rows, outputs]. `source` is sorted rows; or given k, it is [T, inputs], gathered."""
MatrixGrad = Callable[[Tensor, Tensor, Order, int, torch.dtype], Tensor]
"""(sorted rows, tokens to gather, order, k, dtype) -> each expert's product of the two, laid out as its matrix."""
MatrixAndBiasGrads = Callable[[Tensor, Tensor, Order, int, torch.dtype, torch.dtype], tuple[Tensor, Tensor]]
"""As `MatrixGrad`, with the bias's dtype. It also gives the sum of each expert's rows."""
ActivateUp = Callable[[Tensor, Weights, Order, int, Tensor | None], Tensor]
"""(x [T, H], weights, order, k, z) -> the activation [rows, I]. The product itself goes to z, if that is given."""
ThroughActivation = Callable[[Tensor, Weights, Order, Tensor, Tensor, bool], tuple[Tensor, Tensor, Tensor | None]]
"""(d_out [T, H], the down weights, order, z, scores, keep) -> dz, the scores' gradient, and the activation if `keep`.

That activation is weighted by the score, except in fp16.
"""


class ProjectionPlan(NamedTuple):
    """A projection whose input is gathered, and whose output's gradient comes as sorted rows."""

    transposed: bool
    forward: Multiply
    input_grad: Multiply
    matrix_grad: MatrixGrad
    matrix_and_bias_grads: MatrixAndBiasGrads


class FusedPlan(NamedTuple):
    """The products that have the activation as their epilogue, and the down projection beside them."""

    activate_up: ActivateUp
    down: Multiply
    through_activation: ThroughActivation
    down_grad: MatrixGrad


class Plan(NamedTuple):
    up: ProjectionPlan
    down: ProjectionPlan
    fused: FusedPlan | None
    """`None` if the activation is the model's own code, which then runs between `up` and `down`."""


def gluon_supports(spec: ExpertsSpec, gpu: Gpu) -> bool:
    """Whether the products run on the kernels in `hopper`."""
    sides = spec.hidden, spec.width, spec.up.outputs
    return gpu.gluon and spec.dtype.itemsize == 2 and all(side % 64 == 0 for side in sides)


@functools.cache
def plan(spec: ExpertsSpec, gpu: Gpu) -> Plan:
    gluon, up, down = gluon_supports(spec, gpu), spec.up, spec.down
    of_up, of_down = (_tiles(spec, gpu, transposed) for transposed in (up.transposed, down.transposed))
    up_tile = of_up.up if spec.gated else of_up.activation_grad
    # A matrix gradient gathers the projection's input; but in the fused backward, the down one gathers d_out.
    lone_down_grad = _tiles(spec, gpu, not down.transposed).down_grad
    ups = _projection(spec, up.transposed, gpu, gluon, up_tile, of_up.input_grad, of_up.gate_up_grad)
    downs = _projection(spec, down.transposed, gpu, gluon, of_down.down, of_down.activation_grad, lone_down_grad)
    if spec.activation is None:
        return Plan(ups, downs, None)
    fused = FusedPlan(
        _activate_up(spec, gpu, gluon, up_tile),
        downs.forward,
        _through_activation(spec, gluon, downs.input_grad),
        _matrix_grad(spec, gpu, gluon, of_down.down_grad, hidden_first=not down.transposed),
    )
    return Plan(ups, downs, fused)


def _tiles(spec: ExpertsSpec, gpu: Gpu, transposed: bool) -> ExpertTiles:
    tiles = expert_tiles(gpu, spec.hidden, spec.width, spec.dtype.itemsize, transposed)
    if spec.up.outputs * spec.dtype.itemsize % 16:  # a model's own gate may take any width, and TMA needs aligned rows
        return expert_tiles(gpu._replace(capability=86), spec.hidden, spec.width, spec.dtype.itemsize, transposed)
    return tiles


def _projection(
    spec: ExpertsSpec, transposed: bool, gpu: Gpu, gluon: bool, forward: Tile, input_grad: Tile, grad: Tile
) -> ProjectionPlan:
    matrix_grad = _matrix_grad(spec, gpu, gluon, grad, hidden_first=transposed)
    return ProjectionPlan(
        transposed,
        _multiply(gpu, gluon, forward, depth_last=not transposed),
        _multiply(gpu, gluon, input_grad, depth_last=transposed),
        matrix_grad,
        _with_bias_grad(matrix_grad, gluon, hidden_first=transposed),
    )


def _few_rows_tile(gpu: Gpu, gluon: bool, source: Tensor, w: Weights, order: Order) -> Tile | None:
    """This choice depends on the batch, and changes no bit. Where the Gluon decoder serves, that is faster."""
    packed = w.matrices if isinstance(w.matrices, Packed) else None
    if packed is not None and not few_rows.can_decode(packed):
        return None
    if packed is not None and gluon:
        from moepatch.cuda.hopper.packed import is_decoded

        if is_decoded(packed, source.dtype, order):
            return None
    return few_rows_tile(gpu, order.rows_per_expert, source.itemsize, packed is not None)


def _multiply(gpu: Gpu, gluon: bool, tile: Tile, *, depth_last: bool) -> Multiply:
    if gluon:
        from moepatch.cuda.hopper.products import multiply_rows

    def multiply(source: Tensor, w: Weights, order: Order, k: int | None) -> Tensor:
        if low := _few_rows_tile(gpu, gluon, source, w, order):
            return few_rows.multiply_rows(
                source, w.matrices, order, low, depth_last=depth_last, k=k, bias=w.bias, update=w.update
            )
        if gluon:
            return multiply_rows(source, w.matrices, w.bias, order, depth_last, w.update, k)
        return products.multiply_rows(
            source, w.matrices, order, tile, depth_last=depth_last, k=k, bias=w.bias, update=w.update
        )

    return multiply


def _gluon_stores(dtype: torch.dtype, tokens: Tensor) -> bool:
    """A weight's gradient in this dtype. It cannot under autocast over weights of the other 16-bit dtype."""
    return dtype in (tokens.dtype, torch.float32)


def _matrix_grad(spec: ExpertsSpec, gpu: Gpu, gluon: bool, tile: Tile, *, hidden_first: bool) -> MatrixGrad:
    def plain(rows: Tensor, tokens: Tensor, order: Order, k: int, dtype: torch.dtype) -> Tensor:
        return weight_grads.matrix_grad(rows, tokens, order, k, tile, dtype, hidden_first=hidden_first)

    if not gluon:
        if not large.is_few_and_large(spec):
            return plain
        return functools.partial(large.matrix_grad, tile=tile, hidden_first=hidden_first)
    from moepatch.cuda.hopper.weight_grads import matrix_grad

    def either(rows: Tensor, tokens: Tensor, order: Order, k: int, dtype: torch.dtype) -> Tensor:
        if _gluon_stores(dtype, tokens):
            return matrix_grad(rows, tokens, order, k, dtype, hidden_first)
        return plain(rows, tokens, order, k, dtype)

    return either


def _with_bias_grad(alone: MatrixGrad, gluon: bool, *, hidden_first: bool) -> MatrixAndBiasGrads:
    if gluon:
        from moepatch.cuda.hopper.weight_grads import has_idle_half, matrix_grad

    def both(
        rows: Tensor, tokens: Tensor, order: Order, k: int, dtype: torch.dtype, bias_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if gluon and has_idle_half(tokens.shape[1]) and _gluon_stores(dtype, tokens):
            d_bias = rows.new_empty((order.counts.numel(), rows.shape[1]), dtype=bias_dtype)
            return matrix_grad(rows, tokens, order, k, dtype, hidden_first, d_bias), d_bias
        return alone(rows, tokens, order, k, dtype), weight_grads.bias_grad(rows, None, order, bias_dtype)

    return both


def _activate_up(spec: ExpertsSpec, gpu: Gpu, gluon: bool, tile: Tile) -> ActivateUp:
    depth_last, activation = not spec.up.transposed, spec.activation
    assert activation is not None
    if gluon:
        from moepatch.cuda.hopper.products import project_up

    def activate_up(x: Tensor, w: Weights, order: Order, k: int, z: Tensor | None) -> Tensor:
        if low := _few_rows_tile(gpu, gluon, x, w, order):
            return few_rows.multiply_rows(
                x, w.matrices, order, low, depth_last=depth_last, k=k, bias=w.bias, update=w.update,
                activation=activation, gated=spec.gated, interleaved=spec.interleaved, z=z,
            )  # fmt: skip
        if gluon:
            return project_up(x, w.matrices, w.bias, z, order, k, spec, w.update)
        if not spec.gated:
            return products.multiply_rows(
                x, w.matrices, order, tile,
                depth_last=depth_last, k=k, bias=w.bias, update=w.update, function=activation.function, z=z,
            )  # fmt: skip
        return products.project_up(
            x, w.matrices, w.bias, z, order, tile,
            k=k, depth_last=depth_last, interleaved=spec.interleaved, activation=activation, update=w.update,
        )  # fmt: skip

    return activate_up


def _through_activation(spec: ExpertsSpec, gluon: bool, multiply: Multiply) -> ThroughActivation:
    activation = spec.activation
    assert activation is not None
    if gluon:
        from moepatch.cuda.hopper.products import back_through_activation

        return lambda d_out, w, order, z, scores, keep: back_through_activation(
            d_out, w.matrices, w.bias, z, scores, order, spec, w.update, keep
        )

    def in_two_kernels(
        d_out: Tensor, w: Weights, order: Order, z: Tensor, scores: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        d_scores = scores.new_zeros(scores.shape)  # slots without an expert keep this zero
        g = multiply(d_out, Weights(w.matrices, None, w.update), order, scores.shape[1])
        dz = activation_backward(
            g, z, scores, d_scores, d_out, w.bias, order,
            interleaved=spec.interleaved, activation=activation, keep_activation=keep,
        )  # fmt: skip
        return dz, d_scores, g

    return in_two_kernels
