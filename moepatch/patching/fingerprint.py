"""Recognise a function by its source, whatever release or file it comes from.

The fingerprint covers the signature, the body and the helpers that the body calls from its own class or module.
It ignores comments, layout, docstrings, annotations and decorators, and is the same on every Python version.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from types import FunctionType
from typing import NamedTuple

_IGNORED_FIELDS = {"annotation", "returns", "decorator_list", "type_comment", "ctx", "kind"}
_RECOGNISED_APART = ("._apply_gate", "._apply_post_expert_norm")
"""The experts' loop is the same whatever these do, and they are recognised or called on their own."""


class Fingerprint(NamedTuple):
    digest: str
    covers: tuple[str, ...]
    """Dotted names of the function and its helpers."""


@functools.lru_cache(maxsize=2)
def parse(source: str) -> ast.Module:
    """Each target of a module is read in turn. Syntax trees are too large to keep for longer."""
    return ast.parse(source)


def definitions(source: str) -> dict[str, ast.FunctionDef]:
    """A module's functions and methods, by dotted name."""
    found = {}
    body = parse(source).body
    # PEFT defines a class under an `if` where it needs another package.
    guarded = [inner for node in body if isinstance(node, ast.If) for inner in node.body]
    for node in [*body, *(inner for inner in guarded if isinstance(inner, ast.ClassDef))]:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            found.update({f"{node.name}.{m.name}": m for m in node.body if isinstance(m, ast.FunctionDef)})
    return found


def fingerprint(defined: dict[str, ast.FunctionDef], name: str) -> Fingerprint:
    owner = name.rpartition(".")[0]
    covers = [name]
    for caller in covers:  # grows as helpers are found
        for node in ast.walk(defined[caller]):
            if isinstance(node, ast.Name):
                helper = node.id
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
                helper = f"{owner}.{node.attr}"
            else:
                continue
            if helper in defined and helper not in covers and not helper.endswith(_RECOGNISED_APART):
                covers.append(helper)
    text = _spell([defined[part] for part in covers])
    return Fingerprint(hashlib.sha256(text.encode()).hexdigest()[:10], tuple(covers))


@functools.lru_cache(maxsize=2048)
def digest_of(function: FunctionType) -> str:
    """The fingerprint of one function without its helpers, or nothing if its source is not at hand."""
    code = function.__code__
    try:
        return fingerprint(definitions(textwrap.dedent(inspect.getsource(code))), code.co_name).digest
    except (KeyError, OSError, SyntaxError):
        return ""


def _spell(node: object) -> str:
    """Like `ast.dump`, less the empty fields, which newer Pythons add."""
    if isinstance(node, list):
        return "[" + ",".join(_spell(item) for item in node if not _is_docstring(item)) + "]"
    if isinstance(node, ast.AST):
        fields = [(k, v) for k, v in ast.iter_fields(node) if k not in _IGNORED_FIELDS and v is not None and v != []]
        return type(node).__name__ + "(" + ",".join(f"{k}={_spell(v)}" for k, v in fields) + ")"
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
