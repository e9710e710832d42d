"""What `ops.dispatch` calls: one function per op, and `declines`."""

from moepatch.npu.experts import experts
from moepatch.npu.head import cross_entropy, token_log_probs
from moepatch.npu.limits import declines
from moepatch.npu.rms_norm import rms_norm
from moepatch.npu.rope import rope
from moepatch.npu.router import route
from moepatch.npu.swiglu import gated_activation

__all__ = [
    "cross_entropy",
    "declines",
    "experts",
    "gated_activation",
    "rms_norm",
    "rope",
    "route",
    "token_log_probs",
]
