"""The settings of the training controls."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from moepatch.errors import OptionError

_SCOPES = ("micro_batch", "ranks")
_RANGES = {
    "balance_loss": ("0 or more", lambda value: value >= 0),
    "z_loss": ("0 or more", lambda value: value >= 0),
    "capacity_factor": ("above 0, or None", lambda value: value > 0),
    "jitter": ("0 or more and below 1", lambda value: 0 <= value < 1),
    "weight_norm": ("1 or more, or None", lambda value: value >= 1),
    "expert_grad_scale": ("above 0", lambda value: value > 0),
}


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    """Every control is off by default. A bad value raises `OptionError` with the field's name."""

    balance_loss: float = 0.0
    """The coefficient of each layer's load-balancing loss, which is 1 under even load. The layers' are summed."""
    balance_scope: Literal["micro_batch", "ranks"] = "micro_batch"
    """Whose tokens that loss counts: this micro-batch's, or those of all ranks' present micro-batches."""
    z_loss: float = 0.0
    """The coefficient of each layer's mean squared log-sum-exp of the router's logits."""
    capacity_factor: float | None = None
    """In training, an expert keeps at most ceil(factor * k * tokens / experts) tokens. `None` drops nothing."""
    jitter: float = 0.0
    """In training, the router's input is multiplied by noise from [1 - jitter, 1 + jitter]."""
    weight_norm: float | None = None
    """A p: each token's k routing weights are divided by their p-norm, in evaluation too."""
    expert_grad_scale: float = 1.0
    """A factor on the gradients of the routed experts' parameters and adapters, and on no others."""

    def __post_init__(self) -> None:
        if self.balance_scope not in _SCOPES:
            raise OptionError(f"balance_scope must be 'micro_batch' or 'ranks', not {self.balance_scope!r}")
        for name, (words, holds) in _RANGES.items():
            value = getattr(self, name)
            if value is None and words.endswith("None"):
                continue
            number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (number and math.isfinite(value) and holds(value)):
                raise OptionError(f"{name} must be a finite number that is {words}, not {value!r}")
            object.__setattr__(self, name, float(value))
