"""What a router's code computes, as one value. It is the fused forward, and tells the routing tools how it weighs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch import ops
from moepatch.ops import RouterSpec
from moepatch.ops.router import weights_of, with_topk
from moepatch.patching.site import Site

Step = Callable[[Any, Tensor], Tensor]
"""(module, tensor) -> tensor"""
Result = Literal["logits", "scores", "probabilities", "weights", "ids"]
_USUAL: tuple[Result, ...] = ("logits", "weights", "ids")
IDS_FIRST: tuple[Result, ...] = ("ids", "weights")


@dataclass(frozen=True, eq=False)
class Router:
    logits: Step | None
    """From the input, by the same operators as stock's, so that the aux loss sees the same bits.

    `None` for a block's method, whose last argument is the logits.
    """
    spec: Callable[[Any], RouterSpec]
    dtype: Literal["input", "logits", "scores", "quotient", "float32"]
    """What stock's weights take their dtype from. A `quotient` is `scores / scores.sum()`, which autocast may widen."""
    scores: Step | None = None
    """From the logits, where the spec's scores are given."""
    bias: Callable[..., Tensor | None] | None = None
    """From the module and the arguments after the input."""
    keys: Step | None = None
    """From the scores, where a child module adds the bias."""
    finish: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    """(module, weights, ids) -> weights"""
    returns: tuple[Result, ...] = _USUAL
    calls_children: bool = False
    """A declined call cannot start over in the original code, which would run their hooks and dropout twice."""
    why_not: Callable[[Any, Tensor], str | None] | None = None
    """From the module and its logits: a setting for which the spec does not hold."""

    def __call__(self, site: Site, module: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
        logits = (x, *rest)[-1].flatten(0, -2) if self.logits is None else self.logits(module, x)
        if self.why_not is not None and (reason := self.why_not(module, logits)):
            return ops.decline(site, reason)
        spec = self.spec(module)
        scores = logits if self.scores is None else self.scores(module, logits)
        bias = None if self.bias is None else self.bias(module, *rest)
        keys = None if self.keys is None else self.keys(module, scores)
        dtype = logits.dtype if self.dtype == "logits" else self._dtype(x, scores, spec)
        routed = ops.route(site, scores, spec, dtype, bias, keys)
        if routed is None:
            if not self.calls_children:
                return None
            routed = with_topk(scores, spec, dtype, bias, keys)
        weights, ids = routed
        if self.finish is not None:
            weights = self.finish(module, weights, ids)
        if self.returns == _USUAL:
            return logits, weights, ids
        results = {"logits": logits, "scores": scores, "weights": weights, "ids": ids}
        if "probabilities" in self.returns:
            results["probabilities"] = logits.softmax(-1, dtype=torch.float32)
        return tuple([results[name] for name in self.returns])

    def weigh(self, module: Any, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that this router would give to `ids`, had it chosen them: [T, K] in fp32."""
        scores = logits if self.scores is None else self.scores(module, logits)
        weights = weights_of(scores, ids, self.spec(module), torch.float32)
        return weights if self.finish is None else self.finish(module, weights, ids).float()

    def _dtype(self, x: Tensor, scores: Tensor, spec: RouterSpec) -> torch.dtype:
        if self.dtype == "input":
            return x.dtype
        if self.dtype == "float32":
            return torch.float32
        # Autocast computes sums and softmax in fp32 on accelerators, but not on the CPU.
        if self.dtype == "quotient" and spec.renormalize and not scores.is_cpu and _is_autocast(scores):
            return torch.promote_types(scores.dtype, torch.float32)
        return scores.dtype


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def rows(module: Any, x: Tensor) -> Tensor:
    return x.reshape(-1, module.hidden_dim)


def linear(module: Any, x: Tensor) -> Tensor:
    return F.linear(x, module.weight)


def linear_of_rows(module: Any, x: Tensor) -> Tensor:
    return F.linear(x.reshape(-1, module.hidden_dim), module.weight)


def upcast_linear(module: Any, x: Tensor) -> Tensor:
    """In fp32, except under autocast, which casts both operands back."""
    return F.linear(rows(module, x).float(), module.weight.float())


def fp32_linear(module: Any, x: Tensor) -> Tensor:
    """In fp32 under autocast too."""
    if not _is_autocast(x):
        return F.linear(x.float(), module.weight.float())
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), module.weight.float())


def own_bias(module: Any) -> Tensor:
    return module.e_score_correction_bias


def passed_bias(module: Any, bias: Tensor) -> Tensor:
    return bias
