"""Lay the T x K slots out as rows sorted by expert. The groups of `npu_grouped_matmul` must cover every row.

`scatter_local` is for a layer that has all its experts, and is the permute operator alone. An idle expert's group is
empty. torch_npu's page does not say what its weight gradient is then; CANN's published kernel writes zeros.

`scatter` is for slots that may be remote, and for fewer than two rows. Without a host sync it must always pay for:

- Filler tokens, all zeros, which give every expert at least one row.
- Slots without an expert, which sort to the end and join the last group. Their rows are zeroed going in and coming out.

With E=3, K=2 and ids [[2, 0], [3, 0]], the fillers' ids are [[0, 1], [2, 0]]:

    row       0  1  2  3  4  5  6  7
    id        0  0  0  0  1  2  2  3
    ends                  4  5        8
    remote                         x
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from moepatch.npu.calls import guarded
from moepatch.ops.saving import saving_is_hooked


class Slots(NamedTuple):
    row_of_slot: Tensor
    """int32 [M], for the M slots of the tokens and the fillers."""
    ends: Tensor
    """int64 [E]: where each expert's rows end."""
    remote: Tensor | None
    """bool [M, 1]: the rows without an expert. `None` from `scatter_local`, which has no fillers either."""
    scores: Tensor
    """[T + fillers, K], zero for fillers and for slots without an expert."""
    tokens: int


def filler_tokens(experts: int, choices: int) -> int:
    """At least two: the grouped matmul tells a transposed operand by its strides, which a single row hides."""
    return max(2, -(-experts // choices))


def scatter_local(x: Tensor, ids: Tensor, scores: Tensor, experts: int) -> tuple[Tensor, Slots]:
    """As `scatter`. A slot without an expert, should there be one, runs on the nearest with a score of zero."""
    keys = ids.clamp(0, experts - 1)
    scores, keys = scores.masked_fill(keys != ids, 0).contiguous(), keys.int().contiguous()
    # torch_npu 2.8 saves the tokens for their shape. Under hooks, autograd lets the caller overwrite them all the same.
    with nullcontext() if saving_is_hooked() else saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        rows, row_of_slot = torch.ops.npu.npu_moe_token_permute(x.contiguous(), keys)
    return guarded(rows), Slots(row_of_slot, _ends(keys, experts), None, scores, len(x))


def scatter(x: Tensor, ids: Tensor, scores: Tensor, experts: int) -> tuple[Tensor, Slots]:
    """x [T, H] -> rows [M, H], and what `combine` needs to undo that."""
    tokens, choices = ids.shape
    fillers = filler_tokens(experts, choices)
    outside = (ids < 0) | (ids >= experts)
    filler_ids = torch.arange(fillers * choices, dtype=torch.int32, device=x.device).view(fillers, choices) % experts
    keys = torch.cat([ids.masked_fill(outside, experts).int(), filler_ids])
    rows, row_of_slot = torch.ops.npu.npu_moe_token_permute(_append_zeros(x, fillers), keys)

    bounds = _ends(keys, experts + 1)
    ends = torch.cat([bounds[: experts - 1], bounds[experts:]])
    remote = torch.arange(len(rows), device=x.device)[:, None] >= bounds[experts - 1 : experts]
    scores = _append_zeros(scores.masked_fill(outside, 0), fillers)
    return guarded(rows).masked_fill(remote, 0), Slots(row_of_slot, ends, remote, scores, tokens)


def combine(rows: Tensor, slots: Slots) -> Tensor:
    """rows [M, H] -> [T, H], each token's rows summed by score."""
    if rows.dtype == torch.float16 and slots.scores.dtype == torch.float32:
        rows = rows.float()  # the operator takes one dtype, and small scores lie outside fp16's range
    scores = slots.scores.to(rows.dtype)
    if slots.remote is None:
        return guarded(torch.ops.npu.npu_moe_token_unpermute(rows, slots.row_of_slot, scores))
    out = torch.ops.npu.npu_moe_token_unpermute(rows.masked_fill(slots.remote, 0), slots.row_of_slot, scores)
    return guarded(out)[: slots.tokens]


def _ends(keys: Tensor, groups: int) -> Tensor:
    """bincount would read its input back to the host. fp32 counts exactly up to 2^24, which is past the slot limit."""
    return torch.histc(keys.float() + 0.5, bins=groups, min=0, max=groups).long().cumsum(0)


def _append_zeros(tensor: Tensor, rows: int) -> Tensor:
    return F.pad(tensor, (0, 0, 0, rows)).contiguous()
