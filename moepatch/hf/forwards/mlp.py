"""Dense gated MLPs. The three Linear modules are still called, so adapters, hooks and quantisation keep working."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.checks import why_not_silu
from moepatch.patching.site import Site

FINGERPRINTS = "3171fa0cb6 4ad50b11df d8c7a67bff"
"""Here, because the experts of a list are recognised by them too."""


def gated(site: Site, module: Any, x: Tensor) -> Tensor | None:
    if recompute.declines(site, why_not_silu(module)):
        return None
    gate, up = module.gate_proj(x), module.up_proj(x)
    hidden = ops.swiglu(site, gate, up)
    # Going back to the original now would call the Linears, and their dropout, a second time.
    return module.down_proj(module.act_fn(gate) * up if hidden is None else hidden)


KNOWN: dict[Forward, str] = {
    gated: FINGERPRINTS,
}
