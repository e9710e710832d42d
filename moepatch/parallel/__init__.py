"""Expert parallelism on `torch.distributed`: each rank holds some of the experts, and tokens travel to them.

The names in `__all__` are public; docs/parallel.md describes them.
"""

from moepatch.parallel.clipping import clip_grad_norm_
from moepatch.parallel.parallelize import expert_parallelize
from moepatch.parallel.plan import Dispatcher, LocalExperts, Plan
from moepatch.parallel.prefetch import set_fsdp_prefetch

__all__ = ["Dispatcher", "LocalExperts", "Plan", "clip_grad_norm_", "expert_parallelize", "set_fsdp_prefetch"]
