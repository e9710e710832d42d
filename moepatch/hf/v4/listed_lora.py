"""Adapters on transformers 4's lists of experts: PEFT's `target_modules`, with one `lora.Linear` per projection.

Every call reads several hundred of them, so this file, like `lists`, reads instance dictionaries.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moepatch import ops
from moepatch.hf import lora
from moepatch.hf.lora import known
from moepatch.hf.lora.factors import why_factors_unusable
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.changes import owner_of
from moepatch.patching.site import site_of

SITE = site_of(f"{lora.MODULE}.{lora.LISTED}")

Factors = tuple[Tensor, Tensor, float]
"""One Linear's A [rank, inputs], B [outputs, rank] and scale."""

_TURNED_OFF = "an expert's projection has an adapter, and the lora group is turned off"
_TO_UNMERGE = "an adapter was disabled while merged, and PEFT has yet to unmerge it"
EXPECTED = (_TURNED_OFF, _TO_UNMERGE)
"""The reasons that are the user's own choice, or that pass by themselves."""


class Permit:
    """The patch's change. It alters nothing: it sets the switch that the block's replacement reads."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._forward = module, module.Linear.forward

    def undo(self) -> bool:
        return True

    def displacer(self) -> str | None:
        forward = self._module.Linear.forward
        return None if forward is self._forward else owner_of(forward)


def is_wrapper(kind: type) -> bool:
    return kind.__module__ == lora.MODULE and kind.__name__ == "Linear"


def why_class_must_run(kind: Any) -> str | None:
    return _unrecognised(kind.forward) or (None if SITE.enabled else _TURNED_OFF)


def read(wrapper: Any, state: dict[str, Any], is_intercepted: Callable[..., bool]) -> Factors | str | None:
    """What the wrapper adds to its Linear: one adapter, nothing, or the reason why it must be called."""
    if is_intercepted(wrapper, state):
        return "an adapter has a hook (mixed adapter_names, sharded, offloaded or partitioned by ZeRO-3?)"
    if wrapper.disable_adapters:
        return _TO_UNMERGE if wrapper.merged else None
    if wrapper.merged:
        return None
    children = state["_modules"]
    every_a, name = children["lora_A"]._modules, None
    for active in wrapper.active_adapters:
        if active in every_a:
            if name is not None:
                return "several adapters are active, and an adapter is fused only alone"
            name = active
    if name is None:
        return None
    if state["use_dora"].get(name) or name in state.get("lora_variant", ()):
        return "an adapter is DoRA or another variant of LoRA"
    dropout = children["lora_dropout"]._modules[name]
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or (dropout.training and dropout.p)):
        return "an adapter has dropout"
    if is_intercepted(dropout, dropout.__dict__):
        return "an adapter's dropout has a hook"
    a, b = _matrix(every_a[name], is_intercepted), _matrix(children["lora_B"]._modules[name], is_intercepted)
    if isinstance(a, str):
        return a
    if isinstance(b, str):
        return b
    scale = as_float(state["scaling"][name])
    return not_a_number("an adapter's scale") if scale is None else (a, b, scale)


def why_not_stackable(factors: list[Factors | None], x: Tensor) -> str | None:
    """Not part of `read`, which `status(model)` also calls."""
    for entry in factors:
        if entry is not None and (reason := why_factors_unusable(entry[0], entry[1], x)):
            return reason
    return None


def stack(factors: list[Factors | None]) -> tuple[ops.LowRank | None, ops.LowRank | None]:
    """The up and the down projection's adapters. `factors` runs gate, up, down for each expert in turn."""
    return _join(_stack(factors[0::3]), _stack(factors[1::3])), _stack(factors[2::3])


def _matrix(factor: Any, is_intercepted: Callable[..., bool]) -> Tensor | str:
    state = factor.__dict__
    if type(factor) is not nn.Linear or is_intercepted(factor, state):
        return "an adapter's factor is wrapped or hooked (sharded, offloaded or partitioned by ZeRO-3?)"
    parameters = state["_parameters"]
    if parameters.get("bias", True) is not None:
        return "an adapter has a bias (lora_bias)"
    # FSDP1 keeps views of its flat parameter as plain attributes.
    return parameters["weight"] if "weight" in parameters else factor.weight  # noqa: SIM401


def _stack(factors: list[Factors | None]) -> ops.LowRank | None:
    """One projection of all experts. Zeros fill in for a lower rank, and for an expert without an adapter."""
    present = [entry for entry in factors if entry is not None]
    if not present:
        return None
    ranks, scales = [a.shape[0] for a, _, _ in present], [scale for _, _, scale in present]
    rank, one_scale = max(ranks), min(scales) == max(scales)
    if len(present) < len(factors) or min(ranks) < rank or not one_scale:
        a, b, scale = present[0]
        absent = a.new_zeros(rank, a.shape[1]), b.new_zeros(b.shape[0], rank), scale
        present = [absent if entry is None else _widen(entry, rank, fold=not one_scale) for entry in factors]
    a, b = torch.stack([a for a, _, _ in present]), torch.stack([b for _, b, _ in present])
    return ops.LowRank(a, b.mT, float(scales[0]) if one_scale else 1.0)


def _widen(factors: Factors, rank: int, fold: bool) -> Factors:
    a, b, scale = factors
    if fold:
        b, scale = b.float() * scale, 1.0
    extra = rank - a.shape[0]
    return (F.pad(a, (0, 0, 0, extra)), F.pad(b, (0, extra)), scale) if extra else (a, b, scale)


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
def _unrecognised(forward: Any) -> str | None:
    return _recognise(forward)


@functools.lru_cache(maxsize=8, typed=True)
def _recognise(forward: Any) -> str | None:
    """Kept for each `forward`, because another library can replace it after the patch was made."""
    refusal = known.linear(sys.modules[lora.MODULE])
    return refusal and f"an adapter's Linear cannot be fused: {refusal.reason}"
