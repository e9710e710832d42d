"""A packed weight as plain tensors, which a recording can take, and a recipe that makes the weight of them again.

A recipe holds no tensor. Two weights with equal recipes differ only in their values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.hf.quantized import bnb
from moepatch.hf.quantized.weight import PackedWeight, as_parameter, layout_of, weight_of
from moepatch.ops.formats import NESTED_GROUP
from moepatch.ops.packed import Encoding


class Ours(NamedTuple):
    encoding: Encoding
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def describes(self, weight: Any) -> bool:
        return type(weight) is PackedWeight and (weight.encoding, weight.dtype, layout_of(weight)) == self

    def parts_of(self, weight: Any) -> Sequence[Tensor] | None:
        return weight.parts if type(weight) is PackedWeight else None

    def weight(self, parts: Sequence[Tensor]) -> Tensor:
        return as_parameter(weight_of(self.encoding, tuple(parts), self.dtype, self.layout))


class Bitsandbytes(NamedTuple):
    """For a `Params4bit`."""

    encoding: Encoding
    kind: Any
    state_kind: Any
    quant_type: str
    settings: tuple[Any, ...]

    def describes(self, weight: Any) -> bool:
        """The parts' sizes are left out: a call's layouts have them, and its recording has checked those."""
        state = weight.__dict__.get("quant_state") if type(weight) is self.kind else None
        return type(state) is self.state_kind and bnb.settings_of(state) == self.settings

    def parts_of(self, weight: Any) -> Sequence[Tensor] | None:
        return bnb.parts_of(weight, weight.quant_state) if type(weight) is self.kind else None

    def weight(self, parts: Sequence[Tensor]) -> Tensor:
        (codes, scales, table, *nested), encoding, outer = parts, self.encoding, {}
        if nested:
            state = self.state_kind(nested[0], code=nested[1], blocksize=NESTED_GROUP, dtype=torch.float32)
            outer = {"state2": state, "offset": nested[2]}
        state = self.state_kind(
            scales,
            torch.Size(encoding.size[1:]),
            table,
            encoding.format.group,
            self.quant_type,
            encoding.rounding,
            **outer,
        )
        return self.kind(codes, quant_state=state, quant_type=self.quant_type, bnb_quantized=True)


Recipe = Ours | Bitsandbytes


def opened(weight: Any) -> tuple[Recipe, Sequence[Tensor]] | None:
    """`None` for any other tensor."""
    if type(weight) is PackedWeight:
        return Ours(weight.encoding, weight.dtype, layout_of(weight)), weight.parts
    state = getattr(weight, "quant_state", None) if type(weight).__name__ == "Params4bit" else None
    packed = None if state is None else bnb.packed_of(weight, state, state.dtype)
    if state is None or packed is None:
        return None
    recipe = Bitsandbytes(packed.encoding, type(weight), type(state), state.quant_type, bnb.settings_of(state))
    return recipe, packed.tensors
