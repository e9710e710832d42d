"""Each expert's rows times its own matrix, on `npu_grouped_matmul`, which has no derivative of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.ops import LowRank

_BY_ROWS, _BY_DEPTH = 0, 2
"""The axis of the left operand that the groups divide."""
_TILE = 16
"""One tile of the cube unit."""


def grouped_linear(rows: Tensor, ends: Tensor, weight: Sequence[Tensor], *, transposed: bool = False) -> Tensor:
    """rows [M, in] -> [M, out], multiplied in the dtype of the rows.

    `weight` holds one tensor [E, out, in], or [E, in, out] when `transposed`; or that tensor's pieces in order.
    """
    return _Product.apply(rows, ends, transposed, *weight)


def bias_by_row(bias: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
    """[E, out] -> [M, out]: each row's own expert's bias, in the wider of the two dtypes.

    The operator's own bias is not documented for stacked weights. As a second product, with ones, the bias also gets a
    gradient that is summed in fp32 and in a fixed order, which indexing would not give it.
    """
    ones = rows.new_ones(len(rows), _TILE, dtype=torch.promote_types(rows.dtype, bias.dtype))
    return _Product.apply(ones, ends, True, F.pad(bias[:, None], (0, 0, 0, _TILE - 1)))


def low_rank(rows: Tensor, ends: Tensor, adapter: LowRank) -> Tensor:
    """rows [M, in] -> [M, out]: what the adapter adds to their product, as two thin ones."""
    # Zeros fill the rank up to whole tiles. At rank 1 the strides could not tell the operator what is transposed.
    a, b = (F.pad(factor, (0, 0, 0, -factor.shape[1] % _TILE)) for factor in (adapter.a, adapter.b))
    return _Product.apply(_Product.apply(rows, ends, False, a) * adapter.scale, ends, True, b)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, transposed: bool, *pieces: Tensor) -> Tensor:
        want_rows, want_weight = ctx.needs_input_grad[0], any(ctx.needs_input_grad[3:])
        # The weights are saved as given, never a cast or a stack: ZeRO-3 and FSDP refill them before backward.
        ctx.save_for_backward(rows if want_weight else None, ends, *(pieces if want_rows else ()))
        ctx.transposed, ctx.piece_shape = transposed, pieces[0].shape
        weight = _assemble(pieces, len(ends), rows.dtype)
        return _multiply(rows, weight if transposed else weight.mT, ends, _BY_ROWS)

    @staticmethod
    @torch.no_grad()  # a backward that is to be differentiated goes round it, by `calls.with_definition`
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, ends, *pieces = ctx.saved_tensors
        d_out, wanted = d_out.contiguous(), ctx.needs_input_grad[3:]
        d_rows = None
        if ctx.needs_input_grad[0]:
            weight = _assemble(pieces, len(ends), d_out.dtype)
            d_rows = _multiply(d_out, weight.mT if ctx.transposed else weight, ends, _BY_ROWS)
            del weight
        if not any(wanted):
            return d_rows, None, None, *[None] * len(wanted)
        # The order of the operands gives the gradient the parameter's own layout. The left one must stay a view.
        left, right = (rows, d_out) if ctx.transposed else (d_out, rows)
        d_pieces = _multiply(left.mT, right, ends, _BY_DEPTH).view(len(wanted), *ctx.piece_shape).unbind()
        return d_rows, None, None, *[grad if want else None for grad, want in zip(d_pieces, wanted, strict=True)]


def _assemble(pieces: Sequence[Tensor], experts: int, dtype: torch.dtype) -> Tensor:
    """A contiguous 3-D weight: the parameter's own memory if possible, else a copy that lives for one product."""
    whole = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
    return whole.to(dtype).contiguous().view(experts, -1, whole.shape[-1])


def _multiply(left: Tensor, right: Tensor, ends: Tensor, axis: int) -> Tensor:
    """Groups are given by their ends, because a list of counts may not have length one."""
    (result,) = torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=ends, group_list_type=0, group_type=axis, split_item=2
    )
    return result
