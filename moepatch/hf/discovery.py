"""Find what to patch in a modeling module by reading its source. No list of architectures is involved."""

from __future__ import annotations

import ast
import functools
import re
from typing import NamedTuple

from moepatch.hf.head.flow import follow
from moepatch.hf.known import KNOWN
from moepatch.hf.layer.statements import may_have_steps
from moepatch.hf.v4.blocks import Block
from moepatch.patching.fingerprint import definitions, fingerprint, parse

_EXPERTS = re.compile(r"(?<!Shared)(Experts|NaiveMoe)(MLP)?$")
_ROPE = re.compile(r"(vision_)?apply_\w*(rotary|rope)")
_LIST_OF_EXPERTS = re.compile(r"self\.experts\s*=\s*(\w+\.)*Module(List|Dict)\(")


class Targets(NamedTuple):
    """Dotted names within one module."""

    groups: dict[str, str]
    """The group of each target, in the order of the source."""
    unfused: frozenset[str]
    """The targets that run experts with code that moepatch does not know. Their patch only warns."""
    unknown_ropes: tuple[str, ...]
    """Not targets. They belong to no module of a model, so `status` can list them only among the patches."""
    layers: tuple[str, ...]
    """The `layer` group's targets. Their code is read when they are patched."""

    @property
    def has_experts(self) -> bool:
        return "experts" in self.groups.values()


@functools.lru_cache(maxsize=128)
def targets_in(source: str) -> Targets:
    tree, defined = parse(source), definitions(source)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and f"{node.name}.forward" in defined]
    groups, lines = {}, source.split("\n")
    for name, function in defined.items():
        if function.args.kwarg or function.name.startswith("_"):
            continue  # none that is known looks like this, and these are most of a module's code
        if known := KNOWN.get(fingerprint(defined, name).digest):
            groups[name] = known.group
            if isinstance(known.forward, Block):  # it routes for itself, after its Linear `gate`
                groups[name.removesuffix("forward") + "gate"] = "router"
    for node in classes:
        forward = f"{node.name}.forward"
        if _has_decorator(node):
            groups[forward] = "experts"
        elif "self.lm_head" in _text(defined[forward], lines):
            flow = follow(defined, forward)
            if flow.callees and not flow.unknown:
                groups[forward] = "loss"
    if "import Qwen2RMSNorm\n" in source:  # Qwen2.5-VL borrows it from transformers 4.56 to 5.1
        groups["Qwen2RMSNorm.forward"] = "rms_norm"
    fused = {name.partition(".")[0] for name, group in groups.items() if group == "experts"}
    unfused = [f"{name}.forward" for name in _other_experts(classes, fused, lines)]
    ropes = tuple(name for name in defined if _ROPE.match(name) and name not in groups)
    forwards = {node.name: f"{node.name}.forward" for node in classes}
    layers = tuple(
        forward for name, forward in forwards.items() if may_have_steps(name, _text(defined[forward], lines))
    )
    return Targets({**groups, **dict.fromkeys(unfused, "experts")}, frozenset(unfused), ropes, layers)


def _has_decorator(node: ast.ClassDef) -> bool:
    """Whether transformers' own experts backends run the class."""
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    return any("use_experts_implementation" in text and "experts_interface" not in text for text in decorators)


def _other_experts(classes: list[ast.ClassDef], fused: set[str], lines: list[str]) -> list[str]:
    """The classes that are experts, or hold a list of them. Failing both, the MoE blocks."""
    others = [node for node in classes if fused.isdisjoint([node.name, *map(ast.unparse, node.bases)])]
    found = [node.name for node in others if _EXPERTS.search(node.name) or _LIST_OF_EXPERTS.search(_text(node, lines))]
    return found if found or fused else [node.name for node in others if node.name.endswith(("MoE", "Moe"))]


def _text(node: ast.stmt, lines: list[str]) -> str:
    return "\n".join(lines[node.lineno - 1 : node.end_lineno])
