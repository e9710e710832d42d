"""The vocabulary head. torch_npu has no operator that fuses it, so the definitions serve, a slice at a time."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch.npu.calls import count
from moepatch.ops.cross_entropy import reference as cross_entropy_reference
from moepatch.ops.log_probs import reference as log_probs_reference


def token_log_probs(target: str, *args: Any) -> tuple[Tensor, Tensor | None]:
    count(target)
    return log_probs_reference(*args)


def cross_entropy(target: str, *args: Any) -> Tensor:
    count(target)
    return cross_entropy_reference(*args)
