"""RMSNorm modules."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.activations import why_named_must_run
from moepatch.ops import NormStyle
from moepatch.patching.site import Site


def round_first(site: Site, module: Any, x: Tensor) -> Tensor | None:
    return ops.rms_norm(site, x, module.weight, module.variance_epsilon, NormStyle())


def round_last(site: Site, module: Any, x: Tensor) -> Tensor | None:
    return ops.rms_norm(site, x, module.weight, module.variance_epsilon, NormStyle(round_first=False))


def zero_centered(site: Site, module: Any, x: Tensor) -> Tensor | None:
    return ops.rms_norm(site, x, module.weight, module.eps, NormStyle(round_first=False, zero_centered=True))


def zero_centered_groups(site: Site, module: Any, x: Tensor) -> Tensor | None:
    style = NormStyle(round_first=False, zero_centered=True, group_size=module.group_size)
    return ops.rms_norm(site, x, module.weight, module.eps, style)


def silu_gated(site: Site, module: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
    return _gated(site, module, x, gate, "silu")


def gated(site: Site, module: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
    if recompute.declines(site, why_named_must_run(module.activation)):
        return None
    return _gated(site, module, x, gate, "silu" if module.activation == "swish" else module.activation)


def _gated(site: Site, module: Any, x: Tensor, gate: Tensor | None, activation: str) -> Tensor | None:
    if gate is None:
        return None  # the original raises
    return ops.rms_norm(site, x, module.weight, module.variance_epsilon, NormStyle(gate=activation), gate)


KNOWN: dict[Forward, str] = {
    round_first: "1e5c5a8d60",
    round_last: "0293b43800",
    zero_centered: "3e6bac6023",
    zero_centered_groups: "69d9528302",
    silu_gated: "e0f37ba4fa",
    gated: "0525559377 cf316c0f10",
}
