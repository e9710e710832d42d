"""Which modules of one model the patches reach, and how to reach those whose `forward` was captured earlier."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from moepatch.errors import OptionError
from moepatch.hf.adapters.obstacles import experts_obstacle, mlp_obstacle
from moepatch.hf.families import FAMILIES
from moepatch.hf.replace import is_replacement
from moepatch.patching.changes import MethodChange, owner_of
from moepatch.patching.manifest import Entry, Manifest
from moepatch.patching.status import Unreached

_LOOKS_PATCHABLE = re.compile(r"(Experts?|NaiveMoe|RMSNorm|RMSNormGated|Top[Kk]Router|Gating|SwiGLUMLP)$")
_Holder = dict[str, Any] | CellType


def unreached(model: nn.Module, manifest: Manifest, *, attached: bool = False) -> list[Unreached]:
    """With `attached`, leave out the modules that `attach` is about to reach."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if manifest.options is None:
        return [Unreached("", type(model).__name__, "moepatch.apply() has not been called")]
    found, any_target = [], False
    for name, module, entry in _modules(model, manifest):
        any_target = any_target or entry is not None
        if entry is None:
            why = _why_no_target(module)
        elif (status := entry.status(manifest.options)).state != "active":
            why = f"its patch is {status.state}: {status.reason}", status.remedy is None
        else:
            why = _why_bypassed(module, entry, attached) or _why_declined(module, entry)
        if why:
            found.append(Unreached(name, type(module).__name__, *why))
    if not any_target:
        kind = getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__
        reason = f"{kind} is not a supported family; moepatch.register_family can add it"
        found.insert(0, Unreached("", type(model).__name__, reason))
    return found


def attach(model: nn.Module, manifest: Manifest) -> None:
    for _, module, entry in _modules(model, manifest):
        change = entry.changes[0] if entry and entry.changes else None
        if entry and isinstance(change, MethodChange):
            for holder, key, method in list(_captures(module)):
                if method.__func__ is change.replacement.__wrapped__:
                    _put(holder, key, MethodType(change.replacement, module))
                    entry.changes.append(_Attached(module, key, method, change.replacement))


def _modules(model: nn.Module, manifest: Manifest) -> Iterator[tuple[str, nn.Module, Entry | None]]:
    """Each module with the entry for its class. Of a class's entries, prefer the one that suits this release."""
    entries: dict[object, Entry] = {}
    for entry in manifest.entries:
        name, _, method = entry.patch.attribute.partition(".")
        if entry.changes and isinstance(entry.changes[0], MethodChange):
            entries.setdefault(entry.changes[0].owner, entry)
        elif method and not any(gate.refusal(manifest.options) for gate in entry.patch.gates if manifest.options):
            entries.setdefault((entry.patch.module, name), entry)
    for name, module in model.named_modules():
        keys = (key for kind in type(module).__mro__ for key in (kind, (kind.__module__, kind.__name__)))
        yield name, module, next((entries[key] for key in keys if key in entries), None)


def _why_no_target(module: nn.Module) -> tuple[str, bool] | None:
    kind = type(module)
    if not _LOOKS_PATCHABLE.search(kind.__name__):
        return None
    if kind.__name__.endswith("TopkRouter") and any(kind.__module__ == family.module for family in FAMILIES):
        return "sigmoid routers stay stock", True
    dtypes = ", ".join(sorted({str(p.dtype) for p in module.parameters()}))
    quantised = re.search(r"quantiz|integrations|bitsandbytes|torchao", kind.__module__)
    what = "quantised, and is left alone" if quantised else "not a class that moepatch patches"
    return f"{kind.__module__}.{kind.__name__} is {what}" + (f" (weights in {dtypes})" if dtypes else ""), False


def _why_bypassed(module: nn.Module, entry: Entry, attached: bool) -> tuple[str, bool] | None:
    change = entry.changes[0]
    if not isinstance(change, MethodChange):
        return None
    if getattr(type(module), change.method) is not change.replacement:
        return f"{type(module).__module__}.{type(module).__name__} overrides {change.method}", False
    if "forward" not in vars(module):
        return None
    functions = [method.__func__ for _, _, method in _captures(module)]
    if change.method != "forward":
        functions = [change.replacement for function in functions if function is type(module).forward]
    if any(is_replacement(function) for function in functions):
        return None
    if change.replacement.__wrapped__ in functions:
        return None if attached else ("its forward was captured before apply(); call moepatch.attach(model)", False)
    return f"{owner_of(vars(module)['forward'])} has set a forward on the instance", False


def _why_declined(module: nn.Module, entry: Entry) -> tuple[str, bool] | None:
    """What the adapter will say on every call, as far as it can be told without one."""
    if entry.patch.group == "experts":
        return experts_obstacle(module)
    reason = mlp_obstacle(module) if entry.patch.group == "mlp" else None
    return (reason, False) if reason else None


def _captures(module: nn.Module) -> Iterator[tuple[_Holder, str, MethodType]]:
    """The module's own bound methods that its instance `forward` leads to, and where each is kept.

    That is the instance attribute itself, accelerate's `_old_forward`, or a cell of a wrapper's closure.
    """
    state = vars(module)
    hooked = isinstance(state.get("forward"), functools.partial) and "_old_forward" in state
    pending: list[tuple[_Holder, str]] = [(state, "_old_forward" if hooked else "forward")]
    seen: set[int] = set()
    while pending:
        holder, key = pending.pop()
        value = _get(holder, key)
        if isinstance(value, MethodType) and value.__self__ is module:
            yield holder, key, value
            value = value.__func__
        if isinstance(value, FunctionType) and id(value) not in seen and not is_replacement(value):
            seen.add(id(value))
            pending += zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)


def _get(holder: _Holder, key: str) -> object:
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder.get(key)
    except ValueError:  # an empty cell
        return None


def _put(holder: _Holder, key: str, method: MethodType) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = method
    else:
        holder[key] = method


class _Attached:
    """A captured method that now leads to the replacement. It holds nothing that would keep the model alive."""

    def __init__(self, module: nn.Module, key: str, before: MethodType, replacement: Callable[..., Any]) -> None:
        self._module, self._before = weakref.ref(module), weakref.ref(before)
        self._key, self._original, self._replacement = key, before.__func__, replacement

    def undo(self) -> bool:
        module = self._module()
        for holder, key, method in list(_captures(module)) if module is not None else ():
            if key == self._key and method.__func__ is self._replacement:
                _put(holder, key, self._before() or MethodType(self._original, module))
        return True

    def displacer(self) -> str | None:
        return None
