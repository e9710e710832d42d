"""Judge a 16-bit gradient of only a few numbers over many batches.

Its limit is 1.5 times stock's own error. Over one batch both errors are a handful of roundings, and correct code
exceeds that by chance: for a single number, more than one time in three. Summed over batches the chance falls away,
while a real error stays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import torch

from moepatch.measure.parity import Check, Step

FEW = 256
_ROUND, MOST_BATCHES = 16, 64


def in_doubt(step: Step, dtype: torch.dtype) -> set[str]:
    """The failed checks that one batch cannot settle."""
    small = {name for name, gradient in step.gradients.items() if gradient.numel() < FEW}
    failed = {check.name for check in step.checks if not check.passed and math.isfinite(check.error)}
    return set() if dtype == torch.float32 else failed & small


def judge_together(names: Collection[str], new_batch: Callable[[], Step]) -> tuple[list[Check], int]:
    """Each one's check over fresh batches, as if their gradients were one tensor; and how many batches that took."""
    squares = {name: torch.zeros(3, dtype=torch.float64) for name in sorted(names)}
    checks: list[Check] = []
    batches = 0
    while squares and batches < MOST_BATCHES and not (checks and all(check.passed for check in checks)):
        for _ in range(_ROUND):
            step = new_batch()
            for name, error, limit in (check for check in step.checks if check.name in squares):
                squares[name] += (torch.tensor([error, limit, 1.0], dtype=torch.float64) * step.sizes[name]).square()
        batches += _ROUND
        checks = [Check(name, *(sums[:2] / sums[2]).sqrt().tolist()) for name, sums in squares.items()]
    return checks, batches
