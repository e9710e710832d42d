"""Which modules of one model the patches reach, and how to reach those whose `forward` was captured earlier."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from moepatch.errors import OptionError
from moepatch.hf import captures, handover
from moepatch.hf.describe import why_experts_decline
from moepatch.hf.experts import llama4
from moepatch.hf.families import FUSE_THE_HEAD
from moepatch.hf.forwards.mlp import why_mlp_declines
from moepatch.hf.head.checks import why_head_must_run, why_loss_needs_logits
from moepatch.hf.head.forward import HeadChange, is_served
from moepatch.hf.lora import stacked
from moepatch.hf.unfused import Unfused
from moepatch.hf.v4 import listed_lora, lists
from moepatch.patching import state
from moepatch.patching.changes import ForwardChange, MethodChange, owner_of
from moepatch.patching.manifest import Entry, Manifest
from moepatch.patching.options import Options
from moepatch.patching.status import Unreached

_LOOKS_PATCHABLE = re.compile(
    r"((?P<experts>Experts?|NaiveMoe)|(?P<rms_norm>RMSNorm(Gated)?)|(?P<router>Router|Gating)|(?P<mlp>SwiGLUMLP))$"
)
_QUANTISED = re.compile(r"quantiz|^transformers\.integrations|bitsandbytes|torchao")
_UNKNOWN = "its code is not one that moepatch knows"
_FRAMEWORKS = ("transformers.", "kernels.", "moepatch.")
_MODULE_WRAPPERS = ("peft.", "torch.")


def unreached(model: nn.Module, manifest: Manifest) -> list[Unreached]:
    """A module that has been called goes by how its last call fared, and any other by what can be told without one."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if manifest.options is None:
        return [Unreached("", type(model).__name__, "moepatch.apply() has not been called")]
    found, any_target = [], False
    homes = {entry.patch.module for entry in manifest.entries if entry.patch.group != "lora"}
    for name, module, entry in _modules(model, manifest):
        if entry is not None and entry.patch.group == "lora":
            is_parallel = state.PARALLEL in vars(handover.layers_of(module)[-1])  # those have a table of their own
            if not is_parallel and (reason := _why_peft_runs(module, entry, manifest.options)):
                found.append(Unreached(name, type(module).__name__, reason, expected=True))
            continue
        any_target = any_target or entry is not None
        if entry is None:
            why = _why_no_target(module, homes, manifest.options) or _who_runs_the_head(module, homes)
            if why is None and type(module).__module__ in homes and _could_be_fused(module, manifest.options):
                why = _UNKNOWN, True
        elif entry.patch.group == "loss" and (trainer := _who_fuses_head(module)):
            served = is_served(getattr(module.forward, "__func__", None))
            why = (
                _why_declined(module, entry)
                if served
                else (f"{trainer} has replaced its forward, and runs the head", True)
            )
        elif (status := entry.status(manifest.options)).state != "active" and not _still_patched(entry):
            unfused = isinstance(next(iter(entry.changes), None), Unfused)
            why = f"its patch is {status.state}: {status.reason}", status.remedy is None and not unfused
        elif last := entry.site.last_call(module):
            why = last.fallback or _why_declined(module, entry)
        else:
            why = _why_bypassed(module, entry) or _why_declined(module, entry)
            if why is None and entry.patch.group == "experts" and not hasattr(module, "experts"):
                why = _why_block_may_bypass(model, name)
        if why:
            quiet = entry is not None and entry.site.optional
            found.append(Unreached(name, type(module).__name__, why[0], why[1] or quiet))
    if not any_target and not any(type(module).__module__ in homes for module in model.modules()):
        kind = getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__
        reason = f"{kind} is not a supported family; moepatch.register_family can add it"
        found.insert(0, Unreached("", type(model).__name__, reason))
    return found


def groups(model: nn.Module, manifest: Manifest, left_out: list[Unreached]) -> set[str]:
    """The groups that reach at least one of this model's modules, or a function that they call.

    `left_out` is what `unreached` gave for the model.
    """
    missed = {module.module for module in left_out}
    entries = [entry for name, _, entry in _modules(model, manifest) if entry and name not in missed]
    homes = {type(module).__module__ for module in model.modules()}
    for entry in manifest.entries:
        if entry.patch.module in homes and entry.changes and not entry.changes[0].displacer():
            if not entry.patch.attribute.endswith(".forward"):
                entries.append(entry)
    return {entry.patch.group for entry in entries}


def attach(model: nn.Module, manifest: Manifest) -> None:
    for _, module, entry in _modules(model, manifest):
        change = entry.changes[0] if entry and entry.changes else None
        if entry and isinstance(change, ForwardChange):
            entry.changes.extend(captures.redirect(module, change.replacement))


def _modules(model: nn.Module, manifest: Manifest) -> Iterator[tuple[str, nn.Module, Entry | None]]:
    """Each module with the entry for its class. Of a class's entries, prefer the one that suits this release."""
    entries: dict[object, Entry] = {}
    for entry in manifest.entries:
        name, _, method = entry.patch.attribute.partition(".")
        if entry.patch.group == "quantized":
            continue  # it changes how a model is loaded, and no module's forward
        if entry.patch.group in ("loss", "layer") and manifest.options and manifest.options.why_off(entry.patch.group):
            continue  # it is off, so nobody misses it
        if entry.changes and isinstance(entry.changes[0], MethodChange):
            entries.setdefault(entry.changes[0].owner, entry)
        elif method and not any(gate.refusal(manifest.options) for gate in entry.patch.gates if manifest.options):
            entries.setdefault((entry.patch.module, name), entry)
    interface = next((entry for entry in manifest.entries if entry.site is handover.INTERFACE), None)
    for name, module in model.named_modules():
        keys = (key for kind in type(module).__mro__ for key in (kind, (kind.__module__, kind.__name__)))
        found = next((entries[key] for key in keys if key in entries), None)
        if _QUANTISED.search(type(module).__module__) and (found is None or found.patch.group == "experts"):
            found = None  # its patch, if it has one, only warns
        elif handover.is_left_to_interface(type(module).forward):
            found = interface
        yield name, module, found


def _still_patched(entry: Entry) -> bool:
    """A library that binds the class's name to its own class displaces the patch only for models built later."""
    change = entry.changes[0] if entry.changes else None
    return (
        isinstance(change, MethodChange)
        and not isinstance(change, Unfused)
        and vars(change.owner).get(change.method) is change.replacement
    )


def _why_no_target(module: nn.Module, homes: set[str], options: Options) -> tuple[str, bool] | None:
    kind = type(module)
    match = _LOOKS_PATCHABLE.search(kind.__name__)
    if not match:
        return None
    if kind.__module__.startswith("fla."):
        return "flash-linear-attention fuses this norm itself", True
    if kind.__module__.startswith("transformers.models."):
        if kind.__module__ in homes:
            return None if match["experts"] else (_UNKNOWN, True)
        if not match["experts"]:
            return "it belongs to a dense family, which moepatch leaves alone", True
    dtypes = ", ".join(sorted({str(p.dtype) for p in module.parameters()}))
    what = "not patched; moepatch.register_family can add its module"
    if _QUANTISED.search(kind.__module__):
        what = "quantised, and is left alone"
    reason = f"{kind.__module__}.{kind.__name__} is {what}" + (f" (weights in {dtypes})" if dtypes else "")
    return reason, any(options.why_off(group) for group, suffix in match.groupdict().items() if suffix)


def _could_be_fused(module: nn.Module, options: Options) -> bool:
    """Whether it is a gated MLP or has a vocabulary head, going by its children."""
    if "lm_head" in module._modules:
        return not options.why_off("loss")
    return "down_proj" in module._modules and not {"gate_proj", "gate_up_proj"}.isdisjoint(module._modules)


def _who_runs_the_head(module: nn.Module, homes: set[str]) -> tuple[str, bool] | None:
    if "lm_head" not in module._modules:
        return None
    kind: Any = next((kind for kind in type(module).__mro__ if kind.__module__ in homes), None)
    owner = kind and owner_of(vars(module).get("forward", kind.forward))
    if not owner or owner in homes or owner.startswith((*_FRAMEWORKS, *_MODULE_WRAPPERS, "accelerate.")):
        return None
    return f"{owner} has replaced its forward, and runs the head", True


def _who_fuses_head(module: nn.Module) -> str | None:
    """From the outside in: TRL's forward holds on to ours, and calls it only for generation."""
    owners = [owner_of(function) for function in (*captures.functions(module), module.forward, type(module).forward)]
    return next((owner for owner in owners if owner.partition(".")[0] in FUSE_THE_HEAD), None)


def _why_bypassed(module: nn.Module, entry: Entry) -> tuple[str, bool] | None:
    change = entry.changes[0]
    if not isinstance(change, MethodChange) or entry.site is handover.INTERFACE:
        return None
    if not captures.is_replacement(method := getattr(type(module), change.method)):
        return f"{owner_of(method)} overrides {change.method} in {type(module).__name__}, and may bypass it", False
    if "forward" not in vars(module):
        return None
    functions = captures.functions(module)
    if change.method != "forward":
        functions = [change.replacement for function in functions if function is type(module).forward]
    if any(captures.is_replacement(function) for function in functions):
        return None
    return f"{captures.owner(module)} has set a forward on the instance", False


def _why_peft_runs(wrapper: nn.Module, entry: Entry, options: Options) -> str | None:
    """Never a problem in itself: the experts inside are listed too, if they do not run fused."""
    if (status := entry.status(options)).state != "active":
        return f"its patch is {status.state}: {status.reason}"
    if entry.patch.optional:  # an adapter on a dense Linear
        last = entry.site.last_call(wrapper)
        why = last.fallback if last else _why_bypassed(wrapper, entry)
    else:
        why = _why_bypassed(wrapper, entry) or stacked.why_peft_merges(wrapper)
    return why[0] if why else None


def _why_block_may_bypass(model: nn.Module, name: str) -> tuple[str, bool] | None:
    """Someone else's block may read the experts' weights itself and never call them."""
    path = name.split(".") if name else []
    above = [model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]
    above = [module for module in above if not owner_of(type(module).forward).startswith(_MODULE_WRAPPERS)]
    if not above:
        return None
    block = above[0]
    # A block is at home where its layer, or the experts, were written. Without a layer, trust its class.
    homes = {kind.__module__ for module in (model.get_submodule(name), above[:2][-1]) for kind in type(module).__mro__}
    functions = captures.functions(block) if "forward" in vars(block) else None
    if functions is None or type(block).forward in functions:
        owner = owner_of(type(block).forward)
    else:
        owner = captures.owner(block)
    if owner in homes or owner.startswith(_FRAMEWORKS):
        return None
    return f"{owner} has replaced the forward of its block, and may bypass it", False


def _why_declined(module: nn.Module, entry: Entry) -> tuple[str, bool] | None:
    """What the fused forward will say on every call, as far as it can be told without one."""
    group, experts = entry.patch.group, getattr(module, "experts", None)
    if group == "experts" and isinstance(experts, nn.ModuleList):
        dtypes = {p.dtype for p in experts.parameters() if not hasattr(p, "quant_state")}  # which is read below
        if packed := sorted(str(dtype) for dtype in dtypes if dtype.itemsize == 1 or not dtype.is_floating_point):
            return f"its experts are quantised, and are left alone (weights in {', '.join(packed)})", False
        weights = lists.read(experts)
        return (weights, weights in listed_lora.EXPECTED) if isinstance(weights, str) else None
    if group == "experts" and experts is not None:
        reason = llama4.why_block_must_run(module)
        return (reason, False) if reason else None
    if group == "experts":
        return why_experts_decline(module)
    if group == "mlp":
        return why_mlp_declines(module)
    reason = _why_logits_stay(module, entry) if group == "loss" else None
    return (reason, False) if reason else None


def _why_logits_stay(model: Any, entry: Entry) -> str | None:
    change = entry.changes[0] if entry.changes else None
    callees = change.callees if isinstance(change, HeadChange) and not _who_fuses_head(model) else ()
    return why_head_must_run(getattr(model, "lm_head", None)) or why_loss_needs_logits(
        model, entry.patch.module, callees
    )
