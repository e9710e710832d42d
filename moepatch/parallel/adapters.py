"""PEFT's wrappers around expert-parallel experts. PEFT's code cannot read shards, so each gets methods of ours."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from moepatch.errors import OptionError
from moepatch.hf import captures, handover, interception, lora
from moepatch.hf.experts.description import Description
from moepatch.hf.lora import stacked
from moepatch.hf.quantized.weight import HOW_TO_MERGE, PackedWeight
from moepatch.ops.scalars import as_float, not_a_number
from moepatch.patching.gates import Refusal

ADD_FIRST = "Add or load every adapter on the experts before expert_parallelize."
_SEVERAL = "several adapters are active, and expert parallelism takes one at a time"
_OURS = "_moepatch_parallel_wrapper"


def is_adapter(module: object) -> bool:
    """One of PEFT's wrappers around a layer."""
    return any(kind.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for kind in type(module).__mro__)


def why_unsupported(wrappers: Sequence[Any], description: Description) -> str | None:
    """`wrappers` are all those around one experts module."""
    free = set(description.names[:2])
    for wrapper in wrappers:
        kind = type(wrapper)
        if (kind.__module__, kind.__name__) != (lora.MODULE, "ParamWrapper"):
            return f"{kind.__name__} wraps it, and the only adapter that can be split is LoRA by target_parameters"
        if wrapper.parameter_name not in free or wrapper.num_experts == 1:
            return f"its {wrapper.parameter_name} has an adapter, and only a stack of expert matrices may have one"
        free.remove(wrapper.parameter_name)
        helpers = stacked.recognised_helpers()
        if isinstance(helpers, Refusal):
            return f"PEFT's ParamWrapper is not one that moepatch knows: {helpers.reason}"
        if interception.has_own_forward(wrapper, vars(wrapper)):
            return f"{captures.owner(wrapper)} has set a forward on its adapter"
        if reason := interception.overridden(wrapper, tuple(helpers.items())):
            return f"PEFT's ParamWrapper is not one that moepatch knows: {reason}"
        if reason := _why_cannot_run(wrapper):
            return reason
    return None


def take_over(wrapper: nn.Module, name: str) -> None:
    """On the instance, like the experts' forward. A deep copy of a `partial` leads to the copy of the wrapper."""
    vars(wrapper).update(
        {
            _OURS: True,
            "forward": functools.partial(_forward, wrapper, name),
            "get_delta_weight": functools.partial(_delta_weight, wrapper),
            "merge": functools.partial(_merge, wrapper),
        }
    )


def is_taken_over(wrapper: nn.Module) -> bool:
    return _OURS in vars(wrapper)


def _why_cannot_run(wrapper: Any) -> str | None:
    active = stacked.in_effect(wrapper)
    if len(active) > 1:
        return _SEVERAL
    return not_a_number("an adapter's scale") if active and as_float(wrapper.scaling[active[0]]) is None else None


@torch.compiler.disable
def _forward(wrapper: Any, name: str, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    active = stacked.in_effect(wrapper)
    if not active:  # PEFT's own code then only calls the experts
        return type(wrapper).forward(wrapper, x, *args, **kwargs)
    wrapper._check_forward_args(x, *args, **kwargs)
    if reason := _why_cannot_run(wrapper):
        raise OptionError(f"the expert-parallel {name or 'model'} cannot run: {reason}")
    kwargs[handover.KEYWORD] = stacked.Adapter(wrapper, active[0], kwargs.get(handover.KEYWORD))
    return wrapper.base_layer(x, *args, **kwargs)


def _weight_to_merge_into(wrapper: Any) -> Any:
    weight = wrapper.get_param()
    if isinstance(weight, PackedWeight):
        raise OptionError(f"{wrapper.parameter_name} is quantised, and rounding would lose its adapter. {HOW_TO_MERGE}")
    return weight


def _delta_weight(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
    """What a merge adds to the weight, sharded as that is. The factors are gathered, and the delta never is."""
    weight = _weight_to_merge_into(wrapper)
    mesh = weight.device_mesh
    a, b = wrapper.lora_A[adapter_name].weight, wrapper.lora_B[adapter_name].weight
    if not isinstance(a, DTensor) or not isinstance(b, DTensor):
        raise OptionError(f"the adapter {adapter_name!r} is not sharded with its experts. {ADD_FIRST}")
    on_device: list[Any] = [factor.detach().to(mesh.device_type) for factor in (a, b)]
    a, b = stacked.by_expert(on_device[0].full_tensor(), on_device[1].full_tensor(), wrapper.num_experts)
    rows, columns = (a, b) if stacked.a_spans_rows(wrapper) else (b, a)

    def own_part(factor: Tensor, rank_axis: int) -> Tensor:
        placements = [Replicate() if getattr(one, "dim", None) == rank_axis else one for one in weight.placements]
        return distribute_tensor(factor.contiguous(), mesh, placements, src_data_rank=None).to_local()

    delta = (own_part(rows.mT, 2) @ own_part(columns, 1)).mul_(wrapper.scaling[adapter_name])
    sharded = DTensor.from_local(delta, mesh, weight.placements, shape=weight.shape, stride=weight.stride())
    return sharded.to(weight.device, weight.dtype)


def _merge(wrapper: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    """PEFT's safe merge assigns to `.data`, which leaves a DTensor's values as they were."""
    if safe_merge:
        merged = _weight_to_merge_into(wrapper).detach()
        for name in wrapper.active_adapters if adapter_names is None else adapter_names:
            if name in wrapper.lora_A and name not in wrapper.merged_adapters:
                merged = merged + _delta_weight(wrapper, name)
        broken = (~merged.to_local().isfinite()).any().to(merged.device_mesh.device_type, torch.int32)
        for group in merged.device_mesh.get_all_groups():
            torch.distributed.all_reduce(broken, group=group)
        if broken:
            raise ValueError(f"merging would put NaN or inf into {wrapper.parameter_name}: the adapter is broken")
    type(wrapper).merge(wrapper, safe_merge=False, adapter_names=adapter_names)
