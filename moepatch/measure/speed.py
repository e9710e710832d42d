"""Time and memory of one experts layer and of a whole training step."""

from __future__ import annotations

import itertools
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moepatch.measure import models
from moepatch.measure.presets import Preset

_MIB = 2**20


class Workload(NamedTuple):
    forward: Callable[[], Tensor]
    inputs: list[Tensor]
    """What to differentiate by. With none, only the forward runs, under `no_grad`."""
    upstream: Tensor | None


class Measurement(NamedTuple):
    ms: float
    saved_mib: float | None
    """Held between forward and backward, less the output. Memory is not measured on a CPU."""
    peak_mib: float | None
    """Over the weights and inputs, gradients included."""


def build_layer(preset: Preset, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """transformers' own experts module; on transformers 4, which may have none, its whole MoE block."""
    model: Any = models.build(models.preset_config(preset, 1), dtype, torch.device("meta"))
    block = model.model.layers[0].mlp
    layer = (block if isinstance(block.experts, nn.ModuleList) else block.experts).to_empty(device=device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.02)
    models.use_experts_backend(layer, "grouped_mm")
    return layer


def random_routing(preset: Preset, tokens: int, skew: float | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Scores and ids: the top-k of unit normal logits plus a per-expert bias of spread `skew`.

    With `None` the slots are dealt to the experts in turn, so that all get the same number.
    """
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(tokens, preset.experts, device=device, generator=generator)
    logits += (skew or 0) * torch.randn(preset.experts, device=device, generator=generator)
    top, ids = logits.topk(preset.choices)
    if skew is None:
        ids = torch.arange(ids.numel(), device=device).view_as(ids) % preset.experts
    return top.softmax(1), ids


def layer_workload(layer: nn.Module, preset: Preset, tokens: int, skew: float | None, backward: bool) -> Workload:
    like = next(layer.parameters())
    x = torch.randn(tokens, preset.hidden, dtype=like.dtype, device=like.device, requires_grad=True)
    scores, ids = random_routing(preset, tokens, skew, like.device)
    scores = scores.to(like.dtype).requires_grad_()
    inputs = [x, scores, *layer.parameters()] if backward else []
    if hasattr(layer, "experts"):
        return Workload(lambda: layer(x[None])[0][0], inputs, torch.randn_like(x))
    if not hasattr(layer, "config"):  # transformers 4's stacked experts take a batch, and scores for all experts
        dense = scores.new_zeros(tokens, preset.experts)
        return Workload(lambda: layer(x[None], ids, dense.scatter(1, ids, scores))[0], inputs, torch.randn_like(x))
    return Workload(lambda: layer(x, ids, scores), inputs, torch.randn_like(x))


def step_workload(model: nn.Module, tokens: int, length: int, backward: bool) -> Workload:
    """Forward and backward of the loss over sequences of `length`; no optimizer, no checkpointing."""
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    length = min(length, tokens)
    vocabulary = model.config.vocab_size  # type: ignore[union-attr]
    ids = torch.randint(vocabulary, (tokens // length, length), device=parameters[0].device)  # type: ignore[arg-type]
    return Workload(lambda: model(input_ids=ids, labels=ids).loss, [*parameters] if backward else [], None)


def measure(workload: Workload, device: torch.device, repeats: int) -> Measurement:
    """The median of `repeats` runs after three to warm up.

    The runs follow each other without a wait, as a model's layers do, so the slower of host and device sets the time.
    """
    saved, accelerator = 0, torch.get_device_module(device.type)

    def once(watch: bool = False) -> None:
        nonlocal saved
        with torch.set_grad_enabled(bool(workload.inputs)):
            out = workload.forward()
        if watch:
            saved = accelerator.memory_allocated(device) - out.nbytes
        if workload.inputs:
            torch.autograd.grad(out, workload.inputs, workload.upstream, allow_unused=True)

    for _ in range(3):
        once()
    ms = statistics.median(_times(once, device, repeats))
    if device.type == "cpu":
        return Measurement(ms, None, None)
    accelerator.reset_peak_memory_stats(device)
    before = accelerator.memory_allocated(device)
    once(watch=True)
    return Measurement(ms, (saved - before) / _MIB, (accelerator.max_memory_allocated(device) - before) / _MIB)


def _times(run: Callable[[], None], device: torch.device, repeats: int) -> list[float]:
    if device.type == "cpu":
        return [1e3 * seconds for seconds in timeit.repeat(run, repeat=repeats, number=1)]
    marks = [torch.get_device_module(device.type).Event(enable_timing=True) for _ in range(repeats + 1)]
    marks[0].record()
    for mark in marks[1:]:
        run()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
