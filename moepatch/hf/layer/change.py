"""Compile a `forward` with its steps, and run it in place of the one that was written."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from moepatch.hf.layer.joins import JOINABLE, Joinable
from moepatch.hf.layer.runs import with_parts
from moepatch.hf.layer.statements import STEPS, with_steps
from moepatch.hf.layer.steps import Steps
from moepatch.hf.recognise import as_written
from moepatch.patching.bodies import Redirection
from moepatch.patching.changes import ModuleChange, owner_of
from moepatch.patching.fingerprint import definitions
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site


class _StepsChange(ModuleChange):
    """It changes the function under transformers' decorators, so those stay, and so does every captured `forward`."""

    def __init__(self, module: ModuleType, name: str, function: FunctionType, body: FunctionType) -> None:
        super().__init__(module, name)
        self._forward = self._value.forward
        self._redirection = Redirection(function, f"{module.__name__}.{name}.forward", lambda _: body)

    def undo(self) -> bool:
        return self._redirection.undo()

    def displacer(self) -> str | None:
        forward = self._value.forward
        return super().displacer() if forward is self._forward else owner_of(forward)


def fuse_steps(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    """No refusal has a remedy: the modules inside are patched one by one all the same."""
    name = attribute.partition(".")[0]
    if getattr(getattr(module, name, None), "__module__", None) != module.__name__:
        return Refusal("the module's own class has been replaced")
    function = as_written(module, attribute, "transformers.modeling_layers")  # its wrapper does the checkpointing
    if isinstance(function, Refusal):
        return Refusal(function.reason)
    compiled = _compiled(inspect.getsource(module), attribute, function.__code__)
    if compiled is None:
        return Refusal("it has none of the statements that moepatch knows")
    site.stand_in = "its modules one by one"
    code, takes_later = compiled
    body = FunctionType(code, vars(module))(Steps(site))
    body.__defaults__, body.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    kind = getattr(module, name)
    rewritten = _leading_to(body, function, kind.forward) if takes_later else None
    change = _StepsChange(module, name, function, body)
    if rewritten is not None:
        JOINABLE[kind] = Joinable(site, kind.forward, function, function.__code__, rewritten)
    return change


def _leading_to(body: FunctionType, function: FunctionType, decorated: Any) -> Any:
    """A copy of the decorators around `function`, around `body` in its place."""
    if decorated is function:
        return body
    old, new = CellType(decorated.__wrapped__), CellType(_leading_to(body, function, decorated.__wrapped__))
    cells = tuple([new if cell == old else cell for cell in decorated.__closure__])
    twin = FunctionType(decorated.__code__, decorated.__globals__, None, decorated.__defaults__, cells)
    twin.__kwdefaults__ = decorated.__kwdefaults__
    return twin


@functools.lru_cache(maxsize=512)
def _compiled(source: str, attribute: str, live: CodeType) -> tuple[CodeType, bool] | None:
    """The code of a function that takes the `Steps` and returns the new `forward`; and whether that takes a `Later`."""
    written = definitions(source)[attribute]
    edited = with_steps(written)
    if edited is None or live.co_freevars:
        return None
    unchanged = _only_function_in(_maker(written, [], written.body, live.co_filename))
    if (unchanged.co_names, unchanged.co_varnames) != (live.co_names, live.co_varnames):
        return None  # the file has changed since it was imported
    parts, body, takes_later = with_parts(written, edited)
    return _maker(written, parts, body, live.co_filename), takes_later


def _maker(written: ast.FunctionDef, parts: list[ast.stmt], body: list[ast.stmt], filename: str) -> CodeType:
    """Nothing in the signature is evaluated again: the caller copies the defaults."""
    arguments = copy.deepcopy(written.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    forward = copy.copy(written)
    forward.args, forward.body, forward.decorator_list, forward.returns = arguments, body, [], None
    tree = ast.parse(f"def make({STEPS}): return forward")
    next(node for node in tree.body if isinstance(node, ast.FunctionDef)).body[:0] = [*parts, forward]
    return _only_function_in(compile(tree, filename, "exec", dont_inherit=True))


def _only_function_in(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
