"""Fine-tune one checkpoint three ways with examples/finetune.py, and compare the loss curves.

usage: python -m benchmarks.loss_curves

A small Qwen3-MoE is first trained, unpatched, on Python source. It is then fine-tuned in bf16 on English prose, with
transformers' `eager` experts, with its `grouped_mm`, and with moepatch. The first two show how far apart two correct
implementations drift.
"""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import sysconfig
from pathlib import Path

import torch
import transformers

import moepatch
from examples.finetune import PYTHON_REFERENCE, new_model, train
from moepatch.measure.models import use_experts_backend

STEPS, LENGTH = 200, 256


def main() -> None:
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    transformers.set_seed(0)
    base, curves = new_model(), {}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train(base, list(source[:2_000_000]), STEPS, LENGTH, 1e-3)
        for name in ("eager", "grouped_mm", "moepatch"):
            model = copy.deepcopy(base).bfloat16()
            use_experts_backend(model, "eager" if name == "eager" else "grouped_mm")
            with moepatch.patched(strict=True, disable=[] if name == "moepatch" else "all"):
                curves[name] = torch.tensor(train(model, list(PYTHON_REFERENCE.encode()), STEPS, LENGTH, 3e-4))
                ran = {p["group"] for p in moepatch.status().to_dict()["patches"] if p["calls"]}
    print(f"fused: {', '.join(sorted(ran))}")
    for name, curve in curves.items():
        print(f"{name:12} first step {curve[0]:.4f}, mean of the last 20 {curve[-20:].mean():.4f}")
    for a, b in itertools.combinations(curves, 2):
        gap = (curves[a] - curves[b]).abs()
        print(f"{a} against {b}: mean gap {gap.mean():.4f}, largest {gap.max():.4f}")


if __name__ == "__main__":
    main()
