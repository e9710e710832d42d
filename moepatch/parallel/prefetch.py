"""Have FSDP2 gather the next layer before this one's dispatcher waits for the device.

FSDP2 has no forward prefetch by default. It overlaps a gather with the layer before only because the host runs ahead
of the device, which a host sync in every layer prevents.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moepatch.errors import OptionError
from moepatch.patching import state


def set_fsdp_prefetch(model: nn.Module) -> None:
    """Make each layer start FSDP2's gathers for the layer that runs next, experts included, forward and backward.

    Call it once on every rank, after `fully_shard`. It changes no result, and holds one more gathered layer.

    Raises:
        OptionError: If no `nn.ModuleList` of the model holds a layer that is sharded and has expert-parallel experts.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"model must be a Module, not {type(model).__name__}")
    stacks = _stacks(model)
    if not stacks:
        raise OptionError(
            f"{type(model).__name__} has no list of layers that are both expert-parallel and sharded by FSDP2. "
            "Call expert_parallelize, then fully_shard on each layer, and then set_fsdp_prefetch."
        )
    for layers in stacks:
        for index, layer in enumerate(layers):
            # Nobody comes before the first layer of a pass, so that one fetches its own experts too.
            own = _units(layer)[1:]
            forward = (own if index == 0 else []) + (_units(layers[index + 1]) if index + 1 < len(layers) else [])
            backward = (own if index + 1 == len(layers) else []) + (_units(layers[index - 1]) if index else [])
            if forward:
                layer.register_forward_pre_hook(functools.partial(_aim_forward, forward), prepend=True)
            if backward:
                layer.set_modules_to_backward_prefetch(backward)


def _stacks(module: nn.Module) -> list[list[Any]]:
    """For each outermost `nn.ModuleList` around expert-parallel experts, the outermost FSDP2 unit of each entry."""
    if not any(state.PARALLEL in vars(inner) for inner in module.modules()):
        return []
    if not isinstance(module, nn.ModuleList):
        return [stack for child in module.children() for stack in _stacks(child)]
    layers = [units[0] for entry in module if (units := _units(entry))]
    return [layers] if layers else []


def _units(module: nn.Module) -> list[Any]:
    """A layer comes before its experts, as it is needed before them."""
    return [inner for inner in module.modules() if isinstance(inner, FSDPModule)]


@torch.compiler.disable
def _aim_forward(targets: list[FSDPModule], layer: Any, args: object) -> None:
    """FSDP2 takes reentrant checkpointing's recomputation for a forward.

    It would gather layers whose backward is over, and hold them all until the end of the pass.
    """
    layer.set_modules_to_forward_prefetch(targets if torch._C._current_graph_task_id() == -1 else [])
