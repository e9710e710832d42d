"""The vocabulary head of Qwen3-30B-A3B alone, forward + backward: plain PyTorch against the fused ops.

usage: python benchmarks/head.py [TOKENS]
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import moepatch
from moepatch import ops
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS
from moepatch.patching.site import site_of


def main() -> None:
    tokens, preset, site = int(sys.argv[1]) if sys.argv[1:] else 16384, PRESETS["qwen3-30b-a3b"], site_of("benchmark")
    site.strict = True
    x = torch.randn(tokens, preset.hidden, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = (0.02 * torch.randn(preset.vocabulary, preset.hidden, dtype=x.dtype, device="cuda")).requires_grad_()
    labels = torch.randint(preset.vocabulary, (tokens,), device="cuda")
    few = labels.masked_fill(torch.arange(tokens, device="cuda") % 4 > 0, -100)

    def losses(labels: Tensor, weight: Tensor) -> list[Callable[[], Tensor]]:
        return [
            lambda: F.cross_entropy(F.linear(x, weight).float(), labels, reduction="sum"),
            lambda: ops.cross_entropy(site, x, weight, labels, 1.0, -100),
        ]

    def log_probs(entropy: bool) -> list[Callable[[], Tensor]]:
        def plain() -> Tensor:
            every = F.linear(x, weight).float().log_softmax(1)
            return every.gather(1, labels[:, None]).sum() - ((every.exp() * every).sum() if entropy else 0)

        def fused() -> Tensor:
            results = moepatch.linear_log_probs(x, weight, labels, entropy=entropy)
            return sum(result.sum() for result in results if result is not None)

        return [plain, fused]

    cases = {
        "loss": (losses(labels, weight), [x, weight]),
        "loss, a quarter labelled": (losses(few, weight), [x, weight]),
        "loss, frozen head": (losses(labels, weight.detach()), [x]),
        "log-probs": (log_probs(False), [x, weight]),
        "log-probs and entropy": (log_probs(True), [x, weight]),
        "log-probs and entropy, forward": (log_probs(True), []),
    }
    for name, (sides, inputs) in cases.items():
        plain, fused = (speed.measure(speed.Workload(side, inputs, None), x.device, 5) for side in sides)
        times = f"{plain.ms:.1f} -> {fused.ms:.1f} ms ({plain.ms / fused.ms:.2f}x)"
        print(f"{name:31} {times}, peak {plain.peak_mib / 1024:.1f} -> {fused.peak_mib / 1024:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
