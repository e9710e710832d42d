"""Split a model that verl is about to shard, and keep its checkpoints in verl's own layout."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from moepatch.errors import OptionError
from moepatch.hf.handover import layers_of
from moepatch.hf.quantized.loaded import packed_weights
from moepatch.parallel import expert_parallelize
from moepatch.patching import state


def split(model: nn.Module, degree: int, fsdp_kwargs: dict[str, Any]) -> str:
    """Adjacent ranks, which share a node, share the experts. FSDP2 shards those over the rest of verl's mesh."""
    verl_mesh = fsdp_kwargs["mesh"]
    *replicas, shards = verl_mesh.shape
    if shards % degree:
        raise OptionError(f"it must divide the {shards} ranks over which FSDP shards the model")
    if any(packed_weights(model)):
        raise OptionError("the model has packed weights, which verl's loading of its state dict would lose")
    names = (*["ddp"] * len(replicas), "expert_fsdp")
    mesh = init_device_mesh(verl_mesh.device_type, (*replicas, shards // degree, degree), mesh_dim_names=(*names, "ep"))
    expert_parallelize(model, mesh["ep"])
    options = {
        **fsdp_kwargs,
        "mesh": mesh[names],
        # The experts' inputs are inside a layer, where some routers keep their scores in fp32.
        "mp_policy": dataclasses.replace(fsdp_kwargs["mp_policy"], cast_forward_inputs=False),
        "shard_placement_fn": lambda parameter: _even_axis(parameter, shards // degree),
    }
    for module in _parallel_modules(model):
        fully_shard(module, **options)
    first, *others = state.sharded(model)
    return f"{1 + len(others)} layers of {first.experts} experts on {degree} ranks, FSDP over {shards // degree}"


def _even_axis(parameter: Any, parts: int) -> Shard:
    """A rank may hold fewer experts than FSDP has parts, and padding them would multiply what it gathers."""
    shape = parameter.to_local().shape
    return Shard(next((axis for axis, size in enumerate(shape) if size % parts == 0), 0))


def _parallel_modules(model: nn.Module) -> list[nn.Module]:
    """The experts, or PEFT's outermost wrapper of them, whose factors are sharded in the same way."""
    if state.PARALLEL in vars(layers_of(model)[-1]):
        return [model]
    return list(dict.fromkeys(module for child in model.children() for module in _parallel_modules(child)))


@contextlib.contextmanager
def verl_layout(model: nn.Module, optimizer: torch.optim.Optimizer | None, mesh: DeviceMesh) -> Iterator[None]:
    """Inside, state dicts hold the experts as verl would have sharded them over `mesh`, going out and coming in.

    verl saves each rank's shards as they are, and its merger joins them in the order of the ranks. In that layout a
    checkpoint does not depend on the degree, or on moepatch. One tensor at a time is whole on the device.
    """
    placements = (*[Replicate()] * (mesh.ndim - 1), Shard(0))
    modules: list[Any] = _parallel_modules(model)
    for module in modules:
        module.reshard()  # so that its parameters are those of the optimizer
    experts = {id(parameter) for module in modules for parameter in module.parameters()}

    def outward(value: Any, parameter: Any) -> Tensor:
        whole = value.detach().to(mesh.device_type).full_tensor()
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to("cpu", copy=True)

    def inward(value: DTensor, parameter: Any) -> Tensor:
        if value.placements != placements or value.device_mesh.shape != mesh.shape:
            raise OptionError("the checkpoint's experts are not sharded over this job's FSDP mesh (another fsdp_size?)")
        # An unpickled mesh names the process groups of the job that saved it.
        ours = DTensor.from_local(value.to_local(), mesh, placements, shape=value.shape, stride=value.stride())
        part = distribute_tensor(ours.full_tensor(), parameter.device_mesh, parameter.placements, src_data_rank=None)
        return part.to(parameter.device, copy=True)

    def of_module(convert: Callable[[DTensor, Any], Tensor]) -> Callable[..., None]:
        def hook(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for name, parameter in module.named_parameters(prefix.rstrip(".")):
                if isinstance(state.get(name), DTensor):
                    state[name] = convert(state[name], parameter)

        return hook

    def of_optimizer(convert: Callable[[DTensor, Any], Tensor]) -> Callable[..., dict[str, Any]]:
        def hook(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            state = dict(saved["state"])  # its entries are the optimizer's own, and must not change
            for listed, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
                for index, parameter in zip(listed["params"], group["params"], strict=True):
                    if id(parameter) in experts and index in state:
                        entries = state[index].items()
                        state[index] = {k: convert(v, parameter) if isinstance(v, DTensor) else v for k, v in entries}
            return {**saved, "state": state}

        return hook

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_state_dict_post_hook(of_module(outward)))
            hooks.enter_context(module.register_load_state_dict_pre_hook(of_module(inward)))
        if optimizer is not None:
            hooks.enter_context(optimizer.register_state_dict_post_hook(of_optimizer(outward)))
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(of_optimizer(inward)))
        yield
