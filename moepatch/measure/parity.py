"""One training step, patched and stock, compared tensor by tensor and expert by expert.

Errors are relative L2 errors against stock in fp32. In fp32 they must stay under 1e-4. In bf16 and fp16 they may be
1.5 times stock's own error in that dtype.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import moepatch
from moepatch.measure.models import dtype_of, eager_experts
from moepatch.measure.tape import RoutingTape
from moepatch.ops.modes import LetsKernelsRun

FP32_LIMIT = 1e-4
STOCK_FACTOR = 1.5
_LISTED_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_Sink = Callable[[str, Tensor], None]


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # NaN fails


class Step(NamedTuple):
    loss: float
    stock_loss: float
    checks: list[Check]
    routed_tokens: int
    flips: int
    """Tokens that stock, left to itself, would have routed otherwise."""
    status: dict[str, Any]
    gradients: dict[str, Tensor]
    """The patched model's."""
    sizes: dict[str, float]
    """The norm of each true tensor, to which its errors are relative."""


def compare_step(
    model: nn.Module, batch: dict[str, Any], *, backend: str, enable: Collection[str] = (), loss_scale: float = 1.0
) -> Step:
    """The patched run has the model's own experts implementation, and the stock runs have the eager one.

    The model is left unpatched, and without gradients. `loss_scale` keeps fp16 gradients from underflowing.
    """
    tape = RoutingTape()
    ours: dict[str, Tensor] = {}
    with moepatch.patched(backend=backend, enable=enable or None):
        loss = _run(model, batch, tape.record(), ours.__setitem__, loss_scale)
        status = moepatch.status(model).to_dict()
    run = functools.partial(_run, loss_scale=loss_scale)
    dtype = dtype_of(model)
    stacked = _stacked(model)
    our_errors, stock_errors = _Errors(stacked), _Errors(stacked)
    exact: dict[str, Tensor] = {}
    with moepatch.patched(disable="all"), eager_experts(model):
        if dtype == torch.float32:
            # Each gradient is compared and dropped as it appears, so memory holds two copies of the model, not three.
            stock_loss = run(model, batch, tape.replay(fp32=True), lambda n, t: our_errors.add(n, ours.get(n), t))
        else:
            wide = {key: _widen(value) for key, value in batch.items()}
            run(copy.deepcopy(model).float(), wide, tape.replay(), exact.__setitem__)
            for name, tensor in exact.items():
                our_errors.add(name, ours.get(name), tensor)
            stock_loss = run(model, batch, tape.replay(), lambda n, t: stock_errors.add(n, t, exact[n]))
    for name in ours.keys() - our_errors.names:  # transformers 4 leaves None where an idle expert's gradient is zero
        our_errors.add(name, ours[name], torch.zeros_like(ours[name]))
    checks = [Check("choice of experts", tape.wrong, 0), *_judge(our_errors, stock_errors, dtype)]
    gradients = {name: tensor for name, tensor in ours.items() if name not in ("loss", "logits")}
    sizes = {name: float(torch.stack(rows).sum(0)[1].sqrt()) for name, rows in our_errors.squares.items()}
    return Step(loss, stock_loss, checks, tape.tokens, tape.flips, status, gradients, sizes)


def _stacked(model: nn.Module) -> dict[str, int]:
    """The parameters whose rows belong to one expert after another, each with the number of experts."""
    found = {}
    for path, module in model.named_modules():
        if path.endswith("experts") and not isinstance(module, nn.ModuleList):
            for name, parameter in module.named_parameters(path):
                count = len(parameter) if parameter.ndim == 3 else getattr(module, "num_experts", None)
                if count and parameter.ndim > 1 and len(parameter) % count == 0 and ".lora_" not in name:
                    found[name] = count
    return found


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _run(
    model: nn.Module,
    batch: dict[str, Any],
    routing: AbstractContextManager[None],
    sink: _Sink,
    loss_scale: float,
) -> float:
    """Hand the loss, the logits and every gradient to `sink`."""

    def hook_for(name: str) -> Callable[[Tensor], None]:
        def hook(parameter: Tensor) -> None:
            if parameter.grad is not None:
                sink(name, parameter.grad)
            parameter.grad = None

        return hook

    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    handles = [parameter.register_post_accumulate_grad_hook(hook_for(name)) for name, parameter in trained]
    try:
        with routing, _SliceOnce():
            output = model(**batch)
        sink("loss", output.loss.detach())
        if isinstance(output.logits, Tensor):
            sink("logits", output.logits.detach())
        (output.loss * loss_scale).backward()
    finally:
        for handle in handles:
            handle.remove()
    return float(output.loss.detach())


class _SliceOnce(TorchFunctionMode, LetsKernelsRun):
    """Serve stock's `weight[expert]` from one `unbind`, which gives the same views and the same gradient.

    Indexing would build a gradient of all E experts for each of them: minutes per billion parameters on a CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self._slices: dict[int, tuple[Tensor, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and type(args[0]) is nn.Parameter and torch.is_grad_enabled():
            weight, index = args
            scalar = type(index) is int or (type(index) is Tensor and index.ndim == 0 and index.dtype == torch.int64)
            if scalar and weight.ndim == 3:
                if id(weight) not in self._slices:
                    self._slices[id(weight)] = weight.unbind()
                return self._slices[id(weight)][index]
        return func(*args, **(kwargs or {}))


class _Errors:
    """Squared norms of the error and of the truth: per tensor, with one row per expert where it has experts."""

    def __init__(self, stacked: dict[str, int]) -> None:
        self.stacked = stacked
        self.names: set[str] = set()
        self.squares: dict[str, list[Tensor]] = {}

    def add(self, name: str, got: Tensor | None, truth: Tensor) -> None:
        self.names.add(name)
        got = torch.zeros_like(truth) if got is None else got
        count = self.stacked.get(name)
        pairs = zip(got.chunk(count), truth.chunk(count), strict=True) if count else [(got, truth)]
        norms = torch.stack([torch.stack([(g.float() - t).norm(), t.float().norm()]) for g, t in pairs])
        key = _LISTED_EXPERT.sub("*", name)
        self.squares.setdefault(key, []).extend(norms.cpu().double().square())  # an NPU has no fp64

    def overall(self, name: str) -> float:
        error, truth = torch.stack(self.squares[name]).sum(0)
        return _ratio(error, truth)

    def worst_expert(self, name: str, faint: float) -> float:
        """An expert's gradient counts as at least `faint` times the typical expert's in size."""
        error, truth = torch.stack(self.squares[name]).unbind(1)
        floor = torch.where(truth > 0, faint**2 * truth[truth > 0].mean(), 0)
        return _ratio(error, truth.maximum(floor))


def _ratio(error: Tensor, truth: Tensor) -> float:
    return float(torch.where(error == 0, 0, error / truth).sqrt().max())


def _judge(ours: _Errors, stock: _Errors, dtype: torch.dtype) -> list[Check]:
    fp32 = dtype == torch.float32
    # The rounding of an expert with one or two tokens is a matter of luck, for stock as for us.
    faint = 0.0 if fp32 else 0.5
    checks = []
    for name, rows in ours.squares.items():
        if fp32 or name not in stock.squares:
            limits = FP32_LIMIT, FP32_LIMIT
        else:
            limits = STOCK_FACTOR * stock.overall(name), STOCK_FACTOR * stock.worst_expert(name, faint)
        if name == "loss" and not fp32:
            # A single number: stock's error in it can be next to nothing by chance.
            limits = max(limits[0], torch.finfo(dtype).eps / 2), 0
        checks.append(Check(name, ours.overall(name), limits[0]))
        if len(rows) > 1:
            checks.append(Check(f"{name}, worst expert", ours.worst_expert(name, faint), limits[1]))
    return checks
