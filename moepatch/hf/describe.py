"""Describe any module of stacked experts, whether or not moepatch is applied."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from moepatch.hf.experts.description import why_declined
from moepatch.hf.experts.stacked import BY_LOOP, Stacked
from moepatch.hf.known import KNOWN
from moepatch.hf.quantized.weight import PackedWeight
from moepatch.hf.recognise import follows_contract, identify, identify_eager, stock_code
from moepatch.ops.dispatch import FLOATS
from moepatch.patching.changes import owner_of
from moepatch.patching.site import Fallback


def forward_of(kind: Any) -> Stacked | str:
    """The fused forward of this class, which can `describe` its modules; or why it has none."""
    forward, decorated = stock_code(kind.forward), follows_contract(kind)
    known = KNOWN.get((identify_eager if decorated else identify)(forward)[0])
    if known is not None and isinstance(known.forward, Stacked):
        return known.forward
    return BY_LOOP[None] if decorated else f"its code, from {owner_of(forward)}, is not one that moepatch knows"


def why_experts_decline(module: Any) -> Fallback | None:
    """What the module's fused forward will say on every call, as far as that can be told without one."""
    forwards = [forward_of(kind) for kind in type(module).__mro__ if "forward" in vars(kind)]
    forward = next((one for one in forwards if not isinstance(one, str)), forwards[0])  # it may call its parent's
    found = Fallback(forward, False) if isinstance(forward, str) else forward.describe(module)
    if isinstance(found, Fallback) or found.declined:
        return why_declined(found)
    weight = found.tensors(module)[0]
    plain = type(weight) in (Tensor, nn.Parameter, PackedWeight) or type(weight).__name__ == "DTensor"
    if isinstance(weight, Tensor) and (weight.dtype not in FLOATS or not plain):
        kind = f"{type(weight).__name__} of {weight.dtype}"
        return Fallback(f"its weights are a {kind} (quantised?), and are left alone", False)
    return None
