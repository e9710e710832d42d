"""Sums over the ranks of a process group or a device mesh."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from moepatch.errors import OptionError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    Ranks = dist.ProcessGroup | DeviceMesh | None


def check(group: Ranks) -> None:
    if group is not None and not (
        dist.is_available() and isinstance(group, dist.ProcessGroup | dist.device_mesh.DeviceMesh)
    ):
        raise OptionError(f"group must be a ProcessGroup that holds this rank, a DeviceMesh or None, not {group!r}")


def total(tensor: Tensor, group: Ranks) -> Tensor:
    """`None` is all ranks, or just this process outside a distributed job. `tensor` may be overwritten."""
    if not _distributed():
        return tensor
    device = tensor.device
    groups = [group] if group is None or isinstance(group, dist.ProcessGroup) else group.get_all_groups()
    for one in groups:
        served = [pair.partition(":")[0] for pair in dist.get_backend_config(one).split(",")]
        if tensor.device.type not in served:
            tensor = tensor.to(torch.device(served[0]))
        dist.all_reduce(tensor, group=one)
    return tensor.to(device)


def is_first() -> bool:
    return not _distributed() or dist.get_rank() == 0


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
