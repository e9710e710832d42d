"""The `triton` backend: the ops of `moepatch.ops` on NVIDIA GPUs, or on CPU tensors in Triton's interpreter.

No kernel uses a float atomic, reads a value back to the host, tunes itself, or specialises on the token count.
Only the cross-entropy waits for the device, to learn which tokens it can skip.
"""

from moepatch.cuda.experts import experts, listed_experts
from moepatch.cuda.head import cross_entropy, token_log_probs
from moepatch.cuda.limits import declines
from moepatch.cuda.rms_norm import rms_norm
from moepatch.cuda.rope import rope
from moepatch.cuda.router import route
from moepatch.cuda.swiglu import swiglu

__all__ = [
    "cross_entropy",
    "declines",
    "experts",
    "listed_experts",
    "rms_norm",
    "rope",
    "route",
    "swiglu",
    "token_log_probs",
]
