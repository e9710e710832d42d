"""The code between the experts' two products: an epilogue where it is known, and else the module's own.

Sampling a function could not prove that it has no clamp, so a gate gets an epilogue only by its fingerprint.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import interception
from moepatch.hf.forwards import activations
from moepatch.hf.recognise import identify, stock_code
from moepatch.ops.experts import Gate
from moepatch.ops.scalars import as_float
from moepatch.patching.changes import owner_of


class KnownGate(NamedTuple):
    function: str | None = None
    """`None` if it calls the module's `act_fn`."""
    limit: str | None = None
    """Like `alpha`, the name of the module's attribute."""
    alpha: str | None = None
    up_offset: float = 0.0
    cap_last: bool = False
    interleaved: bool = False


class Found(NamedTuple):
    activation: ops.Activation | Gate
    interleaved: bool = False
    reason: str | None = None
    """Why the original code must run for now."""


NOT_ROWWISE = "the experts' activation or norm is not transformers' own, and eager code calls it once for each expert"
CHILD_HOOKED = "a module inside the experts has a hook, which would see other rows than in stock"
PLAIN = KnownGate()
GPT_OSS = KnownGate("silu", "limit", "alpha", 1.0, interleaved=True)
_DEFAULT = "2888d50e2f"
_KNOWN = {
    _DEFAULT: PLAIN,
    "ca69ae30ce": PLAIN,  # Beam, which computes it in fp32 as the kernels do
    "97a8dd0777": GPT_OSS,
    "ad2a480e3b": GPT_OSS._replace(interleaved=False),
    "5f80444518": KnownGate("silu", "swiglu_limit", "swiglu_alpha", 1.0),  # MiniMax-M3
    "9913c21b9e": KnownGate(limit="limit"),  # DeepSeek-V4
    "a815d7f977": KnownGate("silu", "swiglu_limit"),  # GLM-5-Next
    "0d3e84e31e": KnownGate(limit="limit", cap_last=True),  # Step-3.7, whose limit may be None
}


def of_apply_gate(module: Any) -> Found:
    """For a module whose `_apply_gate` is what runs."""
    digest, key = identify(type(module)._apply_gate)
    known = None if "_apply_gate" in module.__dict__ else _KNOWN.get(digest)
    activation = None if known is None else epilogue(module, known)
    if known is None or activation is None:
        return Found(module._apply_gate, reason=why_children_must_run(module))
    reason = None if known.function else activations.why_must_run(module.act_fn)
    return Found(activation, known.interleaved, reason or interception.code_of(key).why_replaced())


def of_act_fn(module: Any, act_fn: Any, *, gated: bool) -> Found:
    """For code that is `act_fn(gate) * up`, or without a gate just `act_fn`."""
    function = activations.function_of(act_fn)
    if function is None:
        return Found(functools.partial(_gated, act_fn) if gated else act_fn, reason=why_children_must_run(module))
    return Found(ops.Activation(function), reason=activations.why_must_run(act_fn))


def of_own_loop(module: Any, act_fn: Any) -> Found:
    """For a gated module that has no backends: stock calls its activation on other groups of rows than the op does."""
    found = of_act_fn(module, act_fn, gated=True)
    if found.reason is None and not isinstance(found.activation, ops.Activation) and not is_rowwise(module):
        return Found(found.activation, reason=NOT_ROWWISE)
    return found


def has_default_gate(module: Any) -> bool:
    gate = getattr(type(module), "_apply_gate", None)
    return "_apply_gate" not in module.__dict__ and (gate is None or identify(gate)[0] == _DEFAULT)


def epilogue(module: Any, known: KnownGate) -> ops.Activation | None:
    """`None` if no kernel has its function, or its settings are not plain numbers."""
    function = known.function or activations.function_of(module.act_fn)
    if function is None:
        return None
    if known.limit is None or (known.cap_last and getattr(module, known.limit) is None):
        return ops.Activation(function)
    limit = as_float(getattr(module, known.limit))
    alpha = 1.0 if known.alpha is None else as_float(getattr(module, known.alpha))
    if limit is None or alpha is None or not limit > 0:
        return None
    return ops.Activation(function, None if limit == math.inf else limit, known.cap_last, alpha, known.up_offset)


def why_children_must_run(module: Any) -> str | None:
    """The module's own code does run, but on its rows in another order and grouping than stock's."""
    for child in module.modules():
        if child is not module and interception.has_listener(child):
            return CHILD_HOOKED
    return None


def is_rowwise(module: Any) -> bool:
    """Whether the module's own code is sure to treat each row alone, however the rows are ordered or grouped.

    transformers' is, as it must agree with itself under every backend. A user's may hold dropout or batch statistics.
    """
    state = module.__dict__
    if "_apply_gate" in state or "_apply_post_expert_norm" in state or "act_fn" in state:
        return False
    for method in ("_apply_gate", "_apply_post_expert_norm"):
        if hasattr(type(module), method) and not _is_stock(getattr(type(module), method)):
            return False
    for name, child in module.named_modules():
        if name and not name.startswith("parametrizations"):
            if not _is_stock(type(child).forward) or interception.has_own_forward(child, child.__dict__):
                return False
    return True


@torch.compiler.assume_constant_result
def _is_stock(function: Any) -> bool:
    function = stock_code(function)
    if owner_of(function) == "torch.nn.modules.activation":
        return not re.match("RReLU|Soft(max|min)|LogSoftmax|Multihead", function.__qualname__)
    return owner_of(function).startswith("transformers.")


def _gated(act_fn: Any, z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return act_fn(gate) * up
