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

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.choice import back_through_activation, matrix_grad, multiply_rows, project_up
from moepatch.cuda.experts.sort import sort_slots
from moepatch.cuda.tiles import expert_tiles
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS, Preset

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
    tiles, swiglu = expert_tiles(gpu_of(x), hidden, width, 2, False), {"interleaved": False, "clamp": None}
    up = partial(project_up, x, w1, None, z, order, tiles.up, k=k, depth_last=True, **swiglu)
    down = partial(multiply_rows, a, w2, order, tiles.down, depth_last=True)
    back_down = partial(back_through_activation, x, w2, None, z, scores, order, tiles.activation_grad, **swiglu)
    down_grad = partial(matrix_grad, a, x, order, k, tiles.down_grad, DTYPE, hidden_first=True)
    back_up = partial(multiply_rows, dz, w1, order, tiles.input_grad, depth_last=False)
    up_grad = partial(matrix_grad, dz, x, order, k, tiles.gate_up_grad, DTYPE, hidden_first=False)
    return {
        "up": (up, xs, w1.mT),
        "down": (down, acts, w2.mT),
        "activation_grad": (partial(back_down, depth_last=False, keep_activation=True), xs, w2),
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
