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
from moepatch.ops.saving import needs_backward
from moepatch.patching.site import Site

_PAIRS = RopeStyle(adjacent=True, stay_adjacent=True, keep_dtype=True)
_PAIRS_HALF_TABLES = _PAIRS._replace(half_tables=True)


def whole(style: RopeStyle) -> Forward:
    """For code that rotates every channel of q and k."""

    def forward(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
        return _rotate_both(site, q, k, cos, sin, rest[-1], style)

    return forward


def whole_by_position(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, ids: Tensor, heads_axis: int) -> Any:
    return _rotate_both(site, q, k, cos[ids], sin[ids], heads_axis, RopeStyle())


def one_tensor(site: Site, x: Tensor, cos: Tensor, sin: Tensor, heads_axis: int) -> Any:
    return _rotate_all(site, x, None, cos, sin, heads_axis, RopeStyle())


def partial(site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    if k is None and needs_backward(cos, sin):
        rotated = _rotate(site, q, None, cos.detach(), sin.detach(), rest[-1], RopeStyle())
        return None if rotated is None else _TableGradients.apply(rotated, q, cos, sin, rest[-1], site.target)
    return _rotate(site, q, k, cos, sin, rest[-1], RopeStyle())


def trailing(style: RopeStyle) -> Forward:
    """For code that rotates the last channels of one tensor."""
    style = style._replace(trailing=True)

    def forward(site: Site, x: Tensor, cos: Tensor, sin: Tensor, heads_axis: int) -> Any:
        return _rotate(site, x, None, cos, sin, heads_axis, style)

    return forward


def adjacent_first_half(site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    style = RopeStyle(half_tables=True, adjacent=True)
    rotated = _rotate_all(site, q, k, _first_half(cos), _first_half(sin), rest[-1], style)
    return (rotated, None) if k is None and rotated is not None else rotated


def learnt_frequencies(site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_axis: int) -> Any:
    """Mistral Large 4 trains its frequencies by design, so that is no cause for a warning. Frozen, they are fused."""
    if needs_backward(cos, sin):
        return ops.decline(site, "the model trains its frequencies, so cos and sin need a gradient", expected=True)
    return adjacent_first_half(site, q, k, cos, sin, heads_axis)


def pairs(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    return _in_dtype_of_q(site, q, k, cos, sin, rest[-1], _PAIRS)


def pairs_first_half(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> Any:
    return _in_dtype_of_q(site, q, k, _first_half(cos), _first_half(sin), rest[-1], _PAIRS_HALF_TABLES)


def complex_pairs(heads_axis: int) -> Forward:
    """For code that takes each pair as a complex number, and multiplies it by `turns` [B, S, D/2]."""

    def forward(site: Site, q: Tensor, k: Tensor, turns: Tensor) -> Any:
        if not turns.is_complex():
            return ops.decline(site, "the table is not complex")
        cos, sin = turns.real.contiguous(), turns.imag.contiguous()
        return _rotate_both(site, q, k, cos, sin, heads_axis, _PAIRS_HALF_TABLES)

    return forward


def multimodal(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int], heads_axis: int) -> Any:
    return _rotate_both(site, q, k, _in_turns(cos, sections), _in_turns(sin, sections), heads_axis, RopeStyle())


def multimodal_partial(
    site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int], heads_axis: int
) -> Any:
    return _rotate(site, q, k, _in_turns(cos, sections), _in_turns(sin, sections), heads_axis, RopeStyle())


def vision(style: RopeStyle) -> Forward:
    """For towers that rotate every channel in fp32."""

    def forward(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        # As in stock, whose backward then reads these copies.
        return _in_tower(_rotate_both, site, q, k, cos.float(), sin.float(), style)

    return forward


def vision_partial(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if cos.ndim != 2:
        return ops.decline(site, "cos and sin are not [S, R]")
    return _in_tower(_rotate, site, q, k, cos, sin, RopeStyle())


def _first_half(table: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2]


def _in_turns(table: Tensor, sections: list[int]) -> Tensor:
    """The table has a leading axis for time, height and width, which take turns along the channels."""
    return torch.cat([piece[i % 3] for i, piece in enumerate(table.split(sections * 2, -1))], -1)


def _in_tower(rotate: Forward, site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> Any:
    """q and k are [S, heads, D] slices of one tensor; some towers add a batch axis."""
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    if q.ndim != 3:
        return rotate(site, q, k, cos, sin, 2, style)
    rotated = rotate(site, q[None], k[None], cos, sin, 2, style)
    return None if rotated is None else (rotated[0].squeeze(0), rotated[1].squeeze(0))


def _in_dtype_of_q(
    site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_axis: int, style: RopeStyle
) -> Any:
    if k is None or k.dtype == q.dtype:
        return _rotate_both(site, q, k, cos, sin, heads_axis, style)
    rotated = _rotate_both(site, q, k.float(), cos, sin, heads_axis, style)
    return None if rotated is None else (rotated[0], rotated[1].to(q.dtype))


def _rotate_both(site: Site, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_axis: int, style: RopeStyle) -> Any:
    return None if k is None else _rotate_all(site, q, k, cos, sin, heads_axis, style)  # the original raises


def _rotate_all(
    site: Site, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_axis: int, style: RopeStyle
) -> Any:
    """Where the original rotates every channel, narrower tables are an error of its own or a broadcast."""
    if cos.shape[-1] * (2 if style.half_tables else 1) != q.shape[-1]:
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


_plain, _plain_in_dtype = whole(RopeStyle()), whole(RopeStyle(keep_dtype=True))
AFTER_NORM: dict[Forward, RopeStyle] = {
    _plain: RopeStyle(),
    _plain_in_dtype: RopeStyle(keep_dtype=True),
    partial: RopeStyle(),
}
"""The forwards that `ops.norm_rope` can take over. All but `partial` rotate every channel."""

KNOWN: dict[Forward, str] = {
    _plain: "5f5cfee307 201465894f",
    _plain_in_dtype: "5d45b1f928 0143442c17",
    whole(RopeStyle(half_tables=True)): "69620a9380 0e398875a2",
    whole(RopeStyle(adjacent=True)): "6c4e6804b0",
    whole(RopeStyle(half_tables=True, adjacent=True, stay_adjacent=True)): "9751e685e2 2237bda2d8",
    whole_by_position: "1eb13c34eb",
    one_tensor: "4aa4d131b0 455b946cb2",
    partial: "c5107f356a 0d8d52a9df 354ce36cec 2f9e06eb3f",
    trailing(_PAIRS): "615e501c5e",
    trailing(_PAIRS_HALF_TABLES): "74c5b342a8",
    adjacent_first_half: "c9289a9ea0",
    learnt_frequencies: "ba885164cf",
    pairs: "c826fd47dd a0c9dd3a78",
    pairs_first_half: "f494f03ae4 935c4fae68",
    complex_pairs(heads_axis=1): "ca3b927e47",
    complex_pairs(heads_axis=2): "6beceba06f",
    multimodal: "2270cfa1cc",
    multimodal_partial: "5b2972796b",
    vision(RopeStyle(keep_dtype=True)): "b48592d684",
    vision(_PAIRS): "b83780c0f5",
    vision_partial: "abc567c998 7df69a8eb7",
}
