"""The patches of transformers' modules: those that the tested families are known to have, and those that are found."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from moepatch.hf.families import DENSE, FAMILIES, FUSE_THE_HEAD, MAY_HAVE_EXPERTS, OLDEST, Part
from moepatch.patching import state
from moepatch.patching.changes import BodyChange
from moepatch.patching.gates import BackendInstalled, NeedsGroup, Refusal, Requires, satisfies
from moepatch.patching.patch import Change, Finder, Patch, PatchSet
from moepatch.patching.site import Site

if TYPE_CHECKING:
    from moepatch.hf.discovery import Targets

INTERFACE = "transformers.integrations.moe", "ExpertsInterface.get_interface"
_QUANTISED = r"transformers\.(integrations\.(mxfp4|fbgemm_fp8|gguf\.utils)|quantizers\.base)"
_MODELING = r"transformers\.models\.\w+\.modeling_\w+|transformers_modules\..+"
_DENSE_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in DENSE}
_GATES = (Requires("transformers", f">={OLDEST}", f"Upgrade transformers to {OLDEST} or newer."), BackendInstalled())


def built_in() -> list[PatchSet]:
    tested = [patch_for(family.module, part) for family in FAMILIES for part in family.parts]
    remote = Patch("experts", "transformers.dynamic_module_utils", "get_class_in_module", _watch_remote_code, (), True)
    other_experts = Patch("experts", *INTERFACE, _make_interface, (Requires("transformers", ">=5.1"),))
    return [PatchSet(_GATES, (*tested, other_experts)), PatchSet((), (remote,))]


def patch_for(module: str, part: Part) -> Patch:
    """From `part.since` on, code that is unknown or missing is a problem. With `since` empty, it never is."""
    gates = (NeedsGroup("experts"),) if part.attribute.endswith(".gate") else ()
    yields_to = FUSE_THE_HEAD if part.group == "loss" else ()
    return Patch(part.group, module, part.attribute, functools.partial(_make, part), gates, yields_to=yields_to)


def targets_of(module: ModuleType) -> Targets:
    import inspect

    from moepatch.hf.discovery import targets_in

    try:
        return targets_in(inspect.getsource(module))
    except (OSError, TypeError):
        return targets_in("")


def _find(module: ModuleType) -> PatchSet:
    name, dense = module.__name__, module.__name__ in _DENSE_MODULES
    if not dense and not re.search(MAY_HAVE_EXPERTS, " ".join(list(vars(module)))):
        return PatchSet((), ())
    found = targets_of(module)
    if not dense and not found.has_experts:
        return PatchSet((), ())
    groups = {**found.groups, **dict.fromkeys(found.unknown_ropes, "rope")}
    parts = [Part(group, attribute, "") for attribute, group in groups.items()]
    return PatchSet(_GATES, (*[patch_for(name, part) for part in parts], *layer_patches(name, found)))


def layer_patches(module: str, found: Targets) -> list[Patch]:
    return [Patch("layer", module, attribute, _make_layer, optional=True) for attribute in found.layers]


FINDER = Finder(f"{_MODELING}|{_QUANTISED}", _find)


def _make(part: Part, module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.head.forward import wrap_head
    from moepatch.hf.replace import replace
    from moepatch.hf.takeover import over_trainer
    from moepatch.hf.unfused import warn_when_called

    version = getattr(sys.modules.get("transformers"), "__version__", OLDEST)
    if not part.since or not satisfies(version, f">={part.since}"):
        found = targets_of(module)
        if attribute in found.unfused:
            return warn_when_called(module, attribute, site, quantised=bool(re.fullmatch(_QUANTISED, module.__name__)))
        if part.since and attribute not in found.groups:
            return Refusal(f"needs transformers>={part.since}, found {version}")
    if part.group == "loss":
        outcome = wrap_head(module, attribute, site)
    else:
        outcome = over_trainer(module, attribute, lambda: replace(module, attribute, site))
    if isinstance(outcome, Refusal) and not part.since and part.group != "experts":
        return Refusal(outcome.reason)  # nobody was promised it
    return outcome


def _make_layer(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.layer.change import fuse_steps

    return fuse_steps(module, attribute, site)


def _make_interface(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.interface import serve_other_classes

    return serve_other_classes(module, attribute, site)


def _watch_remote_code(module: ModuleType, name: str, site: Site) -> Change | Refusal:
    """transformers runs a repository's modeling file itself, so no import hook hears of it."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def get_class_in_module(*args: Any, **kwargs: Any) -> Any:
            kind = original(*args, **kwargs)
            state.manifest.imported(kind.__module__)
            return kind

        return get_class_in_module

    return BodyChange(module, name, wrap) if hasattr(module, name) else Refusal("the module no longer defines it")
