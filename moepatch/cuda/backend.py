"""What `ops.dispatch` calls: one function per op, and `declines`."""

from moepatch.cuda.ahead.experts import experts
from moepatch.cuda.expand import expand
from moepatch.cuda.gated_activation import gated_activation
from moepatch.cuda.head import cross_entropy, token_log_probs
from moepatch.cuda.limits import can_expand, declines
from moepatch.cuda.linears.op import linears
from moepatch.cuda.norm_rope import norm_rope
from moepatch.cuda.residual_norm import residual_norm
from moepatch.cuda.rms_norm import rms_norm
from moepatch.cuda.rope import rope
from moepatch.cuda.router import route
from moepatch.cuda.router_capacity import overflow
from moepatch.cuda.router_choices import force
from moepatch.cuda.router_losses import router_losses

__all__ = [
    "can_expand",
    "cross_entropy",
    "declines",
    "expand",
    "experts",
    "force",
    "gated_activation",
    "linears",
    "norm_rope",
    "overflow",
    "residual_norm",
    "rms_norm",
    "rope",
    "route",
    "router_losses",
    "token_log_probs",
]
