"""The experts of one MoE layer: each token through its K chosen gated MLPs, summed by routing score."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.ops.dispatch import Op, decline, run
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.site import Site

_MISSHAPEN = "the expert weights do not have the shapes of their layout (partitioned or packed?)"


class Clamp(NamedTuple):
    """The gpt-oss activation: gate capped at `limit`, up clamped to it, (up + 1) * gate * sigmoid(alpha * gate)."""

    alpha: float
    limit: float


class ExpertWeights(NamedTuple):
    """A layer's expert parameters, exactly as the model stores them."""

    gate_up: Tensor
    """[E, 2I, H], or [E, H, 2I] when transposed."""
    down: Tensor
    """[E, H, I], or [E, I, H] when transposed."""
    gate_up_bias: Tensor | None = None
    """[E, 2I]"""
    down_bias: Tensor | None = None
    """[E, H]"""
    transposed: bool = False
    interleaved: bool = False
    """The 2I axis runs gate, up, gate, up. Otherwise it holds the gate half and then the up half."""
    clamp: Clamp | None = None
    """The activation. `None` is SwiGLU."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.gate_up, self.down, self.gate_up_bias, self.down_bias


class LowRank(NamedTuple):
    """A LoRA adapter of one projection: expert e adds `scale * (x @ a[e].T) @ b[e]` to it, for any layout.

    The factors may have any strides, and any float dtype: they are cast to that of the products.
    """

    a: Tensor
    """[E, rank, inputs]"""
    b: Tensor
    """[E, rank, outputs], with the outputs in the order of the weight's."""
    scale: float


class Adapters(NamedTuple):
    gate_up: LowRank | None = None
    down: LowRank | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple([factor for adapter in self if adapter is not None for factor in (adapter.a, adapter.b)])


NO_ADAPTERS = Adapters()


def experts(
    site: Site, x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters = NO_ADAPTERS
) -> Tensor | None:
    """x [T, H], ids [T, K], scores [T, K] -> [T, H] in the dtype of x.

    A slot whose id lies outside [0, E), as expert parallelism marks remote ones, adds nothing and has no gradient.
    An expert without tokens gets a zero gradient. Under autocast the products run in the autocast dtype.
    """
    if weights.clamp is not None:
        alpha, limit = as_float(weights.clamp.alpha), as_float(weights.clamp.limit)
        if alpha is None or limit is None:
            return decline(site, not_a_number("the activation's alpha or limit"))
        weights = weights._replace(clamp=Clamp(alpha, limit))
    return run(_OP, site, (x, scores, *weights.tensors, *adapters.tensors), x, ids, scores, weights, adapters)


def listed_experts(
    site: Site, x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters = NO_ADAPTERS
) -> Tensor | None:
    """`experts` for SwiGLU experts kept apart: `matrices` runs gate [I, H], up [I, H], down [H, I] for each in turn."""
    return run(_LISTED, site, (x, scores, *matrices, *adapters.tensors), x, ids, scores, matrices, adapters)


def stack(matrices: list[Tensor], *, down: bool) -> Tensor:
    """A list's down matrices as [E, H, I], or its gate and up matrices as [E, 2I, H]."""
    chosen = [matrix for i, matrix in enumerate(matrices) if (i % 3 == 2) == down]
    return torch.cat(chosen).view(len(matrices) // 3, -1, chosen[0].shape[1])


def listed_reference(
    x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters = NO_ADAPTERS
) -> Tensor:
    return reference(x, ids, scores, ExpertWeights(stack(matrices, down=False), stack(matrices, down=True)), adapters)


def reference(
    x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters = NO_ADAPTERS
) -> Tensor:
    gate_up, down = (w.mT if weights.transposed else w for w in (weights.gate_up, weights.down))
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for e, (w1, w2) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, slot = torch.where(ids == e)
        z = _project(x[token], e, w1, weights.gate_up_bias, adapters.gate_up)
        gate, up = (z[:, 0::2], z[:, 1::2]) if weights.interleaved else z.chunk(2, dim=1)
        y = _project(_activate(gate, up, weights.clamp), e, w2, weights.down_bias, adapters.down)
        out.index_add_(0, token, y.to(out.dtype) * scores[token, slot, None])
    return out.to(x.dtype)


def reference_in(dtype: torch.dtype, x: Tensor, *arguments: Any) -> Tensor:
    """`reference` with its products in `dtype`, as they were in a forward that ran under autocast."""
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        return reference(x, *arguments)


def _project(x: Tensor, e: int, matrix: Tensor, bias: Tensor | None, adapter: LowRank | None) -> Tensor:
    y = F.linear(x, matrix)
    if adapter is not None:
        y = y + (F.linear(x, adapter.a[e].to(x.dtype)) * adapter.scale) @ adapter.b[e].to(y.dtype)
    return y if bias is None else y + bias[e]  # as in stock, an fp32 bias lifts the activation out of autocast


def _activate(gate: Tensor, up: Tensor, clamp: Clamp | None) -> Tensor:
    if clamp is None:
        return F.silu(gate) * up
    gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * clamp.alpha))


def _why_invalid(x: Tensor, ids: Tensor, scores: Tensor, weights: ExpertWeights, adapters: Adapters) -> str | None:
    if reason := _why_call_invalid(x, ids, scores, [weights.gate_up, weights.down]):
        return reason
    if not _fits(weights, x.shape[1]):
        return _MISSHAPEN
    width = weights.down.shape[1 if weights.transposed else 2]
    return _why_adapters_invalid(adapters, weights.down.shape[0], x.shape[1], width)


def _why_list_invalid(x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor], adapters: Adapters) -> str | None:
    if reason := _why_call_invalid(x, ids, scores, matrices):
        return reason
    width, hidden = matrices[0].shape[0], x.shape[1]
    shapes = [(width, hidden), (width, hidden), (hidden, width)] * (len(matrices) // 3)
    if not width or [matrix.shape for matrix in matrices] != shapes:
        return _MISSHAPEN
    return _why_adapters_invalid(adapters, len(matrices) // 3, hidden, width)


def _why_adapters_invalid(adapters: Adapters, count: int, hidden: int, width: int) -> str | None:
    for adapter, inputs, outputs in ((adapters.gate_up, hidden, 2 * width), (adapters.down, width, hidden)):
        if adapter is not None:
            rank = adapter.a.shape[1] if adapter.a.ndim == 3 else 0
            if not rank or adapter.a.shape != (count, rank, inputs) or adapter.b.shape != (count, rank, outputs):
                return "an adapter's factors do not have the shapes of its experts (partitioned?)"
    return None


def _why_call_invalid(x: Tensor, ids: Tensor, scores: Tensor, matrices: list[Tensor]) -> str | None:
    if type(ids) is not Tensor or ids.dtype not in (torch.int64, torch.int32) or ids.device != x.device:
        return "the expert ids are not a plain int32 or int64 tensor on the input's device"
    if x.ndim != 2 or ids.ndim != 2 or ids.shape != scores.shape or ids.shape[0] != x.shape[0] or not ids.shape[1]:
        return "the input, ids and scores are not [T, H], [T, K] and [T, K]"
    if not torch.is_autocast_enabled(x.device.type):
        for matrix in matrices:
            if matrix.dtype != x.dtype:
                return f"the input is {x.dtype} and the weights are {matrix.dtype}, without autocast"
    return None


def _fits(weights: ExpertWeights, hidden: int) -> bool:
    if weights.down.ndim != 3 or not weights.down.numel():
        return False
    count, width = weights.down.shape[0], weights.down.shape[1 if weights.transposed else 2]
    if weights.transposed:
        gate_up, down = (count, hidden, 2 * width), (count, width, hidden)
    else:
        gate_up, down = (count, 2 * width, hidden), (count, hidden, width)
    return (
        weights.gate_up.shape == gate_up
        and weights.down.shape == down
        and (weights.gate_up_bias is None or weights.gate_up_bias.shape == (count, 2 * width))
        and (weights.down_bias is None or weights.down_bias.shape == (count, hidden))
    )


_OP = Op("experts", reference, _why_invalid)
_LISTED = Op("listed_experts", listed_reference, _why_list_invalid)
