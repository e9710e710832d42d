"""The pass that takes a gradient back through the experts' activation."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.activation import activate, apply_function, constants
from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.blocks import gather_tile, multiply_add, token_rows
from moepatch.cuda.experts.sort import Order
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.tiles import ROW_TILE, coarse, row_pieces
from moepatch.ops import Activation


@triton.jit
def _add_bias_term(d_score, d_out, bias_row, slots, H: tl.constexpr, K: tl.constexpr, COLS: tl.constexpr):
    """The score weighs the down projection's bias too. `d_score` is [rows, COLS], and its rows are summed later."""
    starts, is_slot = token_rows(d_out, slots, H, K)
    for col in range(0, H, COLS):
        cols = col + tl.arange(0, COLS)[None, :]
        bias = tl.load(bias_row + cols, mask=cols < H, other=0.0).to(tl.float32)
        d_score += gather_tile(starts, is_slot, col, H, COLS).to(tl.float32) * bias
    return d_score


@triton.jit(do_not_specialize=["height"])
def _backward_kernel(
    g, z, dz, scores, d_scores, d_out, down_bias, slot_of_row, expert_of_tile, first_row, height,
    E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, I: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, KEEP_ACTIVATION: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, CAP_LAST: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * ROWS
    if first < tl.load(first_row + E):
        slots = tl.load(slot_of_row + first + tl.arange(0, ROWS))
        score = tl.load(scores + slots, mask=slots >= 0, other=0.0).to(tl.float32)[:, None]
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        d_score = tl.zeros((ROWS, COLS), tl.float32)
        for col in tl.range(0, I, COLS, loop_unroll_factor=3):
            cols = col + tl.arange(0, COLS)[None, :]
            real = (slots >= 0)[:, None] & (cols < I)
            grad = tl.load(g + rows * I + cols, mask=real, other=0.0).to(tl.float32)
            gate = tl.load(z + rows * I + cols, mask=real, other=0.0).to(tl.float32)
            if GATED:
                up = tl.load(z + (rows + height) * I + cols, mask=real, other=0.0).to(tl.float32)
                a, by_gate, by_up = activate(gate, up, FUNCTION, LIMIT, CAP_LAST, ALPHA, UP_OFFSET)
                d_up = grad * score * by_up
            else:
                a, by_gate = apply_function(gate, FUNCTION, ALPHA)
            d_score += grad * a
            if KEEP_ACTIVATION:
                tl.store(g + rows * I + cols, a if g.dtype.element_ty == tl.float16 else a * score, mask=cols < I)
            d_gate = grad * score * by_gate
            if not GATED:
                tl.store(dz + rows * I + cols, d_gate, mask=cols < I)
            elif INTERLEAVED:
                pairs = 2 * col + tl.arange(0, 2 * COLS)[None, :]
                tl.store(dz + rows * (2 * I) + pairs, tl.interleave(d_gate, d_up), mask=pairs < 2 * I)
            else:
                tl.store(dz + rows * (2 * I) + cols, d_gate, mask=cols < I)
                tl.store(dz + rows * (2 * I) + I + cols, d_up, mask=cols < I)
        if down_bias is not None:
            bias_row = down_bias + tl.load(expert_of_tile + first // ROW_TILE) * H
            d_score = _add_bias_term(d_score, d_out, bias_row, slots, H, K, COLS)
        tl.store(d_scores + slots, tl.sum(d_score, 1), mask=slots >= 0)


@triton.jit(do_not_specialize=["T"])
def _bias_term_kernel(
    out, d_out, down_bias, row_of_slot, expert_of_tile, T,
    E: tl.constexpr, K: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, ROW_TILE: tl.constexpr,
):  # fmt: skip
    """Some tokens' gradients times some experts' biases, of which each slot takes its own. H is a multiple of 64."""
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    experts, depth = tl.program_id(1) * EXPERTS + tl.arange(0, EXPERTS)[None, :], tl.arange(0, 64)
    terms = tl.zeros((ROWS, EXPERTS), tl.float32)
    for col in range(0, H, 64):
        grads = tl.load(d_out + tokens.to(tl.int64)[:, None] * H + col + depth, mask=(tokens < T)[:, None], other=0.0)
        biases = tl.load(down_bias + experts * H + col + depth[:, None], mask=experts < E, other=0.0)
        if grads.dtype != biases.dtype:
            grads, biases = grads.to(tl.float32), biases.to(tl.float32)
        terms = multiply_add(grads, biases, terms)
    for choice in tl.static_range(K):
        row = tl.load(row_of_slot + tokens * K + choice, mask=tokens < T, other=-1)
        expert = tl.load(expert_of_tile + row // ROW_TILE, mask=row >= 0, other=-1)
        term = tl.sum(tl.where(experts == expert[:, None], terms, 0.0), 1)
        tl.store(out + row, term, mask=(row >= 0) & (expert // EXPERTS == tl.program_id(1)))


def bias_term(out: Tensor, d_out: Tensor, down_bias: Tensor, order: Order, k: int) -> None:
    """Write to fp32 `out` [rows] what the down projection's bias adds to the gradient of each real row's score."""
    tokens, (experts, hidden) = order.row_of_slot.numel() // k, down_bias.shape
    rows, at_once = 32, 32 if experts <= 32 else 128
    launch(
        _bias_term_kernel, (ceil_div(tokens, rows), ceil_div(experts, at_once)),
        out, d_out, down_bias, order.row_of_slot, order.expert_of_tile, tokens,
        experts, k, hidden, rows, at_once, ROW_TILE, num_stages=4,
    )  # fmt: skip


def activation_backward(
    g: Tensor, z: Tensor, scores: Tensor, d_scores: Tensor, d_out: Tensor, down_bias: Tensor | None, order: Order,
    *, interleaved: bool, activation: Activation, keep_activation: bool,
) -> Tensor:  # fmt: skip
    """From g [rows, I], the unweighted gradient of the activation, and z [2, rows, I], give dz [rows, 2I].

    Experts without a gate have z [1, rows, I] and dz [rows, I].

    dz has the column order of the weights. Each routed slot of `d_scores` is filled in. With `keep_activation`,
    g is overwritten by score * activation, from which the down projection's gradient follows; in fp16, by the
    activation alone.
    """
    parts, height, width = z.shape
    dz = g.new_empty((height, parts * width))
    gpu = gpu_of(g)
    elements = 4096 if gpu.interpreted else 1024  # the interpreter's cost is per program, and padding rows count too
    tile = row_pieces(width, elements=2**15 if coarse(gpu, d_out.shape[1], width) else elements, widest=256)
    rows = min(tile.rows, ROW_TILE)
    launch(
        _backward_kernel, (height // rows,),
        g, z, dz, scores, d_scores, d_out, down_bias, order.slot_of_row, order.expert_of_tile, order.first_row,
        height, order.counts.numel(), scores.shape[1], d_out.shape[1], width,
        parts == 2, interleaved, keep_activation, *constants(activation),
        rows, tile.cols, ROW_TILE, num_warps=tile.warps,
    )  # fmt: skip
    return dz
