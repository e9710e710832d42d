"""The head's two autograd functions. Both run `sweep`, and neither keeps logits for the backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch.cuda.head.scale import scaled
from moepatch.cuda.head.sweep import sweep
from moepatch.ops.backward import incoming, may_go_without, needs_definition
from moepatch.ops.cross_entropy import keeps_ignored, labelled
from moepatch.ops.dispatch import product_dtype
from moepatch.ops.log_probs import backward_with_all_logits, head_input, per_token
from moepatch.ops.saving import needs_backward


class _LogProbs(torch.autograd.Function):
    """Log-probs and entropies [T], from x [T, H], the weight [V, H] and the labels `ids` [T].

    The upstream gradient of each token is not known in the forward, so the backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ids: Tensor, temperature: float, want_entropy: bool, cap: float | None,
        target: str,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.save_for_backward(x, weight, ids)
        ctx.temperature, ctx.want_entropy, ctx.cap, ctx.target = temperature, want_entropy, cap, target
        log_probs, entropies, _, _ = sweep(
            x, weight, ids, None, None, temperature, cap, want_entropy, False, False, target
        )
        if not want_entropy:
            may_go_without(ctx)
        return log_probs, entropies

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropies: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_log_probs is None:
            return (None,) * 7
        upstream = incoming(d_log_probs), incoming(d_entropies) if ctx.want_entropy else None
        x, weight, ids = ctx.saved_tensors
        if needs_definition(ctx.target, *upstream):
            return *backward_with_all_logits(ctx, x, weight, ids, *upstream), None, None, None, None, None
        want_x, want_weight = ctx.needs_input_grad[:2]
        _, _, dx, d_weight = sweep(
            x, weight, ids, *upstream, ctx.temperature, ctx.cap, ctx.want_entropy, want_x, want_weight, ""
        )
        grads = dx.to(x.dtype) if want_x else None, d_weight.to(weight.dtype) if want_weight else None
        return *grads, None, None, None, None, None


class _SummedLoss(torch.autograd.Function):
    """The cross-entropy, summed over the tokens that are not `ignored` [T].

    Every token gets the same upstream gradient. So the forward computes the gradients of x and of the weight while it
    has the logits, and the backward only scales them. That takes three matrix products, where `_LogProbs` takes four.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ids: Tensor, ignored: Tensor, temperature: float, cap: float | None,
        target: str,
    ) -> Tensor:  # fmt: skip
        want_x, want_weight = ctx.needs_input_grad[:2]
        upstream = ignored.float() - 1  # The loss's gradient by each log-prob: -1, or 0 if the token is ignored.
        log_probs, _, *grads = sweep(
            x, weight, ids, upstream, None, temperature, cap, False, want_x, want_weight, target
        )
        # The last four are for a backward that must run in plain PyTorch, as under `create_graph`.
        ctx.save_for_backward(*grads, x, weight, ids, upstream)
        ctx.temperature, ctx.cap, ctx.target = temperature, cap, target
        may_go_without(ctx)
        return -log_probs.masked_fill(ignored, 0).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Any) -> tuple[Tensor | None, ...]:
        if d_loss is None:
            return (None,) * 7
        d_loss = incoming(d_loss)
        dx, d_weight, x, weight, ids, upstream = ctx.saved_tensors
        if needs_definition(ctx.target, d_loss):
            return *backward_with_all_logits(ctx, x, weight, ids, upstream * d_loss, None), *[None] * 5
        parts = zip((dx, d_weight), (x.dtype, weight.dtype), ctx.needs_input_grad[:2], strict=True)
        grads = [scaled(grad, d_loss, dtype) if want else None for grad, dtype, want in parts]
        return *grads, None, None, None, None, None


def token_log_probs(
    target: str, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int, entropy: bool,
    cap: float | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    def compute(*args: Any) -> tuple[Tensor, Tensor]:
        return _LogProbs.apply(*args, target)

    return per_token(compute, hidden, weight, labels, temperature, ignore_index, entropy, cap)


def cross_entropy(
    target: str, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, ignore_index: int,
    cap: float | None = None,
) -> Tensor:  # fmt: skip
    x, ids = labelled(hidden, labels, len(weight), ignore_index)
    # In fp16 the logits' gradient would underflow if it were made before the loss scale is known.
    if product_dtype(x) == torch.float16 or not needs_backward(x, weight):
        return -token_log_probs(target, x, weight, ids, temperature, ignore_index, False, cap)[0].sum()
    ignored = ids == ignore_index
    x = head_input(x, ignored) if keeps_ignored(ids) else x.to(product_dtype(x))
    return _SummedLoss.apply(x, weight, ids, ignored, float(temperature), cap, target)
