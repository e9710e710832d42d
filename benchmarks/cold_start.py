"""Time the first patched training step on an empty Triton cache, and the second.

usage: python benchmarks/cold_start.py
"""

from __future__ import annotations

import os
import tempfile
import time

import torch

import moepatch
from moepatch.measure import models, speed
from moepatch.measure.presets import PRESETS


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        moepatch.apply(strict=True)
        config = models.preset_config(PRESETS["qwen3-30b-a3b"], 2, mlp_only_layers=[0])
        step = speed.step_workload(models.build(config, torch.bfloat16, torch.device("cuda")), 4096, 4096, True)
        for name in ("first", "second"):
            began = time.perf_counter()
            step.forward().backward()
            torch.cuda.synchronize()
            print(f"{name} step: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
