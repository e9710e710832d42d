"""RMSNorm of each head of the queries and keys, and then RoPE."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from moepatch.ops.dispatch import Op, run
from moepatch.ops.rms_norm import NormStyle
from moepatch.ops.rms_norm import reference as rms_norm
from moepatch.ops.rms_norm import why_invalid as why_no_norm
from moepatch.ops.rope import RopeStyle
from moepatch.ops.rope import reference as rope
from moepatch.ops.rope import why_invalid as why_no_rope
from moepatch.patching.site import Site


class HeadsSpec(NamedTuple):
    eps: float
    norm: NormStyle
    """Without a gate or groups."""
    rope: RopeStyle
    """It may only say `keep_dtype`."""


def norm_rope(
    site: Site, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, spec: HeadsSpec
) -> tuple[Tensor, Tensor] | None:
    """q, k [B, heads, S, D], which the caller must not write to; weights [D]; cos, sin [B or 1, S, R]."""
    tensors = q, k, q_weight, k_weight, cos, sin
    return run(_OP, site, tensors, *tensors, spec)


def reference(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, spec: HeadsSpec
) -> tuple[Tensor, Tensor | None]:
    q, k = rms_norm(q, q_weight, spec.eps, spec.norm), rms_norm(k, k_weight, spec.eps, spec.norm)
    return rope(q, k, cos, sin, spec.rope)


def _why_invalid(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, spec: HeadsSpec
) -> str | None:
    if spec.norm.gate or spec.norm.group_size or spec.rope != RopeStyle(keep_dtype=spec.rope.keep_dtype):
        return "the norm has a gate or groups, or RoPE does not pair the halves of full tables"
    reason = why_no_rope(q, k, cos, sin, spec.rope) or why_no_norm(q, q_weight, spec.eps, spec.norm, None)
    return reason or why_no_norm(k, k_weight, spec.eps, spec.norm, None)


_OP = Op("norm_rope", reference, _why_invalid)
