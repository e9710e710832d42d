"""The residual sum of a decoder layer, and the RMSNorm that follows it."""

from __future__ import annotations

import torch
from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.ops.rms_norm import NormStyle, why_invalid
from moepatch.ops.rms_norm import reference as rms_norm
from moepatch.ops.scalars import as_float
from moepatch.patching.site import Site


def residual_norm(
    site: Site, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, style: NormStyle
) -> tuple[Tensor, Tensor] | None:
    """x, addend [..., D] and weight [D] -> x + addend, and its norm. The caller must not write to that sum.

    Without an addend the sum is x. That still saves a pass in the backward, where the results' gradients are added.
    """
    return run(_OP, site, (x, addend, weight), x, addend, weight, as_float(eps), style)


def reference(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, style: NormStyle) -> tuple[Tensor, Tensor]:
    total = x if addend is None else x + addend
    return total, rms_norm(total, weight, eps, style)


def _why_invalid(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float | None, style: NormStyle) -> str | None:
    if addend is not None and (addend.shape != x.shape or torch.promote_types(x.dtype, addend.dtype) != x.dtype):
        return "what is added to the residual has another shape or a wider dtype"
    if style.gate or style.group_size:
        return "the norm has a gate or groups"
    return why_invalid(x, weight, eps, style, None)


_OP = Op("residual_norm", reference, _why_invalid)
