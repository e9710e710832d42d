"""Find the runs of statements in a `forward` that can be replayed, and make each a function.

Such a run has a step in it. It assigns only to variables, and reads no argument but the hidden states and the RoPE
tables: never the mask, the cache or `**kwargs`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from moepatch.hf.layer.statements import STEPS, Edited, parsed

_ARGUMENTS = {"self", "hidden_states", "position_embeddings"}
_GLOBALS = {"torch", "nn", "F", "apply_rotary_pos_emb", "isinstance", "tuple"}
_OWN_SCOPE = (ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)


def with_parts(function: ast.FunctionDef, edited: list[Edited]) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The statements that define the parts, and the function's body with a call in the place of each run."""
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    variables = arguments | _names([statement for item in edited for statement in item.new], ast.Store)
    readable = (variables - arguments) | (arguments & _ARGUMENTS) | (_GLOBALS - variables)
    definitions: list[ast.stmt] = []
    body: list[ast.stmt] = []
    bound, left = set(arguments), list(edited)
    for is_plain, group in itertools.groupby(edited, lambda item: _is_plain(item.written, readable)):
        run = list(group)
        del left[: len(run)]
        statements = [statement for item in run for statement in item.new]
        flow = _flow(statements, _names([statement for item in left for statement in item.new], ast.Load), variables)
        if is_plain and any(item.new != [item.written] for item in run) and bound.issuperset(flow.inputs):
            name, written = f"_moepatch_part_{len(definitions)}", [item.written for item in run]
            definitions += _definition(name, written, statements, flow, variables)
            call = f"{_listed(flow.outputs)} = {STEPS}.run({name}, {name}_statements, self, {_listed(flow.inputs)})"
            body += parsed(call, run[0].written)
        else:
            body += statements
        bound |= _names([statement for statement in statements if isinstance(statement, ast.Assign)], ast.Store)
    return definitions, body


class _Flow(NamedTuple):
    inputs: list[str]
    outputs: list[str]


def _flow(statements: list[ast.stmt], read_later: set[str], variables: set[str]) -> _Flow:
    """A variable that the statements may or may not assign is an input too."""
    inputs, assigned = set[str](), set[str]()
    for statement in statements:
        inputs |= _names([statement], ast.Load) - assigned
        if isinstance(statement, ast.Assign):
            assigned |= _names([statement], ast.Store)
    outputs = _names(statements, ast.Store) & read_later
    return _Flow(sorted((inputs | (outputs - assigned)) & variables - {"self"}), sorted(outputs))


def _definition(
    name: str, written: list[ast.stmt], statements: list[ast.stmt], flow: _Flow, variables: set[str]
) -> list[ast.stmt]:
    nodes = [node for statement in written for node in ast.walk(statement)]
    attributes = sorted({node.attr for node in nodes if _is_of_self(node) and isinstance(node, ast.Attribute)})
    used = sorted(_names(written, ast.Load) - variables)
    text = f"def {name}_statements(self, {', '.join(flow.inputs)}): return {_listed(flow.outputs)}\n"
    text += f"{name} = {STEPS}.part({name}_statements, {tuple(attributes)}, {tuple(used)})"
    function, part = parsed(text, written[-1])
    assert isinstance(function, ast.FunctionDef)
    function.body[:0] = statements
    return [function, part]


def _is_plain(statement: ast.stmt, readable: set[str]) -> bool:
    nodes = list(ast.walk(statement))
    for node in nodes:
        if isinstance(node, _OWN_SCOPE) or (isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.If)):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return False
    selves = sum(isinstance(node, ast.Name) and node.id == "self" for node in nodes)
    return selves == sum(map(_is_of_self, nodes)) and _names([statement], ast.Load) <= readable


def _is_of_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


def _names(statements: Iterable[ast.stmt], use: type) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _listed(names: list[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
