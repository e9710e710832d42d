"""One rank's experts for the length of one call, as the dispatchers see them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from moepatch import ops
from moepatch.ops.dispatch import _packages, _why_unavailable
from moepatch.ops.experts import checked_by, reference
from moepatch.parallel.sharding import Layout
from moepatch.patching.site import Site


class Share(NamedTuple):
    """The `LocalExperts` that a user's dispatcher gets. The built-in ones also read the other fields."""

    group: ProcessGroup
    layout: Layout
    stages: list[ops.Experts]
    """The experts, in equal runs. Only `fused` is given more than one."""
    site: Site
    intercepted: bool = False
    """Someone must see PyTorch's own operators, so no kernel runs."""
    meanwhile: Callable[[], None] | None = None
    """Other work of the block, which a dispatcher may do while rows travel."""

    @property
    def experts(self) -> ops.Experts:
        (whole,) = self.stages
        return whole

    @property
    def per_stage(self) -> int:
        return self.layout.per_rank // len(self.stages)

    @property
    def num_experts(self) -> int:
        return self.layout.experts

    def held_by(self, rank: int) -> range:
        return self.layout.held_by(rank)

    def __call__(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return self.run(x, ids - self.first, scores, self.experts)

    @property
    def first(self) -> int:
        return self.held_by(self.group.rank()).start

    def run(self, x: Tensor, local_ids: Tensor, scores: Tensor, layer: ops.Experts) -> Tensor:
        """A call that the backend declines runs the reference op: the module's own code cannot read shards."""
        out = None if self.intercepted else ops.experts(self.site, x, local_ids, scores, layer)
        if out is None:
            self.site.count_call("reference")
            out = reference(x, local_ids, scores, layer)
        return out

    def checked_now(self, x: Tensor, ids: Tensor, scores: Tensor, layer: ops.Experts) -> Callable[..., Tensor]:
        """`run`, for this layer and for any number of rows like these. Only if `has_triton`.

        A call that the kernels decline is checked again when it is made, which records the reason.
        """
        backend = _packages["triton"]
        spec = checked_by(backend.declines, x, ids, scores, layer)
        return self.run if spec is None else functools.partial(backend.experts, self.site.target, spec=spec)

    def has_triton(self, x: Tensor) -> bool:
        """Whether rows like x may go through Triton kernels."""
        if self.intercepted or self.site.backend != "triton" or _why_unavailable("triton"):
            return False
        from moepatch.cuda.limits import declines

        return declines("combine", [x], ()) is None
