"""The ops: for each its contract, its definition in plain PyTorch, and the choice of a backend.

Shape letters, here and in every backend: T tokens, K choices per token, E experts, H hidden size, I expert width.

Every op takes the `Site` of the calling patch. It returns `None` when no backend takes the call, having recorded
the reason on the site; the caller then runs the original code.
"""

from moepatch.ops.dispatch import backend_for, decline
from moepatch.ops.experts import Clamp, ExpertWeights, experts, listed_experts
from moepatch.ops.rms_norm import NormStyle, rms_norm
from moepatch.ops.rope import RopeStyle, rope
from moepatch.ops.router import route
from moepatch.ops.swiglu import swiglu

__all__ = [
    "Clamp",
    "ExpertWeights",
    "NormStyle",
    "RopeStyle",
    "backend_for",
    "decline",
    "experts",
    "listed_experts",
    "rms_norm",
    "rope",
    "route",
    "swiglu",
]
