"""Logits that have been asked for and not computed. They note what is done to them until they meet their labels."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from moepatch import ops
from moepatch.hf.head.call import HeadCall, Results
from moepatch.hf.head.steps import Step, arranged


class PendingLogits:
    """Takes what `flow` lets through. Where an argument asks for more, it gives way to the real logits."""

    def __init__(self, call: HeadCall, steps: tuple[Step, ...] = ()) -> None:
        self.call, self.steps = call, steps
        self.device = call.hidden.device
        kept = [value for kind, value in steps if kind == "keep"]
        self.vocabulary: int = min([call.head.out_features, *kept])  # type: ignore[type-var, assignment]

    @property
    def shape(self) -> torch.Size:
        rows = arranged(self.call.hidden[..., :0], self.steps).shape[:-1]
        return torch.Size((*rows, self.vocabulary))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> PendingLogits:
        return self._then("float")

    def contiguous(self) -> PendingLogits:
        return self._then("contiguous")

    def view(self, *shape: Any) -> PendingLogits | Tensor:
        if len(shape) == 2 and shape[0] == -1 and shape[1] == self.vocabulary:
            return self._then("flatten")
        return self._give_way("reshapes the logits").reshape(*shape)

    reshape = view

    def __getitem__(self, index: Any) -> PendingLogits | Tensor:
        parts = index if isinstance(index, tuple) else ()
        if parts and all(part is ... or isinstance(part, slice) for part in parts):
            short = len(parts) < len(self.shape) and not any(part is ... for part in parts)
            if short or parts[-1] == slice(None):
                return self._then("index", index)
            if len(parts) == 2 and parts[0] is ... and _is_prefix(parts[1]):  # a padded vocabulary
                return self._then("keep", parts[1].stop)
        return self._give_way("picks among the logits")[index]

    def __truediv__(self, scale: Any) -> PendingLogits | Tensor:
        return self._then("divide", scale) if _is_scale(scale) else self._give_way(_ODD_SCALE) / scale

    def __mul__(self, scale: Any) -> PendingLogits | Tensor:
        return self._then("multiply", scale) if _is_scale(scale) else self._give_way(_ODD_SCALE) * scale

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0]._tanh()
        kwargs = kwargs or {}
        if function is F.cross_entropy and len(args) == 2 and isinstance(args[0], cls):
            if (loss := args[0]._cross_entropy(args[1], **kwargs)) is not None:
                return loss
        args, kwargs = tree_map_only(cls, cls.real, (args, kwargs))
        return function(*args, **kwargs)

    @torch.compiler.disable
    def real(self) -> Tensor:
        """A tensor. Once the loss has been fused, it is a lazy one."""
        return self.call.logits(self.steps)

    def log_probs(self, labels: Tensor, temperature: Any, entropy: bool) -> Results | None:
        """Each label's log-prob and, if asked for, each entropy, under these logits over `temperature`.

        That is a number, or a tensor that broadcasts against `labels`.
        """
        own, cap = self._temperature_and_cap()
        if cap is not None and isinstance(temperature, Tensor):
            return ops.decline(self.call.site, "the logits are soft-capped, and the temperature is a tensor")

        def compute(hidden: Tensor, weight: Tensor) -> Results | None:
            x, scale, weight = arranged(hidden, self.steps), own, self._kept(weight)
            if isinstance(temperature, Tensor):
                x = (x / temperature[..., None]).to(x.dtype)  # the head is linear
            else:
                scale *= temperature
            results = ops.token_log_probs(self.call.site, x, weight, labels.to(x.device), scale, -100, entropy, cap)
            # They are views, which FSDP2 warns of.
            return results and tuple(result.clone() for result in results if result is not None)

        return self.call.scores(compute)

    @torch.compiler.disable
    def _cross_entropy(
        self, labels: Tensor, ignore_index: int = -100, reduction: str = "mean", label_smoothing: Any = 0, **more: Any
    ) -> Tensor | None:
        site, hidden = self.call.site, self.call.hidden
        if label_smoothing or reduction not in ("mean", "sum") or any(value is not None for value in more.values()):
            return ops.decline(site, "its cross-entropy is smoothed, weighted or not reduced")
        if labels.ndim != 1 or self.shape[:-1] != labels.shape:
            return ops.decline(site, "the labels are not one for each row of the logits", expected=True)

        def compute(hidden: Tensor, weight: Tensor) -> Tensor | None:
            x, (temperature, cap) = arranged(hidden, self.steps), self._temperature_and_cap()
            return ops.cross_entropy(site, x, self._kept(weight), labels.to(x.device), temperature, ignore_index, cap)

        total = self.call.loss(compute, self.steps, labels, ignore_index)
        if total is None:
            return None
        count = (labels.to(total.device) != ignore_index).sum()
        # Without any label, dividing by the count sends back an infinite gradient, of which stock makes zeros.
        loss = torch.where(count > 0, total, 0.0)
        loss = loss / count if reduction == "mean" else loss
        upcast = any(kind == "float" for kind, _ in self.steps) or torch.is_autocast_enabled(hidden.device.type)
        return loss if upcast else loss.to(hidden.dtype)

    def _tanh(self) -> PendingLogits | Tensor:
        if any(kind == "tanh" for kind, _ in self.steps):
            return torch.tanh(self._give_way("caps the logits twice"))
        return self._then("tanh")

    def _kept(self, weight: Tensor) -> Tensor:
        """The head's rows for the logits that are left. A sharded weight stays whole, for the op to decline."""
        whole = self.vocabulary == self.call.head.out_features
        return weight if whole or type(weight) not in (Tensor, nn.Parameter) else weight[: self.vocabulary]

    def _temperature_and_cap(self) -> tuple[Any, Any]:
        """The steps, as `cap * tanh(logits / cap) / temperature`. `tanh(logits / t)` is that with both equal to t."""
        temperature, cap = 1.0, None
        for kind, value in self.steps:
            if kind in ("divide", "multiply"):
                temperature = temperature * float(value) if kind == "divide" else temperature / float(value)
            elif kind == "tanh":
                cap = temperature
        return temperature, cap

    def _then(self, kind: str, value: Any = None) -> PendingLogits:
        return PendingLogits(self.call, (*self.steps, Step(kind, value)))

    def _give_way(self, deed: str) -> Tensor:
        ops.decline(self.call.site, f"its forward {deed}")
        return self.real()


_ODD_SCALE = "scales the logits by something other than a positive number"


def _is_scale(value: object) -> bool:
    return isinstance(value, int | float | Real) and 0 < float(value) < math.inf


def _is_prefix(part: Any) -> bool:
    return part is not ... and part.start is None and part.step is None and type(part.stop) is int and part.stop > 0
