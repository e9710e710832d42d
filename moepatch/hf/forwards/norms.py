"""RMSNorm modules. They keep epsilon under one of two names, which is the `eps` of the functions here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.activations import why_named_must_run
from moepatch.ops import NormStyle
from moepatch.patching.site import Site

_ROUND_LAST = NormStyle(round_first=False)


@dataclass(frozen=True, eq=False)
class Weighted:
    """The usual norm. As a value, because the `layer` group reads it too."""

    eps: str
    style: NormStyle

    def __call__(self, site: Site, module: Any, x: Tensor) -> Tensor | None:
        return ops.rms_norm(site, x, module.weight, getattr(module, self.eps), self.style)


def weighted_in_fp32(eps: str) -> Forward:
    """The weight is cast here as in stock, whose backward reads that copy and so survives an optimizer step."""

    def forward(site: Site, module: Any, x: Tensor) -> Tensor | None:
        return ops.rms_norm(site, x, module.weight.float(), getattr(module, eps), _ROUND_LAST)

    return forward


def weightless(eps: str) -> Forward:
    def forward(site: Site, module: Any, x: Tensor) -> Tensor | None:
        return ops.rms_norm(site, x, None, getattr(module, eps), _ROUND_LAST)

    return forward


def optional_weight(eps: str) -> Forward:
    def forward(site: Site, module: Any, x: Tensor) -> Tensor | None:
        weight = module.weight.float() if module.with_scale else None
        return ops.rms_norm(site, x, weight, getattr(module, eps), _ROUND_LAST)

    return forward


def zero_centered_groups(site: Site, module: Any, x: Tensor) -> Tensor | None:
    style = NormStyle(round_first=False, zero_centered=True, group_size=module.group_size)
    return ops.rms_norm(site, x, module.weight, module.eps, style)


def silu_gated(site: Site, module: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
    return _gated(site, module, x, module.weight, gate, NormStyle(gate="silu"))


def gated(in_fp32: bool) -> Forward:
    """For a module that names its gate's activation."""

    def forward(site: Site, module: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
        if recompute.declines(site, why_named_must_run(module.activation)):
            return None
        function = "silu" if module.activation == "swish" else module.activation
        weight = module.weight.float() if in_fp32 else module.weight
        return _gated(site, module, x, weight, gate, NormStyle(round_first=not in_fp32, gate=function))

    return forward


def gate_first(grouped: bool) -> Forward:
    """Mamba's norm, whose gate may be left out."""

    def forward(site: Site, module: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
        style = NormStyle(group_size=module.group_size if grouped else None, gate="silu", gate_first=True)
        return ops.rms_norm(site, x, module.weight, module.variance_epsilon, style, gate)

    return forward


def _gated(site: Site, module: Any, x: Tensor, weight: Tensor, gate: Tensor | None, style: NormStyle) -> Tensor | None:
    if gate is None:
        return None  # the original raises
    return ops.rms_norm(site, x, weight, module.variance_epsilon, style, gate)


KNOWN: dict[Forward, str] = {
    Weighted("variance_epsilon", NormStyle()): "1e5c5a8d60 e5ba32eafc",
    Weighted("eps", NormStyle()): "d3cbbc2498",
    Weighted("variance_epsilon", _ROUND_LAST): "0293b43800",
    Weighted("eps", NormStyle(round_first=False, zero_centered=True)): "3e6bac6023",
    weighted_in_fp32("variance_epsilon"): "3b9986ab99",
    weighted_in_fp32("eps"): "d58fc253ca",
    weightless("variance_epsilon"): "47c2ab5e33 ba496cb8fe 1b58f870f9",
    weightless("eps"): "530f71b962 70fdf6e24c a74eba785b",
    optional_weight("variance_epsilon"): "968e74599c",
    optional_weight("eps"): "d8975ddbca",
    zero_centered_groups: "69d9528302",
    silu_gated: "e0f37ba4fa",
    gated(in_fp32=False): "0525559377 cf316c0f10",
    gated(in_fp32=True): "8eabfef8bd",
    gate_first(grouped=False): "67f7a41bc4",
    gate_first(grouped=True): "ef7f04a5b2",
}
