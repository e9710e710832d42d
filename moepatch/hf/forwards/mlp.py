"""Dense gated MLPs. The Linear modules are still called, so adapters, hooks and quantisation keep working."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.activations import function_of, why_must_run
from moepatch.ops.activation import SWIGLU, Activation, activate
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.site import Fallback, Site

FINGERPRINTS = "3171fa0cb6 4ad50b11df d8c7a67bff"
"""Here, because the experts of a list are recognised by them too."""

_ACTIVATION_NAMES = ("act_fn", "activation_fn", "activation")
_ODD_SETTING = not_a_number("the activation's limit or alpha")


def separate(activation_name: str, limit_name: str | None = None, cap_last: bool = False) -> Forward:
    """For an MLP with `gate_proj`, `up_proj` and `down_proj`. The names are those of its attributes."""

    def forward(site: Site, module: Any, x: Tensor) -> Tensor | None:
        limit = None if limit_name is None else getattr(module, limit_name)
        activation = _describe(site, getattr(module, activation_name), limit, cap_last)
        if activation is None:
            return None
        return module.down_proj(_activate(site, module.gate_proj(x), module.up_proj(x), activation))

    return forward


def joined(activation_name: str, gate_up_name: str, down_name: str) -> Forward:
    """For an MLP in which one Linear makes the gate and then up."""

    def forward(site: Site, module: Any, x: Tensor) -> Tensor | None:
        activation = _describe(site, getattr(module, activation_name), None, False)
        if activation is None:
            return None
        gate, up = getattr(module, gate_up_name)(x).chunk(2, -1)
        return getattr(module, down_name)(_activate(site, gate, up, activation))

    return forward


def joined_with_offset(site: Site, module: Any, x: Tensor) -> Tensor | None:
    """MiniMax-M3's, which has gpt-oss's activation."""
    limit, alpha = as_float(module.swiglu_limit), as_float(module.swiglu_alpha)
    if limit is None or alpha is None:
        return ops.decline(site, _ODD_SETTING)
    gate, up = module.gate_up_proj(x).chunk(2, -1)
    return module.down_proj(_activate(site, gate, up, Activation(limit=_finite(limit), alpha=alpha, up_offset=1.0)))


def numbered(site: Site, module: Any, x: Tensor) -> Tensor:
    return module.w2(_activate(site, module.w1(x), module.w3(x), SWIGLU))


def scaled(site: Site, module: Any, x: Tensor) -> Tensor | None:
    output = _plain(site, module, x)
    return None if output is None else output * module.global_scale


def why_mlp_declines(module: Any) -> Fallback | None:
    """What the MLP's fused forward will say of its activation module, if it has one, on every call."""
    name = next((name for name in _ACTIVATION_NAMES if hasattr(module, name)), None)
    return None if name is None else _why_called(getattr(module, name))


def _why_called(act_fn: Any) -> Fallback | None:
    """An activation that no kernel has is the model's design, and so no cause for a warning."""
    if function_of(act_fn) is None:
        return Fallback(f"no kernel has the activation {type(act_fn).__name__}", expected=True)
    reason = why_must_run(act_fn)
    return None if reason is None else Fallback(reason, expected=False)


def _describe(site: Site, act_fn: Any, limit: Any, cap_last: bool) -> Activation | None:
    """`None` if the original must run, which the site then has on record."""
    reason, expected = _why_called(act_fn) or (None, False)
    function, number = function_of(act_fn), None if limit is None else as_float(limit)
    if reason is None and limit is not None and number is None:
        reason = _ODD_SETTING
    if recompute.declines(site, reason, expected=expected) or function is None:
        return None
    return Activation(function) if number is None else Activation(function, _finite(number), cap_last)


def _finite(limit: float) -> float | None:
    return None if limit == math.inf else limit


def _activate(site: Site, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    hidden = ops.gated_activation(site, gate, up, activation)
    # Going back to the original now would call the Linears, and their dropout, a second time.
    return activate(gate, up, activation) if hidden is None else hidden


_plain = separate("act_fn")

KNOWN: dict[Forward, str] = {
    _plain: FINGERPRINTS,
    separate("activation_fn"): "6b40edf86e",
    separate("act_fn", "limit"): "36728f4a40",
    separate("act_fn", "swiglu_limit"): "f12b3ce3b3 db0e3078a8",
    separate("act_fn", "limit", cap_last=True): "14c71a7e29 75318c0707",
    joined("activation", "input_linear", "output_linear"): "bbfec299f6",
    joined("activation_fn", "gate_up_proj", "down_proj"): "94e4c6e6ac",
    joined_with_offset: "95f1f97109",
    numbered: "274086f3ff",
    scaled: "5784b42465",
}
