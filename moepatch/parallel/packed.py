"""Frozen packed experts. A rank keeps the pieces of its own experts, and nothing describes the whole any more.

They become buffers outside the state dict. FSDP2 would expand a parameter to shard it, and a checkpoint would take one
rank's experts for those of all.
"""

from __future__ import annotations

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moepatch.hf.quantized.weight import PackedWeight, weight_of


def why_not_splittable(weight: PackedWeight, ranks: int) -> str | None:
    storage = weight.packed() if weight.ndim == 3 else None
    if storage is None or storage.shape is None:
        return "a packed weight does not hold a whole stack of matrices"
    if ranks > len(weight):
        return f"the width of packed experts cannot be split; use at most {len(weight)} ranks, one for each expert"
    if weight.encoding.pieces % ranks:
        return "experts that would go to different ranks were quantised together"
    return None


def keep_own(module: nn.Module, name: str, mesh: DeviceMesh) -> None:
    """Copies, so that the whole can be freed."""
    weight, ranks = getattr(module, name), mesh.size()
    count, rows, columns = weight.encoding.size
    encoding = weight.encoding._replace(size=(count // ranks, rows, columns), pieces=weight.encoding.pieces // ranks)
    parts = [part.view(ranks, -1)[mesh.get_local_rank()] for part in weight.packed().parts()]
    copies = tuple([part.to(mesh.device_type, copy=True) for part in parts])
    own = weight_of(encoding, copies, weight.dtype, ((count // ranks, *weight.shape[1:]), weight.stride(), 0))
    delattr(module, name)
    module.register_buffer(name, own, persistent=False)


def is_own(module: nn.Module, name: str, weight: Tensor) -> bool:
    """Whether it is still what `keep_own` left."""
    return isinstance(weight, PackedWeight) and name in module._buffers
