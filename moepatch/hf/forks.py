"""`register_family`: the patches of a user's own modeling module, which is expected to be like a built-in family's."""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType
from typing import Any

from moepatch.errors import OptionError
from moepatch.hf.families import FAMILIES, OLDEST, Family, Part
from moepatch.hf.patches import layer_patches, patch_for, targets_of
from moepatch.hf.recognise import function_inside
from moepatch.patching.gates import BackendInstalled
from moepatch.patching.patch import PatchSet


def patches_of(module: str | ModuleType, like: str, prefix: str | None) -> PatchSet:
    """A fork keeps the layout of the release it was made from, so what it defines decides, and not a version."""
    families = {family.name.lower(): family for family in FAMILIES}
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
    targets = targets_of(module)
    found = [
        Part(group, attribute, OLDEST if attribute in targets.unfused else "")
        for attribute, group in targets.groups.items()
        if group != "loss" and ("." not in attribute or attribute.startswith(str(prefix)))
    ]
    parts = [*_expected_parts(module, family, str(prefix)), *found]
    if not any("." in part.attribute for part in parts) and (named or not heads):
        raise OptionError(f"{module.__name__} defines none of {family.name}'s classes under the prefix {prefix!r}")
    patches = [patch_for(module.__name__, part) for part in (*parts, *heads)]
    layers = [patch for patch in layer_patches(module.__name__, targets) if patch.attribute.startswith(str(prefix))]
    return PatchSet((BackendInstalled(),), (*patches, *layers))


def _defined_heads(module: ModuleType) -> list[Part]:
    """By the end of the name alone: in VL models, the head's class does not share the text model's prefix."""
    kinds = {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and "forward" in vars(kind)}
    names = [name for name, kind in kinds.items() if (kind.__module__, kind.__name__) == (module.__name__, name)]
    heads = [name for name in names if name.endswith(("ForCausalLM", "ForConditionalGeneration"))]
    return [Part("loss", f"{name}.forward", OLDEST) for name in heads if "lm_head" in _names_in(kinds[name])]


def _names_in(kind: Any) -> tuple[str, ...]:
    """One that leaves the head to its base class is served by that class's patch."""
    return getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())


def _expected_parts(module: ModuleType, family: Family, prefix: str) -> list[Part]:
    """The family's parts that the module writes itself. What it imports or inherits is patched at home."""

    def defines(attribute: str) -> bool:
        name, _, method = attribute.partition(".")
        thing = getattr(module, name, None)
        if getattr(function_inside(thing) or thing, "__module__", None) != module.__name__:
            return False
        return not method or method in vars(thing)

    parts = [part for part in family.parts if part.group != "loss"]
    renamed = [part._replace(attribute=part.attribute.replace(family.prefix, prefix, 1)) for part in parts]
    return [part for part in renamed if defines(part.attribute)]


def _find_prefix(module: ModuleType, family: Family) -> str:
    names = {part.attribute.partition(".")[0] for part in family.parts if part.group != "loss"}
    suffixes = {name.removeprefix(family.prefix) for name in names if name.startswith(family.prefix)}
    candidates = {name.removesuffix(suffix) for name in vars(module) for suffix in suffixes if name.endswith(suffix)}
    found = {prefix: len(_expected_parts(module, family, prefix)) for prefix in sorted(candidates)}
    best = [prefix for prefix, parts in found.items() if parts == max(found.values())]
    if len(best) > 1 and any("." in part.attribute for part in _expected_parts(module, family, best[0])):
        raise OptionError(f"{module.__name__} has classes with the prefixes {', '.join(best)}; choose one with prefix=")
    return best[0] if best else family.prefix
