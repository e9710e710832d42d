"""What tile choice needs to know about a GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from moepatch.patching.gates import satisfies
from moepatch.patching.options import wants_gluon

INTERPRETED = not isinstance(tl.sigmoid, JITFunction)
"""Triton reads TRITON_INTERPRET as it is imported; setting the variable later changes nothing that we can use."""
GLUON_RELEASES = ">=3.6,<3.10"
"""Gluon is experimental and leaves all synchronisation to us. A release gets it only after the stress tests."""
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
"""The most that one program may use, from the CUDA programming guide. Every other card has 99."""


class Gpu(NamedTuple):
    capability: int
    """80 for an A100, 90 for an H100."""
    processors: int
    l2_bytes: int
    interpreted: bool = False
    gluon: bool = False
    """Whether the kernels in `hopper` may run."""

    @property
    def shared_kib(self) -> int:
        return _SHARED_KIB.get(self.capability, 99)

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90


def gpu_of(tensor: torch.Tensor) -> Gpu:
    """A meta tensor stands in for one on the current device."""
    return _describe(torch.device("cuda", torch.cuda.current_device()) if tensor.is_meta else tensor.device)


@functools.cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        # The interpreter takes Hopper's path, on so few processors that persistent loops go round.
        return Gpu(90, 3, 50 * 2**20, interpreted=True)
    properties = torch.cuda.get_device_properties(device)
    return real_gpu(
        10 * properties.major + properties.minor, properties.multi_processor_count, properties.L2_cache_size
    )


def real_gpu(capability: int, processors: int, l2_bytes: int) -> Gpu:
    gluon = capability == 90 and not INTERPRETED and has_known_gluon() and wants_gluon()
    return Gpu(capability, processors, l2_bytes, gluon=gluon)


def has_known_gluon() -> bool:
    return satisfies(triton.__version__, GLUON_RELEASES)
