"""A router's choice of experts and their weights in one kernel, and the gradient in another.

A program holds whole rows. Each group of experts is padded to a power of two, so that a row reshapes into its groups:
with 2 groups of 3, the 8 columns hold the experts 0 1 2 - 3 4 5 -. A router without groups has one group of all.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moepatch.cuda.launch import ceil_div, launch, next_power_of_2
from moepatch.cuda.opaque import applied, count, opaque
from moepatch.cuda.tiles import whole_rows
from moepatch.ops.backward import incoming, may_go_without, needs_definition, through_definition
from moepatch.ops.router import Groups, RouterSpec, weights_of
from moepatch.ops.saving import needs_backward, private

TAKEN = tl.constexpr(-0x7FFFFFFF)
"""The rank of padding, and of what has been chosen already. It is below that of -inf."""
_ONE_GROUP = Groups(1, 1)


@triton.jit
def load_rows(matrix, tokens, experts, real, T, E: tl.constexpr):
    x = tl.load(matrix + tokens * E + experts, mask=(tokens < T) & real, other=0.0).to(tl.float32)
    return tl.where(real, x, -float("inf"))


@triton.jit
def _softmax(x):
    powers = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit
def rank_of(x):
    """Integers that sort like the floats, with NaN on top."""
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(x != x, 0x7FFFFFFF, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def _float_of(rank):
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _first_best(rank, places, AXIS: tl.constexpr):
    return tl.min(tl.where(rank == tl.max(rank, AXIS, keep_dims=True), places, 0x7FFFFFFF), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(rank, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr, WIDTH: tl.constexpr):
    """Which columns of `rank` [ROWS, COLS] lie in a group that is kept. A group takes `WIDTH` columns."""
    ROWS: tl.constexpr = rank.shape[0]
    COLS: tl.constexpr = rank.shape[1]
    members = tl.reshape(rank, (ROWS, COLS // WIDTH, WIDTH))
    group_rank = tl.max(members, 2)
    if BEST == 2:
        places = tl.arange(0, WIDTH)[None, None, :]
        second = tl.max(tl.where(places == _first_best(members, places, 2), TAKEN, members), 2)
        group_rank = rank_of(_float_of(group_rank) + _float_of(second))
    groups = tl.arange(0, COLS // WIDTH)[None, :]
    group_rank = tl.where(groups < GROUPS, group_rank, TAKEN)
    for _ in range(KEPT):
        group_rank = tl.where(groups == _first_best(group_rank, groups, 1), TAKEN, group_rank)
    return tl.reshape(tl.broadcast_to(group_rank[:, :, None], (ROWS, COLS // WIDTH, WIDTH)), (ROWS, COLS)) == TAKEN


@triton.jit
def _divisor(scores, is_token, EPS: tl.constexpr, MIN_SUM: tl.constexpr):
    total = tl.where(is_token, tl.sum(scores, 1, keep_dims=True) + EPS, 1.0)
    if MIN_SUM > 0:
        total = tl.where(total < MIN_SUM, MIN_SUM, total)
    return total


@triton.jit
def weigh(
    x, chosen, is_slot, is_token,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    """The weights of the columns `chosen` [ROWS, SLOTS] of `x` [ROWS, COLS]."""
    if SCORE != "softmax":
        weight = tl.gather(x, chosen, 1)
        if SCORE == "sigmoid":
            weight = tl.sigmoid(weight)
        if RENORMALIZE:
            weight /= _divisor(tl.where(is_slot, weight, 0.0), is_token, EPS, MIN_SUM)
    elif RENORMALIZE:
        weight = _softmax(tl.where(is_slot, tl.gather(x, chosen, 1), -float("inf")))
    else:
        weight = tl.gather(_softmax(x), chosen, 1)
    if SCALE != 1:
        weight *= SCALE
    return weight


@triton.jit(do_not_specialize=["T"])
def _forward_kernel(
    logits, bias, keys, weights, ids, T, E: tl.constexpr, K: tl.constexpr,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr, ZEROED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = E // GROUPS
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, slots = tl.arange(0, COLS)[None, :], tl.arange(0, SLOTS)[None, :]
    if GROUPS == 1:
        experts, real = columns, columns < E
    else:
        experts = columns // WIDTH * SIZE + columns % WIDTH
        real = (columns // WIDTH < GROUPS) & (columns % WIDTH < SIZE)
    x = load_rows(logits, tokens, experts, real, T, E)

    key = x
    if keys is not None:
        key = load_rows(keys, tokens, experts, real, T, E)
    elif bias is not None:
        key = x + tl.load(bias + experts, mask=real, other=0.0).to(tl.float32)
        if bias.dtype.element_ty == logits.dtype.element_ty:  # PyTorch adds two different dtypes in fp32
            key = key.to(logits.dtype.element_ty).to(tl.float32)
    rank = tl.where(real, rank_of(key), TAKEN)
    if GROUPS > 1:
        masked = rank_of(tl.full((1, 1), 0.0 if ZEROED else -float("inf"), tl.float32))
        rank = tl.where(real, tl.where(_in_best_groups(rank, GROUPS, KEPT, BEST, WIDTH), rank, masked), TAKEN)
    chosen = tl.zeros((ROWS, SLOTS), tl.int32)
    for slot in range(K):
        best = _first_best(rank, columns, 1)
        rank = tl.where(columns == best, TAKEN, rank)
        chosen = tl.where(slots == slot, best, chosen)

    weight = weigh(x, chosen, slots < K, tokens < T, SCORE, RENORMALIZE, EPS, MIN_SUM, SCALE)
    if GROUPS > 1:
        chosen = chosen // WIDTH * SIZE + chosen % WIDTH
    tl.store(weights + tokens * K + slots, weight, mask=(tokens < T) & (slots < K))
    tl.store(ids + tokens * K + slots, chosen, mask=(tokens < T) & (slots < K))


@triton.jit
def store_gradient(
    logits, ids, d_weights, d_logits, tokens, has_grad, T, E: tl.constexpr, K: tl.constexpr,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """The rows `tokens` [ROWS, 1] of `d_logits`. Outside `has_grad`, the weights' gradient counts as 0."""
    experts = tl.arange(0, COLS)[None, :]
    x = load_rows(logits, tokens, experts, experts < E, T, E)
    grad, chosen = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int1)
    for slot in range(K):
        here = experts == tl.load(ids + tokens * K + slot, mask=tokens < T, other=0)
        grad = tl.where(here, tl.load(d_weights + tokens * K + slot, mask=has_grad, other=0.0).to(tl.float32), grad)
        chosen |= here
    if SCALE != 1:
        grad *= SCALE

    if SCORE == "softmax":
        if RENORMALIZE:
            x = tl.where(chosen, x, -float("inf"))
        p = _softmax(x)
        d_x = p * (grad - tl.sum(grad * p, 1, keep_dims=True))
    else:
        score = x
        if SCORE == "sigmoid":
            score = tl.sigmoid(x)
        score = tl.where(chosen, score, 0.0)
        if RENORMALIZE:
            total = _divisor(score, tokens < T, EPS, MIN_SUM)
            through_sum = tl.sum(grad * (score / total), 1, keep_dims=True)
            if MIN_SUM > 0:  # a sum that was raised to the minimum is a constant
                through_sum = tl.where(_divisor(score, tokens < T, EPS, 0.0) < MIN_SUM, 0.0, through_sum)
            grad = (grad - through_sum) / total
        if SCORE == "sigmoid":
            grad *= score * (1 - score)
        d_x = tl.where(chosen, grad, 0.0)
    tl.store(d_logits + tokens * E + experts, d_x, mask=(tokens < T) & (experts < E))


@triton.jit(do_not_specialize=["T"])
def _backward_kernel(
    logits, ids, d_weights, d_logits, T, E: tl.constexpr, K: tl.constexpr,
    SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr, MIN_SUM: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    store_gradient(
        logits, ids, d_weights, d_logits, tokens, tokens < T, T, E, K,
        SCORE, RENORMALIZE, EPS, MIN_SUM, SCALE, ROWS, COLS,
    )  # fmt: skip


def _empty_result(logits: Tensor, dtype: torch.dtype, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], k)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


# An op takes only plain values, so the two launchers get the fields of `RouterSpec` and `Groups`, in their order.
@opaque("route_forward", _empty_result)
def _forward(
    logits: Tensor, dtype: torch.dtype,
    k: int, score: str, renormalize: bool, eps: float, min_sum: float, scale: float,
    groups: int, kept: int, best: int, zeroed: bool,
    bias: Tensor | None, keys: Tensor | None, target: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count(target)
    tokens, experts = logits.shape
    weights, ids = _empty_result(logits, dtype, k)
    width = next_power_of_2(experts // groups)
    tile = whole_rows(groups * width, 1024)
    launch(
        _forward_kernel, (ceil_div(tokens, tile.rows),), logits.contiguous(), bias, keys, weights, ids, tokens,
        experts, k, score, renormalize, eps, min_sum, scale, groups, kept, best, zeroed,
        tile.rows, tile.cols, width, next_power_of_2(k), num_warps=tile.warps,
    )  # fmt: skip
    return weights, ids


@opaque("route_backward", lambda logits, *_: logits.new_empty(logits.shape))
def _backward(
    logits: Tensor, ids: Tensor, d_weights: Tensor,
    k: int, score: str, renormalize: bool, eps: float, min_sum: float, scale: float,
) -> Tensor:  # fmt: skip
    tokens, experts = logits.shape
    d_logits = logits.new_empty(logits.shape)
    tile = whole_rows(experts, 1024)
    launch(
        _backward_kernel, (ceil_div(tokens, tile.rows),), logits.contiguous(), ids, d_weights.contiguous(), d_logits,
        tokens, experts, k, score, renormalize, eps, min_sum, scale, tile.rows, tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return d_logits


def _choose(
    logits: Tensor, spec: RouterSpec, dtype: torch.dtype, bias: Tensor | None, keys: Tensor | None, target: str
) -> tuple[Tensor, Tensor]:
    groups = _ONE_GROUP if spec.groups is None or spec.groups.kept == spec.groups.total else spec.groups
    return _forward(logits, dtype, *spec[:-1], *groups, bias, keys, target)


def gradient(target: str, logits: Tensor, ids: Tensor, d_weights: Tensor, spec: RouterSpec) -> Tensor | None:
    """That of the logits, for any choice of `ids`."""
    if needs_definition(target, d_weights):
        inputs = logits, ids, spec, d_weights.dtype
        return through_definition(weights_of, inputs, (True, False, False, False), [d_weights])[0]
    return _backward(logits, ids, d_weights, *spec[:-1])


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, spec: RouterSpec, dtype: torch.dtype, bias: Any, keys: Any, target: str
    ) -> tuple[Tensor, Tensor]:
        weights, ids = _choose(logits, spec, dtype, bias, keys, target)
        ctx.save_for_backward(logits, ids)
        ctx.mark_non_differentiable(ids)
        may_go_without(ctx)  # or autograd would launch a kernel to make zeros for the ids
        ctx.spec, ctx.target = spec, target
        return weights, ids

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_weights is None:
            return None, None, None, None, None, None
        logits, ids = ctx.saved_tensors
        return gradient(ctx.target, logits, ids, incoming(d_weights), ctx.spec), None, None, None, None, None


def route(
    target: str, logits: Tensor, spec: RouterSpec, dtype: torch.dtype, bias: Tensor | None, keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    # Detached, so that DDP finds a bias that is a parameter unused, as it does in stock.
    bias = None if bias is None else bias.detach().contiguous()
    keys = None if keys is None else keys.detach().contiguous()
    if not needs_backward(logits):
        return _choose(logits, spec, dtype, bias, keys, target)
    # Logits go on to hooks, which may write to them. Scores cannot be written to: stock's backward reads them too.
    return applied(_Route, logits if spec.score == "given" else private(logits), spec, dtype, bias, keys, target)
