"""The module-level RoPE functions.

In the text functions `unsqueeze_dim` always comes last; transformers 4 has an unused `position_ids` before it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf.forwards import Forward
from moepatch.ops import RopeStyle
from moepatch.ops.backward import incoming, needs_definition, through_definition
from moepatch.patching.site import Site


def whole(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    return _rotate_all(site, q, k, cos, sin, rest[-1], RopeStyle())


def partial(site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    if k is None and torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        rotated = _rotate(site, q, None, cos.detach(), sin.detach(), rest[-1], RopeStyle())
        return None if rotated is None else _TableGradients.apply(rotated, q, cos, sin, rest[-1], site.target)
    return _rotate(site, q, k, cos, sin, rest[-1], RopeStyle())


def half_tables(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    return _rotate_all(site, q, k, cos, sin, rest[-1], RopeStyle(half_tables=True))


def adjacent(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    return _rotate_all(site, q, k, cos, sin, rest[-1], RopeStyle(adjacent=True))


def adjacent_first_half(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    half = cos.shape[-1] // 2
    style = RopeStyle(half_tables=True, adjacent=True)
    return _rotate_all(site, q, k, cos[..., :half], sin[..., :half], rest[-1], style)


def multimodal(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int], heads_axis: int) -> Any:
    """The tables have a leading axis for time, height and width, which take turns along the channels."""
    cos, sin = (
        torch.cat([piece[i % 3] for i, piece in enumerate(table.split(sections * 2, -1))], -1) for table in (cos, sin)
    )
    return _rotate_all(site, q, k, cos, sin, heads_axis, RopeStyle())


def vision(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """q and k are [S, heads, D] slices of one tensor; some towers add a batch axis."""
    cos, sin = cos.float(), sin.float()  # as in stock, whose backward then reads these copies
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    if q.ndim != 3:
        return _rotate_all(site, q, k, cos, sin, 2, RopeStyle(keep_dtype=True))
    rotated = _rotate_all(site, q[None], k[None], cos, sin, 2, RopeStyle(keep_dtype=True))
    return None if rotated is None else (rotated[0].squeeze(0), rotated[1].squeeze(0))


def _rotate_all(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_axis: int, style: RopeStyle) -> Any:
    """Where the original rotates every channel, narrower tables are an error of its own or a broadcast."""
    if k is None or cos.shape[-1] * (2 if style.half_tables else 1) != q.shape[-1]:
        return ops.decline(site, "cos and sin do not cover the head size")
    return _rotate(site, q, k, cos, sin, heads_axis, style)


def _rotate(
    site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_axis: int, style: RopeStyle
) -> Any:
    if k is None and q.ndim == 3 and cos.ndim == sin.ndim == 2 and heads_axis in (1, -2):
        # [S, heads, D], from the first form of Qwen4's indexer.
        unbatched = _rotate(site, q[None], None, cos[None], sin[None], 2, style)
        return None if unbatched is None else unbatched.squeeze(0)
    if heads_axis not in (1, 2, -3, -2) or q.ndim != 4 or (k is not None and k.ndim != 4):
        return ops.decline(site, "q and k are neither [B, heads, S, D] nor [B, S, heads, D]")
    swap = heads_axis in (2, -2)
    if swap:
        q, k = q.transpose(1, 2), None if k is None else k.transpose(1, 2)
    rotated = ops.rope(site, q, k, cos, sin, style)
    if rotated is None:
        return None
    results = [x.transpose(1, 2) if swap else x for x in rotated if x is not None]
    return results[0] if k is None else tuple(results)


class _TableGradients(torch.autograd.Function):
    """Pass a rotated `x` through, and give cos and sin the gradients that the kernels do not compute.

    Qwen4's indexer cuts its tables out of one tensor with its keys, so they ask for a gradient in every step.
    """

    @staticmethod
    def forward(ctx: Any, rotated: Tensor, x: Tensor, cos: Tensor, sin: Tensor, heads_axis: int, target: str) -> Tensor:
        ctx.save_for_backward(x, cos, sin)
        ctx.heads_axis, ctx.target = heads_axis, target
        return rotated.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, (x, cos, sin), axis = incoming(grad), ctx.saved_tensors, ctx.heads_axis
        width = cos.shape[-1]

        def terms(x: Tensor) -> tuple[Tensor, Tensor]:
            """What cos and sin multiply."""
            first, second = x.narrow(-1, 0, width).chunk(2, -1)
            return x.narrow(-1, 0, width), torch.cat([-second, first], -1)

        def definition(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            by_cos, by_sin = terms(x)
            return torch.cat([by_cos * cos.unsqueeze(axis) + by_sin * sin.unsqueeze(axis), x[..., width:]], -1)

        if needs_definition(ctx.target, grad):  # the gradient of x depends on the tables, which `rotated` has cut off
            return None, *through_definition(definition, (x, cos, sin), ctx.needs_input_grad[1:4], [grad]), None, None
        d_cos, d_sin = ((grad[..., :width] * term).sum(axis).sum_to_size(cos.shape) for term in terms(x.float()))
        return grad, None, d_cos, d_sin, None, None


KNOWN: dict[Forward, str] = {
    vision: "b48592d684",
    whole: "5f5cfee307 201465894f",
    partial: "c5107f356a 0d8d52a9df 354ce36cec",
    half_tables: "69620a9380 0e398875a2",
    adjacent: "6c4e6804b0",
    adjacent_first_half: "c9289a9ea0",
    multimodal: "2270cfa1cc",
}
