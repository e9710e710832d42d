"""What the routing tools add to a training step of eight Qwen3-30B-A3B layers.

Steps with and without a tool alternate, so that a drifting clock cancels. "nothing" shows the noise.

usage: python benchmarks/routing.py [TOKENS [PRESET]]
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import moepatch
from moepatch.measure import devices, models, speed
from moepatch.measure.presets import PRESETS
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay

LAYERS, LENGTH = 8, 4096


def milliseconds(step: Callable[[], None], device: torch.device) -> float:
    accelerator = torch.get_device_module(device.type)
    accelerator.synchronize()
    start = time.perf_counter()
    step()
    accelerator.synchronize()
    return 1e3 * (time.perf_counter() - start)


def compare(step: Callable[[], None], tool: Callable[[], Any], seconds: float, device: torch.device) -> str:
    def with_tool() -> float:
        """Two steps."""
        with tool():
            step()  # a tool's first step allocates its tables
            return milliseconds(step, device) + milliseconds(step, device)

    plain, added, end = [], [], time.monotonic() + seconds
    while time.monotonic() < end or len(added) < 3:
        before, during, after = milliseconds(step, device), with_tool(), milliseconds(step, device)
        plain.append((before + after) / 2)
        added.append(during / (before + after) - 1)
    error = statistics.stdev(added) / len(added) ** 0.5
    return f"{statistics.mean(added):+.2%} ± {error:.2%} of {statistics.median(plain):.1f} ms ({len(added)} rounds)"


def main() -> None:
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 4096
    preset, device = PRESETS[sys.argv[2] if len(sys.argv) > 2 else "qwen3-30b-a3b"], devices.choose("auto")
    moepatch.apply(strict=True)
    torch.manual_seed(0)
    model = models.build(models.preset_config(preset, LAYERS), torch.bfloat16, device)
    workload = speed.step_workload(model, tokens, LENGTH, backward=True)

    def step() -> None:
        torch.autograd.grad(workload.forward(), workload.inputs, allow_unused=True)

    with record(model) as recording:
        step()
    step()
    tools = {
        "nothing": (contextlib.nullcontext, 2),
        "LoadMonitor": (lambda: LoadMonitor(model), 9),
        "replay": (lambda: replay(model, recording), 2),
        "both losses": (lambda: configure(model, RoutingConfig(balance_loss=1e-3, z_loss=1e-3)), 2),
        "capacity": (lambda: configure(model, RoutingConfig(capacity_factor=preset.experts)), 2),  # drops nothing
    }
    print(f"{devices.name_of(device)}, {tokens} tokens, mean ± standard error")
    for name, (tool, seconds) in tools.items():
        print(f"{name:12} {compare(step, tool, seconds, device)}", flush=True)


if __name__ == "__main__":
    main()
