"""One sweep over the tokens in chunks: cuBLAS makes a chunk's logits, and a kernel turns them into their gradient."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.device import gpu_of
from moepatch.cuda.launch import ceil_div, launch
from moepatch.cuda.opaque import count, opaque
from moepatch.cuda.tiles import head_chunk, vocabulary_tile


@triton.jit
def _capped(logits, cap):
    """In fp32, and under the soft cap if there is one."""
    logits = logits.to(tl.float32)
    if cap is not None:
        x = logits * (1 / cap)
        squared = x * x
        # tanh(x) is 2 sigmoid(2x) - 1. Near zero that difference cancels, and the Taylor series is exact in fp32.
        series = x * (1 + squared * (-1 / 3 + squared * (2 / 15 - squared * (17 / 315))))
        logits = cap * tl.where(squared < 1 / 64, series, 2 * tl.sigmoid(2 * x) - 1)
    return logits


@triton.jit
def _load_logits(row, cols, cap, V: tl.constexpr, STRIDE: tl.constexpr):
    """A row's logits at `cols`, capped and in fp32, and minus infinity past V.

    The load is masked by STRIDE, a multiple of 64. A mask by an odd V would stop Triton from vectorising it.
    """
    return tl.where(cols < V, _capped(tl.load(row + cols, mask=cols < STRIDE), cap), -float("inf"))


@triton.jit(do_not_specialize=["first"])
def _softmax_kernel(
    logits, ids, log_probs, entropies, d_log_probs, d_entropies, first, scale, cap,
    V: tl.constexpr, STRIDE: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """One program for each row of a chunk. Given `d_log_probs`, it overwrites the row's logits with their gradient.

    logits                      [chunk, STRIDE], of which V columns are in use; row 0 belongs to token `first`
    ids                         [T], the labels; one outside [0, V) gets a log-prob of NaN
    log_probs, entropies        fp32 [T], written; `entropies` may be `None`
    d_log_probs, d_entropies    [T], their upstream gradients, or `None`
    scale                       1 / temperature
    cap                         the soft cap, which makes each logit cap * tanh(logit / cap); or `None`
    """
    row, token = logits + tl.program_id(0).to(tl.int64) * STRIDE, first + tl.program_id(0)
    label = tl.load(ids + token)
    valid = (label >= 0) & (label < V)
    label = tl.where(valid, label, -1).to(tl.int32)

    # An online softmax. `top` is the largest logit so far. With z = (logit - top) * scale, `total` is the sum of e^z,
    # and `moment` is the sum of z e^z, for the entropy. When `top` rises, every earlier z changes by `shift`.
    top, total, moment = _capped(tl.load(row), cap), 0.0, 0.0
    for col in range(0, V, COLS):
        cols = col + tl.arange(0, COLS)
        z = _load_logits(row, cols, cap, V, STRIDE)
        new_top = tl.maximum(top, tl.max(z))
        z, shift = (z - new_top) * scale, (top - new_top) * scale
        powers, rescale = tl.exp(z), tl.exp(shift)
        if entropies is not None:
            moment = (moment + total * shift) * rescale + tl.sum(tl.where(cols < V, z, 0.0) * powers)
        top, total = new_top, total * rescale + tl.sum(powers)
    # `top` and `log_total` are subtracted in turn. In their sum, a large `top` would round `log_total` away.
    log_total = tl.log(total)
    label_logit = _capped(tl.load(row + label, mask=valid, other=float("nan")), cap)
    tl.store(log_probs + token, (label_logit - top) * scale - log_total)
    entropy = log_total - moment / total
    if entropies is not None:
        tl.store(entropies + token, entropy)

    if d_log_probs is not None:
        tl.debug_barrier()  # Every thread must have read the label's logit before it is overwritten.
        d_log_prob = tl.load(d_log_probs + token) * scale
        for step in range(tl.cdiv(V, COLS)):
            # Backwards, since the end of the row is the likeliest to be in the cache still.
            cols = (tl.cdiv(V, COLS) - 1 - step) * COLS + tl.arange(0, COLS)
            values = _load_logits(row, cols, cap, V, STRIDE)
            log_p = (values - top) * scale - log_total
            p = tl.exp(log_p)
            grad = d_log_prob * (tl.where(cols == label, 1.0, 0.0) - p)
            if d_entropies is not None:
                grad -= tl.load(d_entropies + token) * scale * p * (log_p + entropy)
            if cap is not None:
                tanh = tl.where(cols < V, values, 0.0) * (1 / cap)
                grad *= 1 - tanh * tanh
            tl.store(row + cols, grad, mask=cols < STRIDE)


def _empty_results(
    x: Tensor, weight: Tensor, ids: Tensor, d_log_probs: Tensor | None, d_entropies: Tensor | None,
    temperature: float, cap: float | None, want_entropy: bool, want_input: bool, want_weight: bool, target: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    def empty(shape: torch.Size, wanted: bool) -> Tensor:
        return x.new_empty(shape if wanted else 0, dtype=torch.float32)

    tokens = ids.shape
    return (
        empty(tokens, True),
        empty(tokens, want_entropy),
        empty(x.shape, want_input),
        empty(weight.shape, want_weight),
    )


@opaque("head_sweep", _empty_results)
def sweep(
    x: Tensor, weight: Tensor, ids: Tensor, d_log_probs: Tensor | None, d_entropies: Tensor | None,
    temperature: float, cap: float | None, want_entropy: bool, want_input: bool, want_weight: bool, target: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Log-probs and entropies; and, under the given upstream gradients, those of x [T, H] and of the weight [V, H].

    `ids` and the upstream gradients are [T]. All four results are fp32, and empty unless wanted. Unless `target` is
    empty, `status()` counts the call for the patch of that name.
    """
    if target:
        count(target)
    results = _empty_results(
        x, weight, ids, None, None, temperature, cap, want_entropy, want_input, want_weight, target
    )
    log_probs, entropies, dx, d_weight = results
    (tokens, vocabulary), weight = (len(x), len(weight)), weight.to(x.dtype)
    stride, tile = ceil_div(vocabulary, 64) * 64, vocabulary_tile(gpu_of(x), vocabulary)
    chunk = head_chunk(tokens, stride * x.dtype.itemsize)
    buffer = x.new_empty((min(chunk, tokens), stride))
    ids, upstream = (
        ids.contiguous(),
        [grad if grad is None else grad.contiguous() for grad in (d_log_probs, d_entropies)],
    )
    for first in range(0, tokens, chunk):
        rows = x[first : first + chunk]
        logits = torch.mm(rows, weight.T, out=buffer[: len(rows), :vocabulary])
        launch(
            _softmax_kernel, (len(rows),), buffer, ids, log_probs, entropies if want_entropy else None, *upstream,
            first, 1 / temperature, cap, vocabulary, stride, tile.cols, num_warps=tile.warps,
        )  # fmt: skip
        if want_input:
            _multiply_into(dx[first : first + chunk], logits, weight, add=False)
        if want_weight:
            _multiply_into(d_weight, logits.T, rows, add=first > 0)
    if not tokens:
        d_weight.zero_()
    return results


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """`out` is fp32, and the product reaches it without being rounded to the operands' dtype."""
    if left.dtype == torch.float32 or not left.is_cuda:
        torch.addmm(out, left.float(), right.float(), beta=add, out=out)
    elif add:
        torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    else:
        torch.mm(left, right, out_dtype=torch.float32, out=out)
