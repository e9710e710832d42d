"""Find the statements of a `forward` that a step takes over, and call that step in their place.

Only statements at the top of the function's body count, which run on every call and in this order.
"""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

STEPS = "_moepatch_steps"
"""The name under which the new function finds its `Steps`."""
STAYS = "_input_stays"
"""The variable that holds `Steps.stays`."""
LAST_SUM = f"{STEPS}.block_and_sum("

_NORM = re.compile(r"hidden_states = (self\.\w*layernorm)\(hidden_states\)")
_BLOCK = re.compile(r"(\(?hidden_states(, _)?\)?) = self\.mlp\(hidden_states\)")
_SUMS = ("hidden_states = residual + hidden_states", "hidden_states = hidden_states + residual")
_ROPE = "query_states, key_states = apply_rotary_pos_emb(query_states, key_states, cos, sin)"
_ATTEND = " = attention_interface("
_OUTPUT = "attn_output = self.o_proj(attn_output)"
_MAY_NOT_RUN = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr)


class Edited(NamedTuple):
    """A statement, and those that run in its place."""

    written: ast.stmt
    new: list[ast.stmt]


def may_have_steps(name: str, source: str) -> bool:
    """A quick look at a class's name and the text of its `forward`, for every family that is imported."""
    if name.endswith("DecoderLayer"):
        return "residual = hidden_states" in source and "layernorm(hidden_states)" in source
    return name.endswith("Attention") and ("self.q_proj(hidden_states)" in source or _OUTPUT in source)


def with_steps(function: ast.FunctionDef) -> list[Edited] | None:
    """The function's body, or `None` if it has no statement that a step takes over. Line numbers stay."""
    if _writes_in_place(function):
        return None  # a step saves some tensors that eager code does not
    before = [ast.unparse(statement) for statement in function.body]
    after = list(before)
    for rule in (_residual_norms, _last_sum, _heads, _projections, _output):
        rule(function.body, before, after)
    if after == before:
        return None
    after = [text.replace(_ATTEND, f" = {STEPS}.attention_function(attention_interface)(") for text in after]
    opening = f"{STEPS}.begin(self)"
    if any(STAYS in text for text in after):
        opening += f"\n{STAYS} = {STEPS}.stays(self, hidden_states)"
    body = [Edited(ast.Pass(), parsed(opening, function.body[0]))]
    for statement, old, new in zip(function.body, before, after, strict=True):
        body.append(Edited(statement, [statement] if new == old else parsed(new, statement)))
    return body


# Each rule reads the statements and their text `before`, and edits their text in `after`.
def _residual_norms(body: list[ast.stmt], before: list[str], after: list[str]) -> None:
    nodes = [node for statement in body for node in ast.walk(statement)]
    operands = [side for node in nodes if isinstance(node, ast.BinOp) for side in (node.left, node.right)]
    if any(_is_name(node, "residual", ast.Load) and node not in operands for node in nodes):
        return  # it is handed to code that might write to it
    for at in range(1, len(body)):
        if before[at - 1] == "residual = hidden_states" and (norm := _NORM.fullmatch(before[at])):
            sums = at > 1 and before[at - 2] in _SUMS
            inputs = "residual, hidden_states" if sums else "hidden_states, None"
            after[at - 1 - sums : at] = [""] * (1 + sums)
            after[at] = f"residual, hidden_states = {STEPS}.residual_norm(self, {norm[1]}, {inputs})"


def _last_sum(body: list[ast.stmt], before: list[str], after: list[str]) -> None:
    for at in range(1, len(body) - 1):
        if f"{STEPS}.residual_norm(" in after[at - 1] and after[at + 1] == _SUMS[0]:
            if call := _BLOCK.fullmatch(before[at]):
                after[at : at + 2] = f"{call[1]} = {LAST_SUM}self.mlp, hidden_states, residual, {bool(call[2])})", ""


def _heads(body: list[ast.stmt], before: list[str], after: list[str]) -> None:
    q_at, k_at = (_only(before, f"self.{side}_norm(") for side in "qk")
    if q_at is None or k_at is None or before.count(_ROPE) != 1 or not q_at < k_at < before.index(_ROPE):
        return
    rope_at = before.index(_ROPE)
    for at, side, name in ((q_at, "q", "query_states"), (k_at, "k", "key_states")):
        if not _is_norm_then_transpose(body[at], name, f"self.{side}_norm"):
            return
        if any(name in text or not isinstance(s, ast.Assign) for s, text in _between(body, before, at + 1, rope_at)):
            return
    after[q_at] = after[q_at].replace("self.q_norm(", "_q_norm(")
    after[k_at] = after[k_at].replace("self.k_norm(", "_k_norm(")
    after[rope_at] = after[rope_at].replace("apply_rotary_pos_emb(", "_rope(")
    after[q_at] = f"_q_norm, _k_norm, _rope = {STEPS}.heads(self, apply_rotary_pos_emb)\n{after[q_at]}"


def _projections(body: list[ast.stmt], before: list[str], after: list[str]) -> None:
    places = {side: at for side in "qkv" if (at := _only(before, f"self.{side}_proj(hidden_states)")) is not None}
    if len(places) < 3:
        return
    first, last = min(places.values()), max(places.values())
    for statement in body[first : last + 1]:
        unsure = (isinstance(n, _MAY_NOT_RUN) or _is_name(n, "hidden_states", ast.Store) for n in ast.walk(statement))
        if not isinstance(statement, ast.Assign) or any(unsure):
            return
    for side, at in places.items():
        after[at] = after[at].replace(f"self.{side}_proj(hidden_states)", f"_{side}_proj(hidden_states)")
    replaced = any(_is_name(node, "hidden_states", ast.Store) for s in body[:first] for node in ast.walk(s))
    call = f"{STEPS}.projections(self, hidden_states, {False if replaced else STAYS})"
    after[first] = f"_q_proj, _k_proj, _v_proj = {call}\n{after[first]}"


def _output(body: list[ast.stmt], before: list[str], after: list[str]) -> None:
    if _OUTPUT in before:
        after[before.index(_OUTPUT)] = f"attn_output = {STEPS}.output(self, attn_output)"


def _only(texts: list[str], part: str) -> int | None:
    """The statement that has `part`, if the function has it exactly once."""
    counts = [text.count(part) for text in texts]
    return counts.index(1) if sum(counts) == 1 else None


def _between(body: list[ast.stmt], texts: list[str], start: int, end: int) -> zip[tuple[ast.stmt, str]]:
    return zip(body[start:end], texts[start:end], strict=True)


def _is_norm_then_transpose(statement: ast.stmt, name: str, norm: str) -> bool:
    """Whether it is `name = norm(...).transpose(1, 2)`."""
    match statement:
        case ast.Assign([ast.Name(target)], ast.Call(ast.Attribute(ast.Call(called, [_], []), "transpose"), axes, [])):
            return (target, ast.unparse(called), *map(ast.unparse, axes)) == (name, norm, "1", "2")
    return False


def _is_name(node: ast.AST, name: str, use: type) -> bool:
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, use)


def _writes_in_place(function: ast.FunctionDef) -> bool:
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(value=ast.Tuple()):
                continue  # transformers 4 collects its outputs so
            case ast.AugAssign() | ast.keyword("out" | "inplace"):
                return True
            case ast.Subscript(value, ctx=ast.Store()) if "kwargs" not in ast.unparse(value):
                return True
            case ast.Call(ast.Attribute(attr=method)) if method.endswith("_"):
                return True
    return False


def parsed(text: str, place: ast.stmt) -> list[ast.stmt]:
    statements = ast.parse(text).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
