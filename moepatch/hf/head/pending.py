"""Logits that have been asked for and not computed. They note what is done to them until they meet their labels."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.errors import PatchError
from moepatch.hf.head.checks import accelerates_hook, is_sharded
from moepatch.hf.head.withheld import WithheldLogits
from moepatch.ops.log_probs import weight_for_backward
from moepatch.ops.saving import held, is_fsdp_managed
from moepatch.patching.site import Site

Results = tuple[Tensor, ...]
Step = tuple[str, Any]


class HeadCall:
    """One call of the head, put off."""

    def __init__(self, site: Site, head: nn.Module, hidden: Tensor) -> None:
        self.site, self.head, self.hidden = site, head, hidden
        self.fused = False
        self._logits: Tensor | None = None
        self._version = _version(hidden)

    def logits(self) -> Tensor:
        if self._logits is None:
            self._check_unchanged()
            self._logits = self.head(self.hidden)
        return self._logits

    def fuse(self, compute: Callable[[Tensor, Tensor], Results | None]) -> Results | None:
        """`compute(hidden, weight)`, where the head would multiply them. After `None`, `logits` has stock's."""
        if self._logits is not None:
            return None
        self._check_unchanged()
        head: Any = self.head
        hooked = is_sharded(head) or accelerates_hook(head) is not None
        results = self._inside_hooks(compute) if hooked else compute(self.hidden, self._weight(self.hidden))
        self.fused = self.fused or results is not None
        return results

    def _weight(self, hidden: Tensor) -> Tensor:
        weight: Any = self.head.weight
        return held(weight) if is_fsdp_managed(self.head) else weight_for_backward(weight, hidden)

    def _check_unchanged(self) -> None:
        if _version(self.hidden) != self._version:
            raise PatchError(
                f"{self.site.target} overwrites lm_head's input before the loss. Leave loss out of enable."
            )

    def _inside_hooks(self, compute: Callable[[Tensor, Tensor], Results | None]) -> Results | None:
        """A sharded or offloaded weight is there only between the head's hooks, so the work is done between them."""
        head: Any = self.head
        mover, computed = accelerates_hook(head), []

        def forward(hidden: Tensor) -> Any:
            if mover is not None:
                (hidden,), _ = mover.pre_forward(head, hidden)
            results = compute(hidden, self._weight(hidden))
            if results is not None:
                computed.append(results)
            output = F.linear(hidden, head.weight) if results is None else results
            return output if mover is None else mover.post_forward(head, output)

        returned = _call_with(head, forward, self.hidden) if is_sharded(head) else forward(self.hidden)
        if not computed:
            self._logits = returned
            return None
        # FSDP's `output_dtype` is meant for logits, and would round a loss. Its hooks are on the tensors before it.
        return tuple(out if out.dtype == own.dtype else own for out, own in zip(returned, computed[0], strict=True))


class PendingLogits(WithheldLogits):
    """Takes what `flow` lets through. Where an argument asks for more, it gives way to the real logits."""

    def __init__(self, call: HeadCall, steps: tuple[Step, ...] = ()) -> None:
        self.call, self.steps = call, steps
        self.device = call.hidden.device
        kept = [value for kind, value in steps if kind == "keep"]
        self.vocabulary: int = min([call.head.out_features, *kept])  # type: ignore[type-var, assignment]

    @property
    def shape(self) -> torch.Size:
        rows = _arranged(self.call.hidden[..., :0], self.steps).shape[:-1]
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
        if function is not F.cross_entropy:
            return WithheldLogits.__torch_function__(function, types)
        logits, labels = args
        loss = logits._cross_entropy(labels, **(kwargs or {}))
        return function(logits.real(), labels, **(kwargs or {})) if loss is None else loss

    def real(self) -> Tensor:
        logits = self.call.logits()
        for kind, value in self.steps:
            if kind == "float":
                logits = logits.float()
            elif kind == "divide":
                logits = logits / value
            elif kind == "multiply":
                logits = logits * value
            elif kind == "tanh":
                logits = torch.tanh(logits)
            elif kind == "keep":
                logits = logits[..., :value]
            else:
                logits = logits.contiguous() if kind == "contiguous" else _arranged(logits, ((kind, value),))
        return logits

    def log_probs(self, labels: Tensor, temperature: Any, entropy: bool) -> Results | None:
        """Each label's log-prob and, if asked for, each entropy, under these logits over `temperature`.

        That is a number, or a tensor that broadcasts against `labels`.
        """
        own, cap = self._temperature_and_cap()
        if cap is not None and isinstance(temperature, Tensor):
            return ops.decline(self.call.site, "the logits are soft-capped, and the temperature is a tensor")

        def compute(hidden: Tensor, weight: Tensor) -> Results | None:
            x, scale, weight = _arranged(hidden, self.steps), own, self._kept(weight)
            if isinstance(temperature, Tensor):
                x = (x / temperature[..., None]).to(x.dtype)  # the head is linear
            else:
                scale *= temperature
            results = ops.token_log_probs(self.call.site, x, weight, labels.to(x.device), scale, -100, entropy, cap)
            # They are views, which FSDP2 warns of.
            return results and tuple(result.clone() for result in results if result is not None)

        return self.call.fuse(compute)

    def _cross_entropy(
        self, labels: Tensor, ignore_index: int = -100, reduction: str = "mean", label_smoothing: Any = 0, **more: Any
    ) -> Tensor | None:
        site, hidden = self.call.site, self.call.hidden
        if label_smoothing or reduction not in ("mean", "sum") or any(value is not None for value in more.values()):
            return ops.decline(site, "its cross-entropy is smoothed, weighted or not reduced")
        if labels.ndim != 1 or self.shape[:-1] != labels.shape:
            return ops.decline(site, "the labels are not one for each row of the logits", expected=True)

        def compute(hidden: Tensor, weight: Tensor) -> Results | None:
            x, (temperature, cap) = _arranged(hidden, self.steps), self._temperature_and_cap()
            total = ops.cross_entropy(site, x, self._kept(weight), labels.to(x.device), temperature, ignore_index, cap)
            return None if total is None else (total,)

        results = self.call.fuse(compute)
        if results is None:
            return None
        count = (labels.to(results[0].device) != ignore_index).sum()
        # Without any label, dividing by the count sends back an infinite gradient, of which stock makes zeros.
        loss = torch.where(count > 0, results[0], 0.0)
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
        return PendingLogits(self.call, (*self.steps, (kind, value)))

    def _give_way(self, deed: str) -> Tensor:
        ops.decline(self.call.site, f"its forward {deed}")
        return self.real()


_ODD_SCALE = "scales the logits by something other than a positive number"


def _call_with(head: nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """Another thread would see this forward too. A sharded module cannot serve two threads in any case."""
    state = head.__dict__
    before, state["forward"] = state.get("forward"), forward
    try:
        return head(hidden)
    finally:
        if before is None:
            del state["forward"]
        else:
            state["forward"] = before


def _version(tensor: Tensor) -> int:
    return 0 if is_dynamo_compiling() or tensor.is_inference() else tensor._version


def _is_scale(value: object) -> bool:
    return isinstance(value, int | float | Real) and 0 < float(value) < math.inf


def _is_prefix(part: Any) -> bool:
    return part is not ... and part.start is None and part.step is None and type(part.stop) is int and part.stop > 0


def _arranged(rows: Tensor, steps: tuple[Step, ...]) -> Tensor:
    """The steps that only pick and order tokens, which do the same to the head's input as to its output."""
    for kind, value in steps:
        if kind == "index":
            rows = rows[value]
        elif kind == "flatten":
            rows = rows.flatten(0, -2)
    return rows
