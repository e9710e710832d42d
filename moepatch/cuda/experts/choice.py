"""Which kernels compute each product: the plain ones, or those in `hopper`, which are imported only if they run.

The two can follow each other in any mix. Neither needs more of an expert's padding than fills its last 64 rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.experts import products, weight_grads
from moepatch.cuda.experts.activation import activation_backward
from moepatch.cuda.experts.low_rank import Update
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.tiles import Tile
from moepatch.ops import Clamp


def project_up(
    x: Tensor, w: Tensor, bias: Tensor | None, z: Tensor | None, order: Order, tile: Tile,
    *, k: int, depth_last: bool, interleaved: bool, clamp: Clamp | None, update: Update | None = None,
) -> Tensor:  # fmt: skip
    if tile.gluon and bias is None and clamp is None and not interleaved:
        from moepatch.cuda.hopper.products import project_up

        return project_up(x, w, z, order, k, depth_last, update)
    return products.project_up(
        x, w, bias, z, order, tile, k=k, depth_last=depth_last, interleaved=interleaved, clamp=clamp, update=update
    )


def multiply_rows(
    rows: Tensor, w: Tensor, order: Order, tile: Tile,
    *, depth_last: bool, bias: Tensor | None = None, update: Update | None = None,
) -> Tensor:  # fmt: skip
    if tile.gluon and bias is None:
        from moepatch.cuda.hopper.products import multiply_rows

        return multiply_rows(rows, w, order, depth_last, update)
    return products.multiply_rows(rows, w, order, tile, depth_last=depth_last, bias=bias, update=update)


def back_through_activation(
    d_out: Tensor, w: Tensor, bias: Tensor | None, z: Tensor, scores: Tensor, order: Order, tile: Tile,
    *, depth_last: bool, interleaved: bool, clamp: Clamp | None, keep_activation: bool, update: Update | None = None,
) -> tuple[Tensor, Tensor, Any]:  # fmt: skip
    """From the output's gradient [T, H]: dz, the scores' gradient, and the activation if that is to be kept.

    The activation is weighted by the score, except in fp16.
    """
    if tile.gluon and bias is None and clamp is None and not interleaved:
        from moepatch.cuda.hopper.products import back_through_activation

        return back_through_activation(d_out, w, z, scores, order, depth_last, update, keep_activation)
    d_scores = scores.new_zeros(scores.shape)  # slots without an expert keep this zero
    g = products.multiply_rows(d_out, w, order, tile, depth_last=depth_last, k=scores.shape[1], update=update)
    dz = activation_backward(
        g, z, scores, d_scores, d_out, bias, order,
        interleaved=interleaved, clamp=clamp, keep_activation=keep_activation,
    )  # fmt: skip
    return dz, d_scores, g


def matrix_grad(
    sorted_rows: Tensor, tokens: Tensor, order: Order, k: int, tile: Tile, dtype: torch.dtype, *, hidden_first: bool
) -> Tensor:
    if tile.gluon and dtype == tokens.dtype:
        from moepatch.cuda.hopper.weight_grads import matrix_grad

        return matrix_grad(sorted_rows, tokens, order, k, hidden_first)
    return weight_grads.matrix_grad(sorted_rows, tokens, order, k, tile, dtype, hidden_first=hidden_first)
