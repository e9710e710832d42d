"""The experts' three passes, each a few launches: forward, and backward through the down and the up projection.

Between forward and backward only the input, the pre-activations z and the order are kept. The backward is in two
passes so that z can be freed before the larger weight gradient is allocated. A result that is not wanted comes
back as an empty tensor, since a `torch.library` op cannot return `None`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.activation import activation_backward
from moepatch.cuda.experts.combine import combine
from moepatch.cuda.experts.products import multiply_rows, project_up
from moepatch.cuda.experts.sort import Order, empty_order, sort_slots
from moepatch.cuda.experts.weight_grads import bias_grad, matrix_grad
from moepatch.cuda.opaque import count, opaque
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
    """Scores, ids and biases keep their dtype. Aligning them too means one compiled variant of each kernel."""
    return None if tensor is None else _dense(tensor, tensor.dtype)


def _tiles(x: Tensor, width: int, transposed: bool) -> ExpertTiles:
    return expert_tiles(gpu_of(x), x.shape[1], width, x.dtype.itemsize, transposed)


def _clamp(alpha: float | None, limit: float | None) -> Clamp | None:
    return None if alpha is None or limit is None else Clamp(alpha, limit)


def _like(tensor: Tensor | None, wanted: bool, fallback: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else fallback.new_empty(0)


def _fake_forward(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    dtype: torch.dtype, save: bool, target: str,
) -> list[Tensor]:  # fmt: skip
    order = empty_order(ids, down.shape[0])
    z = x.new_empty((2, order.slot_of_row.shape[0], down.shape[1 if transposed else 2]))
    out = x.new_empty(x.shape, dtype=dtype)
    return [out, z, *order] if save else [out]


@opaque("experts_forward", _fake_forward)
def forward(
    x: Tensor, ids: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, transposed: bool, interleaved: bool, alpha: float | None, limit: float | None,
    dtype: torch.dtype, save: bool, target: str,
) -> list[Tensor]:  # fmt: skip
    """The output in `dtype`, followed, if `save`, by z and the order. The products run in the dtype of x."""
    count(target)
    k, width = ids.shape[1], down.shape[1 if transposed else 2]
    tiles = _tiles(x, width, transposed)
    order = sort_slots(_small(ids), down.shape[0])
    z = x.new_empty((2, order.slot_of_row.numel(), width)) if save else None
    a = project_up(
        _dense(x, x.dtype), _dense(gate_up, x.dtype), _small(gate_up_bias), z, order, tiles.up,
        k=k, depth_last=not transposed, interleaved=interleaved, clamp=_clamp(alpha, limit),
    )  # fmt: skip
    y = multiply_rows(a, _dense(down, x.dtype), order, tiles.down, depth_last=not transposed, bias=_small(down_bias))
    del a
    out = combine(y, _small(scores), order, k, dtype)
    return [out] if z is None else [out, z, *order]


def _fake_backward_down(
    d_out: Tensor, z: Tensor, scores: Tensor, down: Tensor, bias: Tensor | None, order: list[Tensor],
    transposed: bool, interleaved: bool, alpha: float | None, limit: float | None, want_matrix: bool, want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    dz = z.new_empty((z.shape[1], 2 * z.shape[2]))
    return dz, scores.new_empty(scores.shape), _like(down, want_matrix, z), _like(bias, want_bias, z)


@opaque("experts_backward_down", _fake_backward_down)
def backward_down(
    d_out: Tensor, z: Tensor, scores: Tensor, down: Tensor, bias: Tensor | None, order: list[Tensor],
    transposed: bool, interleaved: bool, alpha: float | None, limit: float | None, want_matrix: bool, want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Gradients of the pre-activations, the scores, the down matrices and the down biases."""
    # Slots without an expert keep this zero. The fill also gives autograd's thread the CUDA context that TMA needs.
    d_scores = scores.new_zeros(scores.shape)
    d_out, scores, rows = _dense(d_out, z.dtype), _small(scores), Order(*order)
    k, tiles = scores.shape[1], _tiles(d_out, z.shape[2], transposed)
    g = multiply_rows(d_out, _dense(down, z.dtype), rows, tiles.activation_grad, depth_last=transposed, k=k)
    dz = activation_backward(
        g, z, scores, d_scores, d_out, _small(bias), rows,
        interleaved=interleaved, clamp=_clamp(alpha, limit), keep_activation=want_matrix,
    )  # fmt: skip
    d_down = (
        matrix_grad(g, d_out, rows, k, tiles.down_grad, down.dtype, hidden_first=not transposed)
        if want_matrix
        else z.new_empty(0)
    )
    d_bias = bias_grad(d_out, scores, rows, bias.dtype) if want_bias and bias is not None else z.new_empty(0)
    return dz, d_scores, d_down, d_bias


def _fake_backward_up(
    dz: Tensor, x: Tensor, gate_up: Tensor, bias: Tensor | None, order: list[Tensor], k: int, transposed: bool,
    want_input: bool, want_matrix: bool, want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _like(x, want_input, dz), _like(gate_up, want_matrix, dz), _like(bias, want_bias, dz)


@opaque("experts_backward_up", _fake_backward_up)
def backward_up(
    dz: Tensor, x: Tensor, gate_up: Tensor, bias: Tensor | None, order: list[Tensor], k: int, transposed: bool,
    want_input: bool, want_matrix: bool, want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Gradients of the input, the gate and up matrices, and their biases."""
    rows, tiles = Order(*order), _tiles(x, dz.shape[1] // 2, transposed)
    if want_input:
        d_rows = multiply_rows(dz, _dense(gate_up, x.dtype), rows, tiles.input_grad, depth_last=transposed)
        dx = combine(d_rows, None, rows, k, x.dtype)
        del d_rows
    else:
        dx = dz.new_empty(0)
    d_gate_up = (
        matrix_grad(dz, _dense(x, x.dtype), rows, k, tiles.gate_up_grad, gate_up.dtype, hidden_first=transposed)
        if want_matrix
        else dz.new_empty(0)
    )
    d_bias = bias_grad(dz, None, rows, bias.dtype) if want_bias and bias is not None else dz.new_empty(0)
    return dx, d_gate_up, d_bias
