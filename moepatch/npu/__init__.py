"""The `npu` backend: the ops of `moepatch.ops` on Ascend NPUs. It has not run on hardware.

torch_npu's operators are reached through `torch.ops.npu`, which an NPU tensor implies, so nothing here imports
torch_npu. They have no autocast rules: every operand is cast explicitly. Only the cross-entropy reads a value
back to the host.
"""

from moepatch.npu.experts import experts, listed_experts
from moepatch.npu.head import cross_entropy, token_log_probs
from moepatch.npu.limits import declines
from moepatch.npu.rms_norm import rms_norm
from moepatch.npu.rope import rope
from moepatch.npu.router import route
from moepatch.npu.swiglu import swiglu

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
