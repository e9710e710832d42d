"""One tower's counts, and the statistics of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Load:
    """One tower's counts, on the CPU. A layer that has seen no token has zeros for all its statistics."""

    layers: tuple[int, ...]
    """The number of each row's decoder layer."""
    top_k: int
    counts: Tensor
    """int64 [layers, experts]: the tokens sent to each expert, those that it then dropped included."""
    dropped: Tensor
    """int64 [layers]: the slots dropped for capacity."""

    @property
    def tokens(self) -> Tensor:
        """int64 [layers]"""
        return self.counts.sum(1) // self.top_k

    @property
    def table(self) -> Tensor:
        """[layers, experts]: tokens per expert per token. Each row sums to `top_k`."""
        return self.counts.double() / self.tokens.clamp(min=1)[:, None]

    @property
    def peak_to_mean(self) -> Tensor:
        """[layers]: the busiest expert's load over the mean, from 1 to experts / top_k."""
        return self.table.amax(1) * (self.counts.shape[1] / self.top_k)

    @property
    def entropy(self) -> Tensor:
        """[layers]: the entropy of the load, over that of an even load. 1 is even."""
        return torch.special.entr(self.table / self.top_k).sum(1) / math.log(max(self.counts.shape[1], 2))

    @property
    def dead_experts(self) -> Tensor:
        """int64 [layers]: how many experts got no token."""
        return (self.counts == 0).sum(1) * (self.tokens > 0)

    @property
    def dropped_share(self) -> Tensor:
        """[layers]: the share of slots dropped for capacity."""
        return self.dropped.double() / self.counts.sum(1).clamp(min=1)
