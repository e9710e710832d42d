"""Read the modules that a step would skip. A string in place of a result is the reason why they must be called.

A child is skipped only if its own group has patched it, so `disable=` keeps its meaning. Each function takes `watched`,
which is false for a recomputation: that repeats what its forward did, whatever hooks have come since.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from moepatch import ops
from moepatch.hf import handover, interception
from moepatch.hf.forwards import norms, rope
from moepatch.hf.lora import dense
from moepatch.hf.lora.linear import Adapter, despite_hooks, parameter
from moepatch.hf.replace import Replaced
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.bodies import BODIES, is_redirected
from moepatch.patching.site import Site

_CAUSES = "(sharded, offloaded or partitioned by ZeRO-3?)"


class Skipped(NamedTuple):
    """A child, and the patch whose work a step does."""

    site: Site
    module: Any


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    style: ops.NormStyle
    skipped: Skipped


class Heads(NamedTuple):
    q: Norm
    k: Norm
    spec: ops.HeadsSpec
    rope_site: Site
    partial: bool
    """Whether the RoPE function leaves out the channels that its tables do not cover."""


class Projections(NamedTuple):
    layers: tuple[ops.Linear, ...]
    adapters: list[Skipped]


def read_norm(module: Any, watched: bool) -> Norm | str:
    kind = type(module)
    found: Replaced | None = interception.noted_on(kind.forward, "_moepatch_replaced")
    if found is None or not found.site.enabled or not isinstance(found.forward, norms.Weighted):
        return f"{kind.__name__} is not a plain RMSNorm that the rms_norm group has patched"
    attributes = module.__dict__
    if watched:
        if interception.is_intercepted(module, attributes) or kind.__call__ is not nn.Module.__call__:
            return f"a norm has a hook or a forward of its own {_CAUSES}"
        if reason := found.code.why_replaced() or interception.overridden(module, found.helpers):
            return reason
    weight, eps = parameter(module, attributes, "weight"), as_float(getattr(module, found.forward.eps))
    if eps is None or not isinstance(weight, Tensor):
        return not_a_number("epsilon") if eps is None else "a norm has no weight"
    return Norm(weight, eps, found.forward.style, Skipped(found.site, module))


def read_heads(attention: Any, function: Any, watched: bool) -> Heads | str:
    """The q and k norms, and the RoPE `function`."""
    q, k = read_norm(attention.q_norm, watched), read_norm(attention.k_norm, watched)
    if isinstance(q, str):
        return q
    if isinstance(k, str):
        return k
    if (q.eps, q.style) != (k.eps, k.style):
        return "the q and k norms are not alike"
    found = _rope_patch(function)
    if found is None or not found.site.enabled or found.forward not in rope.AFTER_NORM:
        return "RoPE is not a rotation of halves that the rope group has patched"
    if watched:
        if reason := found.code.why_replaced():
            return reason
        # The step saves q and k themselves, which a hook on their projections could keep and write to.
        modules = [layer for name in ("q_proj", "k_proj") for layer in _layers_of(attention, name)]
        if any(interception.is_intercepted(m, m.__dict__) for m in (*modules, function) if isinstance(m, nn.Module)):
            return f"RoPE, or the q or k projection, has a hook or a forward of its own {_CAUSES}"
    spec = ops.HeadsSpec(q.eps, q.style, rope.AFTER_NORM[found.forward])
    return Heads(q, k, spec, found.site, found.forward is rope.partial)


def read_projections(modules: tuple[Any, ...], x: Tensor, watched: bool) -> Projections | str:
    is_intercepted = interception.is_intercepted if watched else despite_hooks
    layers, adapters = [], []
    for module in modules:
        base, factors = module._modules.get("base_layer"), None
        if base is not None:
            wrappers: dense.Wrappers | None = interception.noted_on(type(module).forward, "_moepatch_wrappers")
            if wrappers is None or not wrappers.site.enabled:
                return "a projection has a wrapper that the lora group has not patched"
            if is_intercepted(module, module.__dict__):
                return f"a projection has a hook or a forward of its own {_CAUSES}"
            adapter = (watched and wrappers.why_must_run(module)) or dense.usable_adapter(module, x, is_intercepted)
            if isinstance(adapter, str):
                return adapter
            if isinstance(adapter, Adapter):
                if adapter.dropout is not None:
                    return "an adapter has dropout, so it shares its input with no other"
                factors = adapter.factors
                adapters.append(Skipped(wrappers.site, module))
        plain = dense.plain_linear(module if base is None else base, x, is_intercepted)
        if plain is None:
            return f"a projection is of another kind (quantised?), or has a hook or a forward of its own {_CAUSES}"
        layers.append(ops.Linear(plain.weight, plain.bias, factors))
    return Projections(tuple(layers), adapters)


def _layers_of(attention: Any, name: str) -> list[Any]:
    return handover.layers_of(attention._modules[name]) if name in attention._modules else []


def _rope_patch(function: Any) -> Replaced | None:
    """The function may be a Module, which the `kernels` package has made of it."""
    replacement: object
    if is_redirected(function):
        replacement = BODIES[f"{function.__module__}.{function.__name__}"]
    else:
        replacement = getattr(type(function), "forward", None)
    return interception.noted_on(replacement, "_moepatch_replaced")
