"""Clip by the norm of the whole model, whose gradients lie on different meshes or on none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moepatch.errors import OptionError


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of DTensors and plain tensors. Call it on every rank.

    A plain gradient counts once, as being the same on all ranks.

    Returns:
        The norm before clipping: a plain scalar of at least fp32, the same on every rank.
    """
    order = float(norm_type)
    if not order > 0:
        raise OptionError(f"norm_type must be positive or inf, not {norm_type!r}")
    groups: dict[Any, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        grad = parameter.grad
        if isinstance(grad, DTensor):
            if any(placement.is_partial() for placement in grad.placements):
                raise OptionError("a gradient is a partial sum, which has no norm until it is reduced")
            dims = tuple(dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())
            groups.setdefault((grad.device_mesh, dims, grad.device, grad.dtype), []).append(grad.to_local())
        elif grad is not None:
            groups.setdefault((None, (), grad.device, grad.dtype), []).append(grad)
    if not groups:
        return torch.tensor(0.0)
    norms = [_norm(grads, order, mesh, dims) for (mesh, dims, *_), grads in groups.items()]
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the norm of the gradients is {total.item()}, so they cannot be clipped")
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    for grads in groups.values():
        torch._foreach_mul_(grads, factor.to(grads[0].device))
    return total


def _norm(grads: list[Tensor], order: float, mesh: Any, dims: tuple[int, ...]) -> Tensor:
    """Of tensors that are sharded along the same dimensions of one mesh. A rank's shard may be empty."""
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    filled = [grad for grad in grads if grad.numel()] or [grads[0].new_zeros(1)]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(filled, order, dtype=dtype)), order)
    for dim in dims:
        # Offloaded gradients are on the CPU, which the mesh's backend may not serve. A sum keeps NaN; a max may not.
        norms = torch.zeros(mesh.size(dim), dtype=dtype, device=mesh.device_type)
        norms[mesh.get_local_rank(dim)] = norm
        dist.all_reduce(norms, group=mesh.get_group(dim))
        norm = torch.linalg.vector_norm(norms, order)
    return norm
