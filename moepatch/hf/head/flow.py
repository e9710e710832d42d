"""Follow the logits through a function's source, to see whether `PendingLogits` can stand in for them.

The heads' `forward`s differ in every family and release, and only in parts that run unchanged. So they are recognised
by what they do with the logits, and not by a fingerprint. This needs neither torch nor transformers.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from moepatch.patching.fingerprint import fingerprint

LOSS_MODULE, LOSS_FUNCTION = "transformers.loss.loss_utils", "ForCausalLMLoss"
MODELS_LOSS = "self.loss_function"
_HEAD = "self.lm_head"
_TANH = "torch.tanh"
_METHODS = ("float", "contiguous", "view", "reshape")


class Flow(NamedTuple):
    callees: tuple[str, ...]
    """The dotted names of what takes the logits and makes a loss of them. Others may rebind those at any time."""
    unknown: str | None
    """The first piece of code that needs real logits."""
    calls_tanh: bool = False
    """The function itself hands the logits to `torch.tanh`, as a soft cap does."""
    children: tuple[tuple[str, str], ...] = ()
    """The model's modules that the logits pass through: each one's attribute, and the name of its class."""


def follow(defined: dict[str, ast.FunctionDef], name: str, parameter: str | None = None) -> Flow:
    """From `parameter` of the function `name`; without one, from its calls of `self.lm_head`."""
    return _Reader(defined, name, parameter).read()


class _Reader:
    """A name that holds the logits anywhere counts as holding them everywhere, which errs towards refusing."""

    def __init__(self, defined: dict[str, ast.FunctionDef], name: str, parameter: str | None) -> None:
        function, self._owner = defined[name], name.rpartition(".")[0]
        self._in_model = parameter is None
        self._others = {name: other for name, other in defined.items() if other is not function}
        self._nodes = [node for statement in function.body for node in ast.walk(statement)]
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._names: list[tuple[str, bool]] = [(parameter, False)] if parameter else []
        """Each with whether it is an output or tuple that has the logits in it."""
        self._callees: list[str] = []
        self._calls_tanh = False
        self._children: dict[str, str] = {}

    def read(self) -> Flow:
        unknown = [self._escape(node) for node in self._nodes] if self._in_model else []
        unknown += [self._read(node, False) for node in self._nodes if self._in_model and _calls(node) == _HEAD]
        for name, packed in self._names:  # grows as assignments are found
            reads = [n for n in self._nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)]
            unknown += [self._read(node, packed) for node in reads]
            unknown += [n for n in self._nodes if isinstance(n, ast.AugAssign) and ast.unparse(n.target) == name]
        first = next((node for node in unknown if node is not None), None)
        code = None if first is None else ast.unparse(first).partition("\n")[0][:60]
        return Flow(tuple(dict.fromkeys(self._callees)), code, self._calls_tanh, tuple(self._children.items()))

    def _escape(self, node: ast.AST) -> ast.AST | None:
        """The forward gets a view of the model as `self`, which code that we have not read must not see."""
        if _calls(node) == "super":
            return node
        parent = self._parents.get(node)
        if isinstance(node, ast.Name) and node.id == "self" and not isinstance(parent, ast.Attribute):
            callee = _calls(parent) or ""
            return None if callee in ("getattr", "hasattr") or self._leaves_head_alone(callee) else parent
        if isinstance(node, ast.Attribute) and ast.unparse(node) == _HEAD:
            called = isinstance(parent, ast.Call) and parent.func is node and len(parent.args) == 1
            called = called and not getattr(parent, "keywords", None)
            return None if called or (isinstance(parent, ast.Attribute) and parent.attr == "weight") else parent
        return None

    def _leaves_head_alone(self, helper: str) -> bool:
        if helper not in self._others:
            return False
        return not any(
            "lm_head" in ast.unparse(self._others[name]) for name in fingerprint(self._others, helper).covers
        )

    def _read(self, node: ast.AST, packed: bool) -> ast.AST | None:
        """The product is put off until the loss, so it must not be moved into or out of `no_grad` or `autocast`."""
        around = node
        while around in self._parents:
            around = self._parents[around]
            if isinstance(around, ast.With | ast.FunctionDef):
                return around
        return self._use(node, packed)

    def _use(self, node: ast.AST, packed: bool) -> ast.AST | None:
        """The code around `node` that is not understood, if any."""
        parent = self._parents[node]
        match parent:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                if (name, packed) not in self._names:
                    self._names.append((name, packed))
                return None
            case ast.Return() if self._in_model or self._owner:  # the model, or one of its modules
                return None
            case ast.IfExp() if parent.test is not node:
                return self._use(parent, packed)
            case ast.BinOp(op=ast.Add()) if packed:
                return self._use(parent, True)
            case _ if packed:
                return parent
            case ast.Tuple():
                return self._use(parent, True)
            case ast.BinOp(op=ast.Div() | ast.Mult()) if parent.left is node:
                return self._use(parent, False)
            case ast.Subscript(ctx=ast.Load()) if parent.value is node:
                return self._use(parent, False)
            case ast.Attribute(attr="device" | "shape" | "size"):
                return None
            case ast.Attribute(attr=method) if isinstance(call := self._parents[parent], ast.Call):
                plain = call.func is parent and not call.keywords
                return self._use(call, False) if plain and method in _METHODS else call
            case ast.Call() | ast.keyword():
                return self._passed(node)
        return parent

    def _passed(self, node: ast.AST) -> ast.AST | None:
        parent = self._parents[node]
        keyword = parent.arg if isinstance(parent, ast.keyword) else None
        call = self._parents[parent] if isinstance(parent, ast.keyword) else parent
        assert isinstance(call, ast.Call)
        callee, first = ast.unparse(call.func), bool(call.args) and call.args[0] is node
        if keyword == "logits" and "Output" in callee:
            return self._use(call, True)
        if first and len(call.args) == 1 and not call.keywords:
            if callee == _TANH:
                self._calls_tanh = True
                return self._use(call, False)
            if self._in_model and self._passes_through(callee):
                return self._use(call, False)
        if callee in self._others and first:
            inner = follow(self._others, callee, self._others[callee].args.args[0].arg)
            self._callees += [callee, *inner.callees]
            self._calls_tanh = self._calls_tanh or inner.calls_tanh
            return call if inner.unknown else None
        if callee == MODELS_LOSS and self._in_model and (first or keyword == "logits"):
            self._callees.append(callee)
            return None
        made_by = {_calls(n.value) for n in self._nodes if isinstance(n, ast.Assign) and _binds(n, callee)}
        loss = (made_by.pop() if len(made_by) == 1 else None) or _calls(call.func) or callee
        if first and loss.rpartition(".")[2] in ("cross_entropy", "CrossEntropyLoss"):
            self._callees.append(loss)
            return None
        return call

    def _passes_through(self, callee: str) -> bool:
        """Whether the model builds this module from a class of the same file, whose forward can be followed."""
        constructor = self._others.get(f"{self._owner}.__init__")
        if constructor is None or not callee.startswith("self.") or callee.count(".") != 1:
            return False
        kinds = [_calls(n.value) for n in ast.walk(constructor) if isinstance(n, ast.Assign) and _binds(n, callee)]
        forward = self._others.get(f"{kinds[0]}.forward") if len(kinds) == 1 else None
        if forward is None or len(forward.args.args) != 2:
            return False
        inner = follow(self._others, f"{kinds[0]}.forward", forward.args.args[1].arg)
        if inner.unknown or inner.callees:
            return False
        self._children[callee.removeprefix("self.")] = str(kinds[0])
        return True


def _calls(node: ast.AST | None) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def _binds(assignment: ast.Assign, name: str) -> bool:
    return any(ast.unparse(target) == name for target in assignment.targets)
