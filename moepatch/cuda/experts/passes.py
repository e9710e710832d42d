"""The experts' three passes, each a few launches: forward, and backward through the down and the up projection.

Between forward and backward only the input, the pre-activations z and the order are kept; and for each LoRA adapter,
its projection's input taken onto the rank. The backward is in two passes so that z can be freed before the larger
weight gradient is allocated.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts import fp16
from moepatch.cuda.experts.choice import back_through_activation, matrix_grad, multiply_rows, project_up
from moepatch.cuda.experts.combine import combine
from moepatch.cuda.experts.low_rank import Update, factor_grad, narrow_rows
from moepatch.cuda.experts.sort import Order, empty_order, sort_slots
from moepatch.cuda.experts.weight_grads import bias_grad
from moepatch.cuda.opaque import UNWANTED, count, opaque, refuse_freed
from moepatch.cuda.tiles import ExpertTiles, expert_tiles
from moepatch.ops import Clamp


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if it is contiguous, 16-byte aligned and of `dtype`; else a copy that lives for one pass.

    That covers autocast and FSDP1's flat-parameter views. One copy costs less than products on 2-byte loads.
    """
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _small(tensor: Tensor | None) -> Any:
    """Scores, ids, biases and factors keep their dtype. Aligning them too means one compiled variant of each kernel."""
    return None if tensor is None else _dense(tensor, tensor.dtype)


def _tiles(x: Tensor, dtype: torch.dtype, width: int, transposed: bool) -> ExpertTiles:
    return expert_tiles(gpu_of(x), x.shape[1], width, dtype.itemsize, transposed)


def _clamp(alpha: float | None, limit: float | None) -> Clamp | None:
    return None if alpha is None or limit is None else Clamp(alpha, limit)


def _like(tensor: Tensor | None, wanted: bool) -> Tensor:
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else UNWANTED


def _fake_forward(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, up_factors: list[Tensor], down_factors: list[Tensor], up_scale: float, down_scale: float,
    transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    dtype: torch.dtype, save: bool, target: str,
) -> list[Tensor]:  # fmt: skip
    order = empty_order(ids, down.shape[0])
    height = order.slot_of_row.shape[0]
    z = x.new_empty((2, height, down.shape[1 if transposed else 2]))
    ranks = [pair[0].shape[2 if transposed else 1] for pair in (up_factors, down_factors) if pair]
    narrow = [x.new_empty((height, r), dtype=torch.float32 if x.dtype == torch.float16 else x.dtype) for r in ranks]
    out = x.new_empty(x.shape, dtype=dtype)
    return [out, z, *order, *narrow] if save else [out]


@opaque("experts_forward", _fake_forward)
def forward(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, up_factors: list[Tensor], down_factors: list[Tensor], up_scale: float, down_scale: float,
    transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    dtype: torch.dtype, save: bool, target: str,
) -> list[Tensor]:  # fmt: skip
    """The output in `dtype`, followed, if `save`, by z, the order and each adapter's narrow rows.

    The products run in the dtype of x. A projection's factors are none, or its adapter's a and b in that dtype,
    laid out as two projections of the same kind as its own.
    """
    count(target)
    k, width = ids.shape[1], down.shape[1 if transposed else 2]
    x, scores, order = _dense(x, x.dtype), _small(scores), sort_slots(_small(ids), down.shape[0])
    z = x.new_empty((2, order.slot_of_row.numel(), width)) if save else None
    tiles, narrow, update = _tiles(x, x.dtype, width, transposed), [], None
    if up_factors:
        rows, kept = narrow_rows(x, _small(up_factors[0]), up_scale, order, rank_last=transposed, k=k)
        narrow, update = [kept], Update(rows, _small(up_factors[1]))
    a = project_up(
        x, _dense(gate_up, x.dtype), _small(gate_up_bias), z, order, tiles.up,
        k=k, depth_last=not transposed, interleaved=interleaved, clamp=_clamp(alpha, limit), update=update,
    )  # fmt: skip
    update = None
    if down_factors:
        rows, kept = narrow_rows(a, _small(down_factors[0]), down_scale, order, rank_last=transposed, scores=scores)
        narrow, update = [*narrow, kept], Update(rows, _small(down_factors[1]))
    y = multiply_rows(
        a, _dense(down, x.dtype), order, tiles.down,
        depth_last=not transposed, bias=_small(down_bias), update=update,
    )  # fmt: skip
    del a
    out = combine(y, scores, order, k, dtype)
    return [out] if z is None else [out, z, *order, *narrow]


def _fake_backward_down(
    d_out: Tensor, z: Tensor, scores: Tensor, down: Tensor, bias: Tensor | None, order: list[Tensor],
    adapter: list[Tensor], scale: float, transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    want_matrix: bool, want_bias: bool, want_factors: bool,
) -> list[Tensor]:  # fmt: skip
    dz = z.new_empty((z.shape[1], 2 * z.shape[2]))
    d_factors = [factor.new_empty(factor.shape) for factor in adapter[:2] if want_factors]
    return [dz, scores.new_empty(scores.shape), _like(down, want_matrix), _like(bias, want_bias), *d_factors]


@opaque("experts_backward_down", _fake_backward_down)
def backward_down(
    d_out: Tensor, z: Tensor, scores: Tensor, down: Tensor, bias: Tensor | None, order: list[Tensor],
    adapter: list[Tensor], scale: float, transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    want_matrix: bool, want_bias: bool, want_factors: bool,
) -> list[Tensor]:  # fmt: skip
    """Gradients of the pre-activations, the scores, the down matrices, the down biases and, if wanted, a and b.

    `adapter` is empty, or holds a, b and the narrow rows of the forward.
    """
    refuse_freed(down)
    in_fp16, rows, k = z.dtype == torch.float16, Order(*order), scores.shape[1]
    d_out, scores, tiles = _small(d_out), _small(scores), _tiles(d_out, z.dtype, z.shape[2], transposed)
    if in_fp16:
        grad, factor = fp16.normalised(d_out)
        weights = scores * factor
    else:
        grad, weights = _dense(d_out, z.dtype), scores
    update = None
    if adapter:  # a gradient passes it the other way round: through b onto the rank, and then through a
        back, narrow = narrow_rows(
            grad, _small(adapter[1]), scale, rows, rank_last=not transposed, k=k, scores=weights if in_fp16 else None
        )
        update = Update(back, _small(adapter[0]))
    dz, d_scores, activation = back_through_activation(
        grad, _dense(down, z.dtype), _small(bias), _dense(z, z.dtype), weights, rows, tiles.activation_grad,
        depth_last=transposed, interleaved=interleaved, clamp=_clamp(alpha, limit),
        keep_activation=want_matrix or want_factors, update=update,
    )  # fmt: skip
    if in_fp16:
        d_scores = (d_scores * factor).to(scores.dtype)
    d_down = UNWANTED
    if want_matrix:
        source, choices = (fp16.weighted_slots(d_out, scores), 1) if in_fp16 else (grad, k)
        d_down = matrix_grad(
            activation, source, rows, choices, tiles.down_grad, down.dtype, hidden_first=not transposed
        )
    d_bias = bias_grad(d_out, scores, rows, bias.dtype) if want_bias and bias is not None else UNWANTED
    grads = [dz, d_scores, d_down, d_bias]
    if want_factors:
        grads.append(factor_grad(narrow, activation, rows, rank_last=transposed).to(z.dtype))
        grads.append(
            factor_grad(adapter[2], d_out if in_fp16 else grad, rows, rank_last=not transposed, k=k).to(z.dtype)
        )
    return grads


def _fake_backward_up(
    dz: Tensor, x: Tensor, gate_up: Tensor, bias: Tensor | None, order: list[Tensor], adapter: list[Tensor],
    scale: float, k: int, transposed: bool, dtype: torch.dtype,
    want_input: bool, want_matrix: bool, want_bias: bool, want_factors: bool,
) -> list[Tensor]:  # fmt: skip
    d_factors = [factor.new_empty(factor.shape) for factor in adapter[:2] if want_factors]
    dx = x.new_empty(x.shape, dtype=dtype) if want_input else UNWANTED
    return [dx, _like(gate_up, want_matrix), _like(bias, want_bias), *d_factors]


@opaque("experts_backward_up", _fake_backward_up)
def backward_up(
    dz: Tensor, x: Tensor, gate_up: Tensor, bias: Tensor | None, order: list[Tensor], adapter: list[Tensor],
    scale: float, k: int, transposed: bool, dtype: torch.dtype,
    want_input: bool, want_matrix: bool, want_bias: bool, want_factors: bool,
) -> list[Tensor]:  # fmt: skip
    """Gradients of the input in `dtype`, the gate and up matrices, their biases and, if wanted, a and b."""
    x, rows, tiles = _dense(x, x.dtype), Order(*order), _tiles(x, x.dtype, dz.shape[1] // 2, transposed)
    update = None
    if adapter and (want_input or want_factors):
        back, narrow = narrow_rows(dz, _small(adapter[1]), scale, rows, rank_last=not transposed)
        update = Update(back, _small(adapter[0]))
        if want_input and x.dtype == torch.float16:
            update = fp16.split_update(narrow, update.factor, rank_last=transposed)
    if want_input:
        refuse_freed(gate_up)
        d_rows = multiply_rows(
            dz, _dense(gate_up, x.dtype), rows, tiles.input_grad, depth_last=transposed, update=update
        )
        dx = combine(d_rows, None, rows, k, dtype)
        del d_rows
    else:
        dx = UNWANTED
    d_gate_up = (
        matrix_grad(dz, x, rows, k, tiles.gate_up_grad, gate_up.dtype, hidden_first=transposed)
        if want_matrix
        else UNWANTED
    )
    d_bias = bias_grad(dz, None, rows, bias.dtype) if want_bias and bias is not None else UNWANTED
    grads = [dx, d_gate_up, d_bias]
    if want_factors:
        grads.append(factor_grad(narrow, x, rows, rank_last=transposed, k=k).to(x.dtype))
        grads.append(factor_grad(adapter[2], dz, rows, rank_last=not transposed).to(x.dtype))
    return grads
