"""Read the 4-bit weights that bitsandbytes holds: in a `Linear4bit`, or behind its parametrization.

`None` stands for a weight that only bitsandbytes' own code can read. Only `quantise` imports that package.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from moepatch.errors import OptionError
from moepatch.hf import interception
from moepatch.hf.quantized.weight import PackedWeight, weight_of
from moepatch.ops.formats import NESTED_GROUP, Bnb4
from moepatch.ops.packed import Encoding, Packed
from moepatch.patching.changes import owner_of

GROUP = 64
"""bitsandbytes' default, which transformers uses too."""
_LINEARS, _FUNCTIONS = "bitsandbytes.nn.modules", "bitsandbytes.functional"
_STATE = {"absmax", "shape", "code", "dtype", "blocksize", "quant_type", "offset", "state2", "nested"}
"""A state with any other attribute that is set, as after repacking for a CPU, means another layout."""


def packed_of(codes: Tensor, state: Any, dtype: torch.dtype) -> Packed | None:
    """`state` is the `QuantState` of a matrix or a stack of them, and `dtype` that of the weight."""
    attributes = getattr(state, "__dict__", {})
    if not attributes.keys() >= _STATE or any(attributes[name] for name in attributes.keys() - _STATE):
        return None
    # With one row of codes, bitsandbytes transposes what it has decoded.
    if state.quant_type not in ("nf4", "fp4") or len(state.shape) not in (2, 3) or codes.shape[1:] != (1,):
        return None
    if state.nested and (state.state2.blocksize != NESTED_GROUP or not isinstance(state.offset, Tensor)):
        return None
    size: Any = (1, *state.shape)[-3:]
    packed = Packed(Encoding(Bnb4(state.blocksize, state.nested), size, 1, state.dtype), parts_of(codes, state), dtype)
    return packed if packed.shape is not None else None


def parts_of(codes: Tensor, state: Any) -> tuple[Any, ...]:
    parts = _as_bytes(codes), state.absmax, state.code
    return (*parts, state.state2.absmax, state.state2.code, state.offset) if state.nested else parts


def settings_of(state: Any) -> tuple[Any, ...]:
    """All that `packed_of` reads of a state, but for its tensors."""
    others = [name for name, value in state.__dict__.items() if name not in _STATE and value]
    nested = state.nested and state.state2.blocksize
    return state.shape, state.dtype, state.blocksize, state.quant_type, nested, others


def quantise(matrix: Tensor, kind: str, *, nested: bool) -> Packed:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(matrix.contiguous(), blocksize=GROUP, compress_statistics=nested, quant_type=kind)
    packed = packed_of(codes, state, matrix.dtype)
    if packed is None:
        raise OptionError("this release of bitsandbytes packs weights in a way that moepatch does not know")
    return packed


def _as_bytes(codes: Tensor) -> Tensor:
    """A plain tensor, since each operator on a `Params4bit` runs Python. For FSDP its bytes may pose as floats."""
    with torch._C.DisableTorchFunctionSubclass():
        return codes.detach() if codes.dtype is torch.uint8 else codes.detach().view(torch.uint8)


def is_linear(kind: type) -> bool:
    return kind.__name__ == "Linear4bit" and kind.__module__ == _LINEARS


def why_linears_must_run(kind: type) -> str | None:
    return _code_of(kind).why_replaced()


@functools.cache
def _code_of(kind: type) -> interception.BypassedCode:
    roots = (kind, "forward"), (kind, "__call__"), (sys.modules["bitsandbytes"], "matmul_4bit")
    # What its module has imported from the rest of the package would be taken for somebody's replacement.
    imported = {name for name, value in vars(sys.modules[_LINEARS]).items() if owner_of(value) == _FUNCTIONS}
    return interception.BypassedCode(f"{_LINEARS}.Linear4bit", *roots, leaving=imported)


def of_linear(module: Any, dtype: torch.dtype) -> Packed | None:
    """The weight of a `Linear4bit` whose input has `dtype`, which is then also that of its result."""
    weight = module.__dict__["_parameters"].get("weight")
    state = None if weight is None else weight.__dict__.get("quant_state")
    return None if state is None else packed_of(weight, state, dtype)


def behind_parametrization(module: Any, name: str) -> PackedWeight | None:
    """As axolotl leaves stacked experts. Reading the attribute would expand them, and autograd would keep that copy."""
    steps = module._modules["parametrizations"]._modules.get(name)
    if steps is None or len(steps) != 1:
        return None
    step = steps[0]
    kind: Any = type(step)
    if (kind.__module__, kind.__name__) != ("bitsandbytes.nn.parametrize", "Bnb4bitParametrization"):
        return None
    if interception.is_intercepted(step, step.__dict__) or _parametrization_code(kind).why_replaced():
        return None
    packed = packed_of(steps.original, step.quant_state, step.quant_state.dtype)
    if packed is None or len(step.quant_state.shape) != 3:
        return None
    return weight_of(packed.encoding, packed.tensors, packed.dtype)


@functools.cache
def _parametrization_code(kind: type) -> interception.BypassedCode:
    return interception.BypassedCode(kind.__name__, (sys.modules[_FUNCTIONS], "dequantize_4bit"))
