"""Turn rows of the family table into patch sets."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from moepatch.errors import OptionError
from moepatch.hf.families import FAMILIES, FUSE_THE_HEAD, Family, Part
from moepatch.hf.head import trainer
from moepatch.patching.gates import BackendInstalled, Gate, NeedsGroup, Refusal, Requires
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site


def built_in() -> list[PatchSet]:
    return [*(_for_family(family) for family in FAMILIES), trainer.PATCHES]


def _for_family(family: Family) -> PatchSet:
    # The remedy counts only if the module is imported all the same: an old release that has the family.
    floor = Requires("transformers", f">={family.since}", f"Upgrade transformers to {family.since} or newer.")
    patches = tuple(_patch(family.module, part, family.prefix) for part in family.parts)
    return PatchSet((floor, BackendInstalled()), patches)


def for_user_module(module: str | ModuleType, like: str, prefix: str | None) -> PatchSet:
    """A fork keeps the layout of the release it was made from, so what it defines decides, and not a version."""
    families = {family.name: family for family in FAMILIES}
    family = families.get(str(like).strip().lower().replace("-", "_"))
    if family is None:
        raise OptionError(f"like={like!r} is not a built-in family; choose from {', '.join(families)}")
    if isinstance(module, str):
        try:
            module = importlib.import_module(module.strip())
        except (ImportError, ValueError, TypeError) as error:
            raise OptionError(f"cannot import the modeling module {module!r}: {error}") from error
    if not isinstance(module, ModuleType):
        raise OptionError(f"register_family takes a module or its name, such as type(model).__module__, not {module!r}")
    heads, named = _defined_heads(module), prefix is not None
    prefix = _find_prefix(module, family) if prefix is None else prefix
    parts = _defined_parts(module, family, prefix)
    if not any("." in part.attribute for part in parts) and (named or not heads):
        raise OptionError(f"{module.__name__} defines none of {family.name}'s classes under the prefix {prefix!r}")
    return PatchSet((BackendInstalled(),), tuple(_patch(module.__name__, part, prefix) for part in (*parts, *heads)))


def _patch(module: str, part: Part, prefix: str) -> Patch:
    gates: list[Gate] = [Requires("transformers", part.versions)] if part.versions else []
    if part.attribute.endswith(".gate"):
        gates.append(NeedsGroup("experts"))
    if part.group == "loss":
        return Patch("loss", module, part.attribute.format(prefix), _make_head, tuple(gates), yields_to=FUSE_THE_HEAD)
    return Patch(part.group, module, part.attribute.format(prefix), _make, tuple(gates))


def _make(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.replace import replace
    from moepatch.hf.takeover import over_trainer

    return over_trainer(module, attribute, lambda: replace(module, attribute, site))


def _make_head(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.head.forward import wrap_head

    return wrap_head(module, attribute, site)


def _defined_heads(module: ModuleType) -> list[Part]:
    """By the end of the name alone: in VL models, the head's class does not share the text model's prefix."""
    kinds = {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and "forward" in vars(kind)}
    names = [name for name, kind in kinds.items() if (kind.__module__, kind.__name__) == (module.__name__, name)]
    heads = [name for name in names if name.endswith(("ForCausalLM", "ForConditionalGeneration"))]
    return [Part("loss", f"{name}.forward") for name in heads if "lm_head" in _names_in(kinds[name])]


def _names_in(kind: Any) -> tuple[str, ...]:
    """One that leaves the head to its base class is served by that class's patch."""
    import inspect

    return getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())


def _defined_parts(module: ModuleType, family: Family, prefix: str) -> list[Part]:
    """The parts that the module writes itself. What it imports or inherits is patched where that is written."""
    from moepatch.hf.recognise import function_inside

    def defines(part: Part) -> bool:
        name, _, method = part.attribute.format(prefix).partition(".")
        thing = getattr(module, name, None)
        if getattr(function_inside(thing) or thing, "__module__", None) != module.__name__:
            return False
        return not method or ("forward" if method == "gate" else method) in vars(thing)

    parts = [part for part in family.parts if part.group != "loss" and defines(part)]
    if any(part.group in ("experts", "router") and part.versions.startswith(">=") for part in parts):
        parts = [part for part in parts if part.versions != "<5"]  # with stacked experts the block is left alone
    return [part._replace(versions="") for part in parts]


def _find_prefix(module: ModuleType, family: Family) -> str:
    attributes = [part.attribute for part in family.parts if part.group != "loss"]
    suffixes = {attribute[2:].partition(".")[0] for attribute in attributes if attribute.startswith("{}")}
    candidates = {name.removesuffix(suffix) for name in vars(module) for suffix in suffixes if name.endswith(suffix)}
    found = {prefix: len(_defined_parts(module, family, prefix)) for prefix in sorted(candidates)}
    best = [prefix for prefix, parts in found.items() if parts == max(found.values())]
    if len(best) > 1 and any("." in part.attribute for part in _defined_parts(module, family, best[0])):
        raise OptionError(f"{module.__name__} has classes with the prefixes {', '.join(best)}; choose one with prefix=")
    return best[0] if best else family.prefix
