"""Time each of the experts' plain kernels alone, with its chosen tile and with the neighbours of that.

usage: python benchmarks/tiles.py [--model PRESET] [--tokens T ...]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton

from moepatch.cuda.device import gpu_of
from moepatch.cuda.experts.activation import activation_backward
from moepatch.cuda.experts.combine import combine
from moepatch.cuda.experts.products import multiply_rows, project_up
from moepatch.cuda.experts.sort import sort_slots
from moepatch.cuda.experts.weight_grads import matrix_grad
from moepatch.cuda.tiles import Tile, expert_tiles
from moepatch.measure.presets import PRESETS, Preset
from moepatch.measure.speed import random_routing
from moepatch.ops.activation import SWIGLU

ROW_TILES = [Tile(128, 256, 64, 8, stages, True, persistent) for stages in (3, 4) for persistent in (True, False)]
ROW_TILES += [Tile(128, 128, 64, 4, 3, True, False), Tile(128, 256, 32, 8, 7, True, True)]
GRAD_TILES = [
    Tile(m, n, 64, 8, stages, True, run > 1, run, pieces)
    for m, n in ((128, 256), (256, 128))
    for stages, pieces in ((6, 1), (7, 2))
    for run in (1, 2, 4)
]


def candidates(preset: Preset, tokens: int) -> Iterator[tuple[str, str, Callable[[], object]]]:
    new = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    hidden, width, count, k = preset.hidden, preset.width, preset.experts, preset.choices
    scores, ids = random_routing(preset, tokens, 0.5, torch.device("cuda"))
    scores, order = scores.bfloat16(), sort_slots(ids, count)
    rows = len(order.slot_of_row)
    x, w1, w2 = new(tokens, hidden), new(count, 2 * width, hidden) * 0.02, new(count, hidden, width) * 0.02
    z, a, dz, y = new(2, rows, width), new(rows, width), new(rows, 2 * width), new(rows, hidden)
    swiglu = {"interleaved": False, "activation": SWIGLU}
    yield "sort", "*", lambda: sort_slots(ids, count)
    yield "combine", "*", lambda: combine(y, scores, order, k, x.dtype)
    yield "combine_grad", "*", lambda: combine(y, None, order, k, x.dtype)
    passes = (a.clone(), z, scores, scores.clone(), x, None, order)
    yield "activation", "*", lambda: activation_backward(*passes, keep_activation=True, **swiglu)
    products: dict[str, Callable[[Tile], object]] = {
        "up": lambda tile: project_up(x, w1, None, z, order, tile, k=k, depth_last=True, **swiglu),
        "down": lambda tile: multiply_rows(a, w2, order, tile, depth_last=True),
        "activation_grad": lambda tile: multiply_rows(x, w2, order, tile, depth_last=False, k=k),
        "input_grad": lambda tile: multiply_rows(dz, w1, order, tile, depth_last=False),
        "gate_up_grad": lambda tile: matrix_grad(dz, x, order, k, tile, x.dtype, hidden_first=False),
        "down_grad": lambda tile: matrix_grad(a, x, order, k, tile, x.dtype, hidden_first=True),
    }
    chosen = expert_tiles(gpu_of(x)._replace(gluon=False), hidden, width, 2, False)._asdict()
    for name, product in products.items():
        for tile in dict.fromkeys(
            [chosen[name], *(GRAD_TILES if name in ("gate_up_grad", "down_grad") else ROW_TILES)]
        ):
            label = f"{tile.rows}x{tile.cols}x{tile.depth} w{tile.warps} s{tile.stages}{' p' * tile.persistent}"
            label += f" run {tile.run}" * (tile.run > 1)
            yield name, label + " *" * (tile == chosen[name]), partial(product, tile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 4096])
    parser.add_argument("--compile", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    preset, workers = PRESETS[args.model], min(12, os.cpu_count() or 1)
    if args.compile is not None:
        for _, _, run in list(candidates(preset, 1024))[args.compile :: workers]:
            time_us(run)
        return
    for worker in [subprocess.Popen([sys.executable, *sys.argv, "--compile", str(i)]) for i in range(workers)]:
        worker.wait()
    for tokens in args.tokens:
        table: dict[str, list[tuple[float, str]]] = {}
        for name, label, run in candidates(preset, tokens):
            table.setdefault(name, []).append((time_us(run), label))
        print(f"T={tokens}, microseconds, * marks the chosen tile")
        for name, results in table.items():
            print(f"  {name:16}", " | ".join(f"{us:.0f} {label}" for us, label in sorted(results)))


def time_us(run: Callable[[], object]) -> float:
    try:
        return 1e3 * triton.testing.do_bench(run, warmup=10, rep=40, return_mode="median")
    except triton.runtime.errors.OutOfResources:
        return float("inf")


if __name__ == "__main__":
    main()
