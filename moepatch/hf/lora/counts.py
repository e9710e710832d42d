"""The `lora` group's share of a call. The experts op itself counts on the experts' site."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.patching.site import Site, site_of

EXPERTS_DECLINED = "the experts did not run fused; their own patch gives the reason"


def fused(site: Site, result: Tensor) -> Tensor:
    backend = ops.backend_for(site, result)
    if backend is None:  # another thread has just changed the options
        return result
    if is_dynamo_compiling():
        return _count(result, site.target, backend)
    site.count_call(backend)
    return result


def left_to_peft(site: Site, reason: str, *, expected: bool) -> None:
    """It is `expected` where it is the user's choice, or where the experts' own patch warns of it."""
    ops.decline(site, reason, expected=expected)


@torch.library.custom_op("moepatch::count_lora", mutates_args=())
def _count(result: Tensor, target: str, backend: str) -> Tensor:
    """Count a compiled call. The result passes through, or the compiler would drop the op as dead code."""
    site_of(target).count_call(backend)
    return result.clone()


_count.register_fake(lambda result, target, backend: torch.empty_like(result))
_count.register_autograd(lambda ctx, grad: (grad, None, None))
