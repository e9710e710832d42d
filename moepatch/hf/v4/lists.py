"""Read the weights out of a transformers 4 list of experts, if calling its modules would do nothing more than use them.

Hooks and wrappers come and go between calls, so every call checks several hundred modules. That is why this file
reads instance dictionaries: attribute access on an `nn.Module` costs several times as much.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from moepatch import ops
from moepatch.hf import interception
from moepatch.hf.forwards import activations, mlp
from moepatch.hf.lora import linear as linear_lora
from moepatch.hf.quantized import bnb
from moepatch.hf.recognise import identify, stock_code
from moepatch.hf.v4 import listed_lora
from moepatch.ops.projection import Storage
from moepatch.patching.changes import owner_of

_MIXTRAL_EXPERT = "6c723c72ad"
"""The fingerprint of the one expert class that is not also a dense MLP."""
_CAUSES = "(sharded, offloaded or partitioned by ZeRO-3?)"


class Weights(NamedTuple):
    matrices: list[Any]
    """Gate, up and down of each expert in turn: all tensors, or all `Packed`."""
    factors: list[ops.Factors | None] | None
    """The LoRA adapter of each matrix. `None` if no adapter is in effect."""
    activation: ops.Activation


def read(experts: nn.ModuleList, *, despite_hooks: bool = False) -> Weights | str:
    """The experts' weights, or the reason why the experts must be called."""
    first: Any = experts[0]
    names = ("w1", "w3", "w2") if "w1" in first._modules else ("gate_proj", "up_proj", "down_proj")
    kind, linear_kind = type(first), _kind_of_linears(first._modules.get(names[0]))
    if reason := _why_forward_unknown(kind.forward):
        return reason
    function = activations.function_of(first.act_fn)
    if function is None:
        return f"the activation is {type(first.act_fn).__name__}, for which there is no kernel"
    if not despite_hooks:
        if reason := interception.why_not_skippable(interception.LINEAR) or activations.why_must_run(first.act_fn):
            return reason
        if linear_kind is not nn.Linear and (reason := bnb.why_linears_must_run(linear_kind)):
            return reason
    is_intercepted = linear_lora.despite_hooks if despite_hooks else interception.is_intercepted
    if kind.__call__ is not nn.Module.__call__:
        return "the experts' class has a __call__ of its own"
    known_activation = type(first.act_fn)
    matrices: list[Any] = []
    factors: list[ops.Factors | None] = []
    wrapper_kind = None
    for expert in experts:
        state = expert.__dict__
        if type(expert) is not kind or is_intercepted(expert, state):
            return f"an expert module is wrapped or hooked {_CAUSES}"
        children = state["_modules"]
        activation: Any = children.get("act_fn")
        if type(activation) is not known_activation or function != "silu":  # a GELU's function is set on the instance
            if activations.function_of(activation) != function:
                return f"an expert's activation is {type(activation).__name__}, unlike the first one's"
        if is_intercepted(activation, activation.__dict__) and (reason := activations.why_must_run(activation)):
            return reason
        for name in names:
            linear, adapter = children.get(name), None
            if type(linear) is not linear_kind:
                if type(linear) is not wrapper_kind:
                    wrapper_kind = type(linear)
                    if not listed_lora.is_wrapper(wrapper_kind):
                        return _not_a_linear(linear)
                    if reason := listed_lora.why_class_must_run(wrapper_kind):
                        return reason
                state = linear.__dict__
                found = listed_lora.read(linear, state, is_intercepted)
                if isinstance(found, str):
                    return found
                linear, adapter = state["_modules"]["base_layer"], found
                if type(linear) is not linear_kind:
                    return _not_a_linear(linear)
            factors.append(adapter)
            state = linear.__dict__
            parameters = state["_parameters"]
            if parameters.get("bias", True) is not None or is_intercepted(linear, state):
                return f"an expert's Linear has a bias or a hook {_CAUSES}"
            if linear_kind is not nn.Linear:
                matrices.append(bnb.of_linear(linear, torch.float32))
            else:  # FSDP1 keeps views of its flat parameter as plain attributes
                matrices.append(parameters["weight"] if "weight" in parameters else linear.weight)  # noqa: SIM401
    if linear_kind is not nn.Linear and not _packed_alike(matrices):
        return "the experts' 4-bit weights are not all packed in one way that moepatch knows"
    adapted = any(adapter is not None for adapter in factors)
    return Weights(matrices, factors if adapted else None, ops.Activation(function))


def storage_of(matrices: list[Any], experts: int, dtype: torch.dtype) -> Storage:
    """One projection's, from its matrices expert by expert. Packed ones stand for weights of `dtype`."""
    if not isinstance(matrices[0], ops.Packed):
        return ops.Listed(tuple(matrices), experts)
    encoding = matrices[0].encoding
    _, rows, columns = encoding.size
    encoding = encoding._replace(size=(experts, len(matrices) // experts * rows, columns), pieces=len(matrices))
    return ops.Packed(encoding, tuple([tensor for matrix in matrices for tensor in matrix.tensors]), dtype)


def _kind_of_linears(linear: Any) -> Any:
    kind = type(getattr(linear, "_modules", {}).get("base_layer", linear))
    return kind if bnb.is_linear(kind) else nn.Linear


def _packed_alike(matrices: list[ops.Packed | None]) -> bool:
    encodings = [None if matrix is None else matrix.encoding for matrix in matrices]
    return None not in encodings and encodings == [encodings[0], encodings[0], encodings[2]] * (len(matrices) // 3)


def has_adapters(experts: nn.ModuleList) -> bool:
    return any(listed_lora.is_wrapper(type(child)) for expert in experts for child in expert._modules.values())


def _not_a_linear(module: object) -> str:
    return f"an expert's projection is a {type(module).__module__}.{type(module).__name__} (an adapter or quantised?)"


@torch.compiler.assume_constant_result
def _why_forward_unknown(forward: Callable[..., Any]) -> str | None:
    """The block was recognised when it was patched, but the class of its experts is known only now."""
    forward = stock_code(forward)
    if identify(forward)[0] in (_MIXTRAL_EXPERT, *mlp.FINGERPRINTS.split()):
        return None
    return f"the experts' forward, from {owner_of(forward)}, is not one that moepatch knows"
