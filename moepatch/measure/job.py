"""The job that users run: a whole model with PEFT's default LoRA, autocast, gradient checkpointing and fused AdamW.

Times are by the wall clock, since the host's share of a step is much of what a user waits for.
"""

from __future__ import annotations

import importlib
import statistics
import time
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moepatch.errors import OptionError
from moepatch.hf.quantized.bnb import is_linear
from moepatch.measure import models
from moepatch.measure.configs import MOST_LAYERS
from moepatch.measure.failures import blamed
from moepatch.measure.presets import PRESETS

RANK = 16
LEARNING_RATE = 1e-5
_MIB = 2**20


class Measurement(NamedTuple):
    ms: float
    tokens_per_s: float
    loss: float
    """Of the last step. Every measurement starts from the same adapters and tokens, so the sides' are comparable."""
    saved_mib: float | None
    """Held between forward and backward. Memory is not measured on a CPU."""
    peak_mib: float | None
    """Over the weights, the optimizer's state and the inputs."""
    total_mib: float | None
    """The peak with those included."""


def require_peft() -> ModuleType:
    with blamed("the job needs PEFT, which cannot be imported", "; try `pip install peft`"):
        return importlib.import_module("peft")


def config_of(name: str, layers: int | None, experts: int | None = None) -> Any:
    """With all of the model's layers unless `layers` is given. A model that cannot do the job is refused now."""
    config = models.cut_config(name, layers or (PRESETS[name].depth if name in PRESETS else MOST_LAYERS), experts)
    skeleton = models.skeleton(config, torch.float32)
    if not skeleton.supports_gradient_checkpointing:
        raise OptionError(f"the job needs gradient checkpointing, which {type(skeleton).__name__} lacks")
    lora_targets(skeleton)
    return config


def lora_targets(model: nn.Module) -> dict[str, list[str]]:
    """For `LoraConfig`: the text stack's attention projections, and its experts' matrices, stacked or listed."""
    experts = {block.experts for block in models.moe_blocks(model)}
    attention: list[str] = []
    listed: list[str] = []
    stacked: list[str] = []
    for name, module in model.named_modules():
        if module in experts:
            listed += _linears(module, name)
            stacked += [key for key, weight in module.named_parameters(name, recurse=False) if weight.ndim == 3]
        elif type(module).__name__.endswith("Attention") and not models.in_tower(name):
            attention += _linears(module, name)
    if not listed and not stacked:
        raise OptionError(f"{type(model).__name__} has no experts that PEFT can adapt; try --only step")
    return {"target_modules": sorted({*attention, *listed}), "target_parameters": stacked}


def _linears(module: nn.Module, name: str) -> list[str]:
    """Any other subclass computes something else than the product to which PEFT would add its own."""
    return [key for key, part in module.named_modules(prefix=name) if type(part) is nn.Linear or is_linear(type(part))]


def build(config: Any, dtype: torch.dtype, device: torch.device, packed_as: str | None = None) -> Any:
    """With random weights that spread the tokens over the experts, and no adapters yet."""
    torch.manual_seed(0)
    model = models.build(config, dtype, device, packed_as)
    models.fill_blanks(model)
    models.keep_tokens_apart(model)
    models.give_loss(model)
    return model


class Job:
    """Adds the adapters to `model`, in place. One job serves every side: the caller patches around its methods."""

    def __init__(self, model: Any, *, fp32_adapters: bool = True) -> None:
        peft = require_peft()
        self.base, self.device, self.dtype = model, model.device, models.dtype_of(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with blamed("PEFT cannot adapt this model"), self.device:
            config = peft.LoraConfig(r=RANK, **lora_targets(model))
            self.model = peft.get_peft_model(model, config, autocast_adapter_dtype=fp32_adapters).train()
        self._adapted = [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
        factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(factors, LEARNING_RATE, fused=True)
        # AdamW allocates its state in its first step, which would then need less memory than every later one.
        for factor in factors:
            factor.grad = torch.zeros_like(factor)
        self.optimizer.step()
        self.restart()

    def restart(self, learning_rate: float = LEARNING_RATE) -> None:
        """Go back to the start of training, with the same random numbers to come, even from a step that failed."""
        self.optimizer.zero_grad()
        self.optimizer.param_groups[0]["lr"] = learning_rate
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        torch.manual_seed(0)
        for module in self._adapted:
            module.reset_lora_parameters("default", True)
        if self.device.type != "cpu":  # blocks cut for another size would leave less room for this one
            self._accelerator.empty_cache()
        self.reset_peak()

    def random_ids(self, tokens: int, length: int) -> Tensor:
        """Sequences of `length`, or a single shorter one."""
        length = min(length, tokens)
        # Special tokens, which may stand for images, have the highest ids.
        ordinary = self.base.config.get_text_config().vocab_size * 9 // 10
        return torch.randint(ordinary, (tokens // length, length), device=self.device)

    def step(self, ids: Tensor) -> tuple[float, float]:
        """The milliseconds from an idle device to an idle device, and the loss."""
        self._accelerator.synchronize()
        start = time.perf_counter()
        loss = self._forward(ids)
        self._update(loss)
        self._accelerator.synchronize()
        return 1e3 * (time.perf_counter() - start), loss.item()

    def measure(self, tokens: int, length: int, repeats: int) -> Measurement:
        """The median of `repeats` steps after three to warm up."""
        self.restart()
        ids = self.random_ids(tokens, length)
        self.step(ids)
        self.step(ids)
        self.reset_peak()
        before = self.held_mib()
        loss = self._forward(ids)
        between = self.held_mib()
        self._update(loss)
        del loss
        times, losses = zip(*[self.step(ids) for _ in range(repeats)], strict=True)
        ms, total = statistics.median(times), self.peak_mib()
        memory = (between - before, total - before, total) if total else (None, None, None)
        return Measurement(ms, 1e3 * ids.numel() / ms, losses[-1], *memory)

    def held_mib(self) -> float:
        """0 on a CPU."""
        return 0 if self.device.type == "cpu" else self._accelerator.memory_allocated(self.device) / _MIB

    def peak_mib(self) -> float:
        """Since `restart` or `reset_peak`, weights included. 0 on a CPU."""
        return 0 if self.device.type == "cpu" else self._accelerator.max_memory_allocated(self.device) / _MIB

    def reset_peak(self) -> None:
        """After a first step, in which a library may take memory to tune its kernels."""
        if self.device.type != "cpu":
            self._accelerator.reset_peak_memory_stats(self.device)

    @property
    def _accelerator(self) -> Any:
        return torch.get_device_module(self.device.type)

    def _forward(self, ids: Tensor) -> Tensor:
        """Only the loss outlives the call, as in `Trainer`, so that the backward does not run beside the logits."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(**models.text_batch(self.base, ids)).loss

    def _update(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
