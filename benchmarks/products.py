"""Each of the experts' six products, back to back on its own, against cuBLAS with equal rows for every expert.

usage: python benchmarks/products.py [--model PRESET] [--tokens T ...] [--repeats N]

Without a GPU, `TRITON_INTERPRET=1` and `--model tiny --tokens 64 --repeats 1` check that the script works.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.plan import Weights, plan
from moepatch.cuda.experts.sort import sort_slots
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS, Preset
from moepatch.ops.experts import spec_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16


def products(preset: Preset, tokens: int) -> dict[str, tuple[Callable[[], Any], Tensor, Tensor]]:
    """Our launch, and the two operands of the same product for `torch.bmm`."""
    new = partial(torch.randn, dtype=DTYPE, device=DEVICE)
    hidden, width, count, k = preset.hidden, preset.width, preset.experts, preset.choices
    scores, ids = speed.random_routing(preset, tokens, 0.5, DEVICE)
    scores, order = scores.to(DTYPE), sort_slots(ids, count)
    rows = len(order.slot_of_row)
    x, w1, w2 = new(tokens, hidden), new(count, 2 * width, hidden) * 0.02, new(count, hidden, width) * 0.02
    z, a, dz = new(2, rows, width), new(rows, width), new(rows, 2 * width)
    xs, zs, acts = (new(count, tokens * k // count, side) for side in (hidden, 2 * width, width))
    spec = spec_of(ops.Experts(ops.Projection(ops.Dense(w1)), ops.Projection(ops.Dense(w2))), DTYPE)
    kernels = plan(spec, gpu_of(x))
    up = partial(kernels.fused.activate_up, x, Weights(w1), order, k, z)
    down = partial(kernels.fused.down, a, Weights(w2), order, None)
    back_down = partial(kernels.fused.through_activation, x, Weights(w2), order, z, scores, True)
    down_grad = partial(kernels.fused.down_grad, a, x, order, k, DTYPE)
    back_up = partial(kernels.up.input_grad, dz, Weights(w1), order, None)
    up_grad = partial(kernels.up.matrix_grad, dz, x, order, k, DTYPE)
    return {
        "up": (up, xs, w1.mT),
        "down": (down, acts, w2.mT),
        "activation_grad": (back_down, xs, w2),
        "down_grad": (down_grad, xs.mT, acts),
        "input_grad": (back_up, zs, w1),
        "gate_up_grad": (up_grad, zs.mT, xs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    plain = [name for name, preset in PRESETS.items() if preset.family != "gpt_oss"]
    parser.add_argument("--model", choices=plain, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 1024])
    parser.add_argument("--repeats", type=int, default=200, help="enough for the card to reach its power limit")
    args = parser.parse_args()

    def microseconds(run: Callable[[], Any]) -> float:
        return 1e3 * speed.measure(speed.Workload(lambda: _first(run()), [], None), DEVICE, args.repeats).ms

    for tokens in args.tokens:
        for name, (ours, left, right) in products(PRESETS[args.model], tokens).items():
            times = microseconds(ours), microseconds(partial(torch.bmm, left, right))
            print(f"T={tokens:<6} {name:16} moepatch {times[0]:.0f} us  cuBLAS {times[1]:.0f} us", flush=True)


def _first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


if __name__ == "__main__":
    main()
