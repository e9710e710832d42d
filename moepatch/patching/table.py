"""A status report that fits a screen: one row per family and state, and detail only where calls ran."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from moepatch.patching.drawing import Section, Table, draw

_MOST_ALIKE = 8
"""With more sets of groups than this, those that only one family has share a row."""


def render(report: dict[str, Any], *, counts: bool = True) -> str:
    """As plain text, which may end up in a log."""
    return draw(sections(report, counts=counts))


def sections(report: dict[str, Any], *, counts: bool = True) -> list[Section]:
    """`counts=False` is for a process record, whose numbers date from its last refresh."""
    environment = report["environment"]
    packages = ("moepatch", "torch", "triton", "transformers", "python")
    lines = [", ".join(f"{name} {environment[name]}" for name in packages if environment[name])]
    if not environment["applied"]:
        lines.append("Nothing is patched: moepatch.apply() has not been called.")
    else:
        lines.append(f"backend {environment['backend']}{', strict' if environment['strict'] else ''}")
    lines += [f"{name}: {environment[name]}" for name in ("device", "kernels", "note") if name in environment]
    return [
        lines,
        _states(report["patches"]),
        _calls(report["patches"], counts),
        _parallel(report.get("parallel", ()), counts),
        _unreached(report.get("unreached", ())),
        _problems(report["problems"]),
    ]


def _split(target: str) -> tuple[str, str]:
    """("qwen3", "Qwen3MLP") for transformers.models.qwen3.modeling_qwen3.Qwen3MLP.forward."""
    parts = re.sub(r"\.forward$", "", target).split(".")
    cut = next((i for i, part in enumerate(parts) if part[:1].isupper()), len(parts) - 1)
    return (parts[cut - 1].removeprefix("modeling_") if cut else "-"), ".".join(parts[cut:])


def _family(patch: dict[str, Any]) -> str:
    """Some patches are of a library, and not of a model family."""
    target = patch["target"]
    in_library = target.startswith("transformers.") and not target.startswith("transformers.models.")
    return target.partition(".")[0] if in_library or patch["group"] in ("compat", "lora") else _split(target)[0]


def _join(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _some(names: list[str], most: int = 8) -> str:
    """The JSON has them all."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _for_another_release(patch: dict[str, Any]) -> bool:
    return patch["state"] == "skipped" and str(patch["reason"]).startswith("needs transformers")


def _states(patches: list[dict[str, Any]]) -> Table:
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    present = {_family(p) for p in patches if not _for_another_release(p)}
    others, absent = 0, []
    for patch in patches:
        family = _family(patch)
        if not _for_another_release(patch):
            key = (patch["state"], patch["reason"] or "")
            groups.setdefault(key, {}).setdefault(family, []).append(patch["group"])
        elif family in present:
            others += 1
        else:
            absent.append(family)
    rows = []
    for (state, reason), families in groups.items():
        if state == "pending":
            rows.append((state, "", f"{_some(list(families))} (not imported yet)"))
        elif reason:
            names = _join(sorted(name for names in families.values() for name in names))
            rows.append((state, names, f"{_some(list(families))} ({reason})"))
        else:
            alike: dict[str, list[str]] = {}
            for family, listed in families.items():
                alike.setdefault(_join(sorted(listed)), []).append(family)
            rare = [names for names, same in alike.items() if len(same) == 1 and "," in names]
            rare = rare if len(alike) > _MOST_ALIKE and len(rare) > 1 else []
            rows += [(state, names, _some(same)) for names, same in alike.items() if names not in rare]
            if rare:
                rows.append((state, "other sets of these, which --json lists", _some([alike[n][0] for n in rare])))
    if absent:
        rows.append(("skipped", "", f"{_some(absent)} (need a newer transformers)"))
    if others:
        rows.append(("skipped", "", f"variants of these patches that are for other transformers releases: {others}"))
    return Table(("state", "groups", "families"), rows)


def _calls(patches: list[dict[str, Any]], counts: bool) -> Table:
    rows = []
    for patch in patches:
        ran = [*patch["calls"].items(), *((f"original code: {why}", n) for why, n in patch["fallbacks"].items())]
        for what, n in ran:
            rows.append((patch["group"], ".".join(_split(patch["target"])), str(n) if counts else "", what))
    return Table(("group", "target", "calls" if counts else "", "ran on"), rows)


def _any_layer(module: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", module) or "(the model)"


def _parallel(modules: Iterable[dict[str, Any]], counts: bool) -> Table:
    alike: dict[tuple[str, str, str], int] = {}
    for module in modules:
        first, last = module["first_expert"], module["first_expert"] + module["local_experts"] - 1
        held = f"experts {first}-{last}" if last > first else f"expert {first}"
        if module["width_slices"] > 1:
            held = f"1/{module['width_slices']} of the width of {held}"
        facts = [f"{module['experts']} experts on {module['ranks']} ranks, here {held}"]
        ran = [(f"ran on {backend}", n) for backend, n in module["calls"].items()]
        ran += [(f"fell back: {why}", n) for why, n in module["fallbacks"].items()]
        facts += [f"{what} ({n} calls)" if counts else what for what, n in ran]
        key = (_any_layer(module["module"]), module["dispatcher"], "; ".join(facts))
        alike[key] = alike.get(key, 0) + 1
    rows = [(name, str(n), dispatcher, layout) for (name, dispatcher, layout), n in alike.items()]
    return Table(("expert-parallel", "modules", "dispatcher", "layout"), rows)


def _unreached(modules: Iterable[dict[str, str]]) -> Table:
    alike: dict[tuple[str, str], int] = {}
    for module in modules:
        key = (_any_layer(module["module"]), module["reason"])
        alike[key] = alike.get(key, 0) + 1
    rows = [(name, str(n), reason) for (name, reason), n in alike.items()]
    return Table(("not reached", "modules", "reason"), rows)


def _problems(problems: list[dict[str, str]]) -> Table:
    alike: dict[tuple[str, str], list[str]] = {}
    for problem in problems:
        what = problem["what"]
        alike.setdefault((problem["reason"], problem["remedy"]), []).append(
            ".".join(_split(what)) if "." in what else what
        )
    rows = []
    for (reason, remedy), names in alike.items():
        rows += [("problem", f"{_some(names, 4)}: {reason}"), ("remedy", remedy)]
    return Table(None, rows)
