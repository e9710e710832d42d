"""transformers' activation modules: which function each computes, and whether a kernel may skip calling it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from transformers import activations

from moepatch.hf import interception

_GELU = torch._C._nn.gelu
_NAMES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}
_FUNCTIONS: dict[type, str] = {
    nn.SiLU: "silu",
    **{getattr(activations, name): function for name, function in _NAMES.items() if hasattr(activations, name)},
}
_CODE = {kind: interception.calling(kind) for kind in (*_FUNCTIONS, nn.Sigmoid)}
_BY_NAME = {"silu": getattr(activations, "SiLUActivation", nn.SiLU), "swish": nn.SiLU, "sigmoid": nn.Sigmoid}


def function_of(module: Any) -> str | None:
    """The `Activation.function` that this module computes, or `None` if no kernel has it."""
    function = _FUNCTIONS.get(type(module))
    if function is None or "act" not in module.__dict__:
        return function
    act = module.act  # the GELU modules call what they were built with
    if function == "gelu":
        return function if act is _GELU else None
    stock = isinstance(act, functools.partial) and act.func is _GELU and act.keywords == {"approximate": "tanh"}
    return function if stock else None


def why_must_run(module: Any) -> str | None:
    """Why a kernel may not stand in for a module whose function `function_of` has named."""
    if interception.is_hooked(module):  # ZeRO-3's hooks gather parameters, and it has none
        return "the activation module has a hook, which fusing would skip"
    if interception.has_own_forward(module, module.__dict__):
        return "the activation module has a forward set on the instance"
    return interception.why_not_skippable(_CODE[type(module)])


def why_named_must_run(name: str) -> str | None:
    """For code that makes its activation module on every call, as `ACT2FN[name]`."""
    if name not in _BY_NAME or not _still_makes(name):
        return f"the activation {name} is not the stock SiLU or sigmoid"
    return interception.why_not_skippable(_CODE[_BY_NAME[name]])


@torch.compiler.assume_constant_result
def _still_makes(name: str) -> bool:
    return activations.ACT2FN.get(name) is _BY_NAME[name]
