"""Patch a target that a trainer has overwritten with kernels of its own, and give it back on revert.

moepatch leaves other libraries' patches alone. The exception is a trainer for which the user has turned it on: verl
overwrites transformers' functions on every NPU, unasked, and keeps none of the originals.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch.patching.changes import Lifted, ModuleChange, owner_of, put_back
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change

OUTRANKED: set[str] = set()
"""The modules whose patches give way to ours."""


def over_trainer(module: ModuleType, attribute: str, make: Callable[[], Change | Refusal]) -> Change | Refusal:
    """`make()`, on stock code. If it refuses or fails, the trainer's patches stay as they were."""
    lifted: list[Lifted] = []
    try:
        for path in _in_the_way(attribute) if OUTRANKED else ():
            lifted += _lift(module, path)
        outcome = make()
        if isinstance(outcome, ModuleChange):
            outcome.lifted, lifted = lifted, []
        return outcome
    finally:
        put_back(lifted)


def _in_the_way(attribute: str) -> list[str]:
    """The target and its class; for experts, also their block, whose replacement reads the weights itself."""
    name = attribute.partition(".")[0]
    paths = [name, attribute]
    if name.endswith("Experts"):
        block = f"{name.removesuffix('Experts')}SparseMoeBlock"
        paths += [block, f"{block}.forward"]
    return paths


def _lift(module: ModuleType, path: str) -> list[Lifted]:
    name, _, method = path.partition(".")
    holder: Any = getattr(module, name, None) if method else module
    theirs = getattr(holder, "__dict__", {}).get(method or name)
    if theirs is None or owner_of(theirs) not in OUTRANKED:
        return []
    if method:  # the class may be another family's
        stock = vars(_as_written(sys.modules[holder.__module__], holder.__name__))[method]
    else:
        stock = _still_alive(module, name) or _as_written(module, name)
    setattr(holder, method or name, stock)
    return [Lifted(holder, method or name, theirs, stock)]


def _still_alive(module: ModuleType, name: str) -> type | None:
    """The very class that the module defined, by which transformers finds the modules whose output it records."""
    kinds = sys.modules["torch"].nn.Module.__subclasses__()
    return next((kind for kind in kinds if (kind.__module__, kind.__name__) == (module.__name__, name)), None)


@functools.cache
def _as_written(module: ModuleType, name: str) -> Any:
    """Run the module's own definition of a class or function once more, decorators included."""
    nodes = ast.parse(inspect.getsource(module)).body
    found: list[ast.stmt] = [n for n in nodes if isinstance(n, ast.ClassDef | ast.FunctionDef) and n.name == name]
    defined: dict[str, Any] = {}
    exec(compile(ast.Module(found, []), str(module.__file__), "exec", dont_inherit=True), vars(module), defined)
    return defined[name]
