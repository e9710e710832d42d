"""The experts layer, forward + backward, with the same weights stored plain and transposed (as Qwen3-VL-MoE has them).

usage: python benchmarks/layouts.py [TOKENS]
"""

from __future__ import annotations

import sys

import torch

from moepatch import ops
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS
from moepatch.patching.site import site_of

PRESET, DEVICE = PRESETS["qwen3-30b-a3b"], torch.device("cuda")


def milliseconds(tokens: int, transposed: bool) -> float:
    site = site_of("benchmark")
    site.strict = True
    torch.manual_seed(0)
    shapes = ((2 * PRESET.width, PRESET.hidden), (PRESET.hidden, PRESET.width))
    matrices = [0.02 * torch.randn(PRESET.experts, *shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]
    gate_up, down = ((matrix.mT.contiguous() if transposed else matrix).requires_grad_() for matrix in matrices)
    weights = ops.Experts(*[ops.Projection(ops.Dense(matrix, transposed)) for matrix in (gate_up, down)])
    x = torch.randn(tokens, PRESET.hidden, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    scores, ids = speed.random_routing(PRESET, tokens, 0.5, DEVICE)
    scores = scores.bfloat16().requires_grad_()
    inputs = [x, scores, gate_up, down]
    workload = speed.Workload(lambda: ops.experts(site, x, ids, scores, weights), inputs, torch.randn_like(x))
    return speed.measure(workload, DEVICE, 20).ms


def main() -> None:
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 16384
    for _ in range(2):  # the repeat shows the noise
        plain, transposed = milliseconds(tokens, False), milliseconds(tokens, True)
        print(f"T={tokens}: plain {plain:.2f} ms, transposed {transposed:.2f} ms ({transposed / plain - 1:+.1%})")


if __name__ == "__main__":
    main()
