"""What a module of stacked experts computes, and where its parameters are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf.quantized import bnb
from moepatch.hf.quantized.weight import PackedWeight
from moepatch.ops.experts import Gate, PostNorm
from moepatch.ops.projection import Storage
from moepatch.patching.site import Fallback


class Description(NamedTuple):
    """It holds no tensor. Those are read on every call: FSDP regathers them, and PEFT substitutes its own."""

    activation: ops.Activation | Gate
    gated: bool = True
    transposed: bool = False
    """The matrices are [E, inputs, outputs]."""
    interleaved: bool = False
    biased: bool = False
    post_norm: PostNorm | None = None
    in_fp32: bool = False
    """The module widens its input and its weights to fp32."""
    sorted_rows: bool = False
    """Its own code must see the rows sorted by expert, as under `grouped_mm`."""
    flat_width: int | None = None
    """DBRX's I. Its gate, up and down matrices are three tensors of [E x I, H], in a child module."""
    declined: Fallback | None = None
    """Why its original code must run for now. A checkpoint's recomputation goes on all the same, if its forward did."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the parameters within the module: the up matrices, the down matrices, and then any others."""
        if self.flat_width is not None:
            return "mlp.w1", "mlp.w2", "mlp.v1"
        up = "gate_up_proj" if self.gated else "up_proj"
        return (up, "down_proj", f"{up}_bias", "down_proj_bias") if self.biased else (up, "down_proj")

    @property
    def runs_own_code(self) -> bool:
        return self.post_norm is not None or not isinstance(self.activation, ops.Activation)

    def tensors(self, module: Any) -> list[Any]:
        """In the order of `names`, with `None` for one that the module lacks."""
        if self.flat_width is not None:
            return [module.mlp.w1, module.mlp.w2, module.mlp.v1]
        if "parametrizations" in module._modules:
            return [_parametrized(module, name) for name in self.names]
        return [getattr(module, name, None) for name in self.names]

    def experts(
        self, tensors: Sequence[Tensor], up_lora: ops.LowRank | None = None, down_lora: ops.LowRank | None = None,
        all_local: bool = False,
    ) -> ops.Experts:  # fmt: skip
        """What the op takes, given `tensors` or a rank's shares of them."""
        if self.in_fp32:
            tensors = [tensor.float() for tensor in tensors]
        if self.flat_width is not None:
            gate, down, up = [_by_expert(tensor, self.flat_width) for tensor in tensors]
            projections = ops.Projection(ops.Paired(gate, up)), ops.Projection(ops.Dense(down, True))
        else:
            projections = (
                ops.Projection(_storage(tensors[0], self.transposed), tensors[2] if self.biased else None, up_lora),
                ops.Projection(_storage(tensors[1], self.transposed), tensors[3] if self.biased else None, down_lora),
            )
        return ops.Experts(*projections, self.activation, self.gated, self.interleaved, self.post_norm, all_local)


def why_declined(found: Description | Fallback) -> Fallback | None:
    return found if isinstance(found, Fallback) else found.declined


def _parametrized(module: Any, name: str) -> Any:
    packed = None if is_dynamo_compiling() else bnb.behind_parametrization(module, name)
    return getattr(module, name, None) if packed is None else packed


def _storage(matrices: Tensor, transposed: bool) -> Storage:
    """The op declines a packed weight that comes as `Dense`."""
    packed = matrices.packed(transposed) if type(matrices) is PackedWeight and not is_dynamo_compiling() else None
    return ops.Dense(matrices, transposed) if packed is None else packed


def _by_expert(flat: Tensor, width: int) -> Tensor:
    """A tensor that is partitioned stays as it is, and the op declines it."""
    return flat.unflatten(0, (-1, width)) if flat.ndim == 2 and flat.shape[0] % width == 0 else flat
