"""Adapters on transformers 4's lists of experts: PEFT's `target_modules`, with one `lora.Linear` per projection."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch import ops
from moepatch.hf import lora
from moepatch.hf.lora import known
from moepatch.hf.lora.factors import why_factors_unusable
from moepatch.hf.lora.linear import TO_UNMERGE, Adapter, IsIntercepted, read_adapter
from moepatch.hf.recognise import is_replacement
from moepatch.ops import Factors
from moepatch.patching.changes import owner_of
from moepatch.patching.gates import Refusal
from moepatch.patching.site import site_of

SITE = site_of(f"{lora.MODULE}.{lora.LISTED}")

_TURNED_OFF = "an expert's projection has an adapter, and the lora group is turned off"
EXPECTED = (_TURNED_OFF, TO_UNMERGE)
"""The reasons that are the user's own choice, or that pass by themselves."""


class Permit:
    """The patch's change. It alters nothing: it sets the switch that the block's replacement reads."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def undo(self) -> bool:
        return True

    def displacer(self) -> str | None:
        forward = self._module.Linear.forward
        return None if is_replacement(forward) else owner_of(forward)


def is_wrapper(kind: type) -> bool:
    return (kind.__module__, kind.__name__) in ((lora.MODULE, "Linear"), (lora.BNB_MODULE, "Linear4bit"))


def why_class_must_run(kind: Any) -> str | None:
    return _unrecognised(kind.forward, kind.__module__, kind.__name__) or (None if SITE.enabled else _TURNED_OFF)


def read(wrapper: Any, state: dict[str, Any], is_intercepted: IsIntercepted) -> Factors | str | None:
    """What the wrapper adds to its Linear: one adapter, nothing, or the reason why it must be called."""
    if is_intercepted(wrapper, state):
        return "an adapter has a hook (mixed adapter_names, sharded, offloaded or partitioned by ZeRO-3?)"
    found = read_adapter(wrapper, state, is_intercepted)
    if not isinstance(found, Adapter):
        return found
    return found.factors if found.dropout is None else "an adapter has dropout"


def why_not_stackable(factors: list[Factors | None], x: Tensor) -> str | None:
    """Not part of `read`, which `status(model)` also calls."""
    for entry in factors:
        if entry is not None and (reason := why_factors_unusable(entry[0], entry[1], x)):
            return reason
    return None


def stack(factors: list[Factors | None]) -> tuple[ops.LowRank | None, ops.LowRank | None]:
    """The up and the down projection's adapters. `factors` runs gate, up, down for each expert in turn."""
    return _join(_stack(factors[0::3]), _stack(factors[1::3])), _stack(factors[2::3])


def _stack(factors: list[Factors | None]) -> ops.LowRank | None:
    """One projection of all experts. Zeros fill in for a lower rank, and for an expert without an adapter."""
    present = [entry for entry in factors if entry is not None]
    if not present:
        return None
    ranks, scales = [a.shape[0] for a, _, _ in present], [scale for _, _, scale in present]
    rank, one_scale = max(ranks), min(scales) == max(scales)
    if len(present) < len(factors) or min(ranks) < rank or not one_scale:
        a, b, scale = present[0]
        absent = Factors(a.new_zeros(rank, a.shape[1]), b.new_zeros(b.shape[0], rank), scale)
        present = [absent if entry is None else _widen(entry, rank, fold=not one_scale) for entry in factors]
    a, b = torch.stack([a for a, _, _ in present]), torch.stack([b for _, b, _ in present])
    return ops.LowRank(a, b.mT, float(scales[0]) if one_scale else 1.0)


def _widen(factors: Factors, rank: int, fold: bool) -> Factors:
    a, b, scale = factors
    if fold:
        b, scale = b.float() * scale, 1.0
    extra = rank - a.shape[0]
    return Factors(F.pad(a, (0, 0, 0, extra)), F.pad(b, (0, extra)), scale) if extra else Factors(a, b, scale)


def _join(gate: ops.LowRank | None, up: ops.LowRank | None) -> ops.LowRank | None:
    """One adapter for the joined projection: the ranks side by side, and a block-diagonal b."""
    halves = [(half, first) for half, first in ((gate, True), (up, False)) if half is not None]
    if not halves:
        return None
    one_scale = halves[0][0].scale == halves[-1][0].scale
    blocks = []
    for half, first in halves:
        b, width = half.b if one_scale else half.b.float() * half.scale, half.b.shape[2]
        blocks.append(F.pad(b, (0, width) if first else (width, 0)))
    a = torch.cat([half.a for half, _ in halves], 1)
    return ops.LowRank(a, torch.cat(blocks, 1), halves[0][0].scale if one_scale else 1.0)


@torch.compiler.assume_constant_result
def _unrecognised(forward: Any, module: str, name: str) -> str | None:
    return _recognise(forward, module, name)


@functools.lru_cache(maxsize=8, typed=True)
def _recognise(forward: Any, module: str, name: str) -> str | None:
    """Kept for each `forward`, because another library can replace it after the patch was made."""
    refusal = why_unknown(sys.modules[module], name)
    return refusal and f"an adapter's Linear cannot be fused: {refusal.reason}"


def why_unknown(module: ModuleType, name: str = "Linear") -> Refusal | None:
    """`hf.lora.dense` has recognised the code that it has replaced."""
    found = None if is_replacement(getattr(module, name).forward) else known.linear(module, name)
    return found if isinstance(found, Refusal) else None
