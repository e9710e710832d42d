"""The activation of a dense gated MLP."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.patching.site import Site


def swiglu(site: Site, gate: Tensor, up: Tensor) -> Tensor | None:
    """gate, up [..., I] -> [..., I]."""
    return run(_OP, site, (gate, up), gate, up)


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _why_invalid(gate: Tensor, up: Tensor) -> str | None:
    return None if gate.ndim and gate.shape[-1] and gate.shape == up.shape else "gate and up differ in shape"


_OP = Op("swiglu", reference, _why_invalid)
