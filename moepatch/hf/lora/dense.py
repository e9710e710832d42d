"""Adapters on dense Linears, such as attention's: PEFT's `target_modules`.

A plain or packed base layer joins the adapter's products. Any other is called, so its own code and hooks keep working.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf import interception, lora, recompute
from moepatch.hf.lora.factors import why_factors_unusable
from moepatch.hf.lora.linear import Adapter, IsIntercepted, despite_hooks, parameter, read_adapter
from moepatch.hf.quantized import bnb
from moepatch.hf.quantized.weight import PackedWeight
from moepatch.ops.dispatch import FLOATS, product_dtype
from moepatch.patching import state
from moepatch.patching.changes import ForwardChange
from moepatch.patching.patch import Change
from moepatch.patching.site import Site

_BETWEEN_CALLS = ("torch.", "accelerate.", "peft.", "moepatch.hf.lora.")
"""The packages whose frames lie between a wrapper's `forward` and the code that calls the wrapper."""
_METHODS = ("_check_forward_args", "_cast_input_dtype")


class Wrappers(NamedTuple):
    """One of PEFT's classes, as it was when it was patched."""

    kind: type
    site: Site
    code: interception.BypassedCode
    helpers: tuple[tuple[str, Any], ...]

    def why_must_run(self, wrapper: Any) -> str | None:
        """Why PEFT's own code must run, whatever the adapter."""
        if type(wrapper) is not self.kind:
            return f"the wrapper is a subclass, {type(wrapper).__name__}"
        if not wrapper.__dict__.get("cast_input_dtype_enabled", True):
            return "PEFT's cast of the input is turned off"
        reason = interception.why_intercepted(self.code) or interception.why_not_skippable(interception.LINEAR)
        return reason or interception.overridden(wrapper, self.helpers)


def replace_wrapper(module: ModuleType, name: str, helpers: dict[str, Any], site: Site) -> Change:
    """`helpers` are the methods that were recognised with the class's `forward`."""
    kind = getattr(module, name)
    inherited = {method: getattr(kind, method) for method in _METHODS if hasattr(kind, method)}
    site.stand_in = "PEFT's code"

    def factory(original: Callable[..., Any]) -> Callable[..., Any]:
        code = interception.BypassedCode(site.target, original, *[(kind, method) for method in inherited])
        wrappers = Wrappers(kind, site, code, (*helpers.items(), *inherited.items()))

        @functools.wraps(original)
        def forward(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            # The compiler fuses PEFT's casts and sums by itself.
            if not is_dynamo_compiling() and site.enabled and _called_by_a_patched_family():
                result = _forward(wrappers, self, x, bool(args or kwargs))
                if result is not None:
                    return result
            return original(self, x, *args, **kwargs)

        forward._moepatch_wrappers = wrappers  # type: ignore[attr-defined]
        return forward

    return ForwardChange(module, name, kind, "forward", factory)


def _called_by_a_patched_family() -> bool:
    """PEFT's class serves every model in the process, and a wrapper does not know whose it is. Its caller does."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(_BETWEEN_CALLS):
            return home.startswith("moepatch.hf.") or state.manifest.has_patches_for(home)
        frame = frame.f_back
    return False


def _forward(wrappers: Wrappers, wrapper: Any, x: Any, has_arguments: bool) -> Tensor | None:
    """`None` has PEFT's own code run."""
    site = wrappers.site
    if not isinstance(x, Tensor):
        return None
    found = usable_adapter(wrapper, x, interception.is_intercepted)
    if found is None or ops.backend_for(site, x) is None:
        return None
    reason = "the call has more arguments than the input (adapter_names?)" if has_arguments else None
    reason = reason or (found if isinstance(found, str) else wrappers.why_must_run(wrapper))
    site.fallback, result = None, None
    if not recompute.declines(site, reason):
        adapter = usable_adapter(wrapper, x, despite_hooks) if isinstance(found, str) else found
        result = _with_adapter(site, wrapper, adapter, x) if isinstance(adapter, Adapter) else None
    site.note_call(wrapper)
    return result


def usable_adapter(wrapper: Any, x: Tensor, is_intercepted: IsIntercepted) -> Adapter | str | None:
    """`read_adapter`, for a call whose input is `x`."""
    found = read_adapter(wrapper, wrapper.__dict__, is_intercepted)
    if not isinstance(found, Adapter):
        return found
    a, b, _ = found.factors
    if not torch.is_autocast_enabled(x.device.type) and (a.dtype != b.dtype or a.dtype not in (x.dtype, torch.float32)):
        return "an adapter's factors are neither in fp32 nor in the input's dtype"
    return why_factors_unusable(a, b, x) or found


def plain_linear(module: Any, x: Tensor, is_intercepted: IsIntercepted) -> ops.Linear | None:
    """Its weight and bias, if calling the module with `x` would do no more than use them."""
    attributes = module.__dict__
    if is_intercepted(module, attributes):
        return None
    if type(module) is not nn.Linear:
        return _four_bit_linear(module, x) if bnb.is_linear(type(module)) else None
    weight = parameter(module, attributes, "weight")
    if type(weight) is PackedWeight:
        weight = weight.packed()
        if weight is None or weight.transposed:
            return None
    elif type(weight) not in (nn.Parameter, Tensor) or weight.dtype not in FLOATS:
        return None
    return ops.Linear(weight, parameter(module, attributes, "bias"))


def _four_bit_linear(module: Any, x: Tensor) -> ops.Linear | None:
    """Its result has the dtype of its input, even under autocast. And a narrower product than the op's is quicker."""
    bias = parameter(module, module.__dict__, "bias")
    if x.dtype != product_dtype(x) or module.compute_dtype not in (None, x.dtype, torch.float32):
        return None
    if (bias is not None and bias.dtype != x.dtype) or bnb.why_linears_must_run(type(module)):
        return None
    weight = bnb.of_linear(module, x.dtype)
    # Between two dtypes, releases of bitsandbytes differ in which they round the weight to.
    return None if weight is None or weight.encoding.rounding != x.dtype else ops.Linear(weight, bias)


def _with_adapter(site: Site, wrapper: Any, adapter: Adapter, x: Tensor) -> Tensor | None:
    base = wrapper._modules["base_layer"]
    joins = adapter.dropout is None and plain_linear(base, x, interception.is_intercepted) is not None
    if recompute.as_in_forward(site, None if joins else "the base layer is called") is None:
        if (plain := plain_linear(base, x, despite_hooks)) is not None:
            results = ops.linears(site, x, (ops.Linear(plain.weight, plain.bias, adapter.factors),))
            return None if results is None else results[0]
    result = base(x)
    # Under autocast, the wrappers of bitsandbytes cast neither the input nor the sum.
    casts = type(wrapper).__module__ != lora.BNB_MODULE or not torch.is_autocast_enabled()
    total = result + _beside_base(site, adapter, x, casts)
    return total.to(result.dtype) if casts else total


def _beside_base(site: Site, adapter: Adapter, x: Tensor, casts: bool) -> Tensor:
    (a, b, scale), dtype = adapter.factors, product_dtype(x)
    source = x
    if adapter.dropout is not None:  # in PEFT's dtype: a GPU draws another mask for another dtype
        source = adapter.dropout(x.to(a.dtype) if casts else x)
    cast = source.to(dtype)
    results = ops.linears(site, cast, (ops.Linear(None, None, adapter.factors),), x_stays=cast is not x)
    # Going back to PEFT's code now would call the base layer and the dropout a second time.
    return F.linear(F.linear(source.to(a.dtype), a), b) * scale if results is None else results[0]
