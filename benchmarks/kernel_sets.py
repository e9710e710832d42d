"""The experts layer, forward + backward, on the kernels and tiles that each kind of card gets, all on this card.

usage: python -m benchmarks.kernel_sets [--models NAME ...] [--sets NAME ...] [--tokens T ...] [--held SMS]

That shows how the tiles compare here, and not how the other cards behave. Each line is JSON.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

import moepatch
from moepatch.cuda import device
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS

MODELS = {**PRESETS, "mixtral": PRESETS["qwen3-30b-a3b"]._replace(hidden=4096, width=14336, experts=8, choices=2)}
SHAPES = ["qwen3-30b-a3b", "qwen3-235b-a22b", "qwen3-next-80b-a3b", "gpt-oss-20b", "mixtral"]
SETS: dict[str, dict[str, Any]] = {
    "chosen": {},
    "plain": {"gluon": False},
    "sm80": {"gluon": False, "capability": 80},
    "sm89": {"gluon": False, "capability": 89},
    "sm120": {"gluon": False, "capability": 120},
}
_TURNS = 3
"""Of timings with the SMs free and held, so that the clock's swings reach both alike."""
_LONGEST_HOLD_NS = tl.constexpr(20 * 10**9)


@triton.jit
def _hold_kernel(stop: tl.tensor) -> None:
    began = globaltimer()
    while (tl.load(stop, volatile=True) == 0) & (globaltimer() - began < _LONGEST_HOLD_NS):
        tl.inline_asm_elementwise("nanosleep.u32 100000; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@contextmanager
def holding(processors: int) -> Iterator[None]:
    """As NCCL does, keep enough of these SMs' registers that no product fits beside."""
    stop, stream = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.Stream(priority=-1)
    stop.fill_(0)  # The first use of a kernel loads it, which would wait for the one that holds.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _hold_kernel[(processors,)](stop, num_warps=32)
    try:
        yield
        if stream.query():
            raise RuntimeError("the SMs were let go before the timing ended")
    finally:
        stop.fill_(1)
        stream.synchronize()


def figures(workload: speed.Workload, where: torch.device, repeats: int, held: int) -> dict[str, float]:
    def once() -> None:
        torch.autograd.grad(workload.forward(), workload.inputs, workload.upstream)

    found = {"ms": speed.measure(workload, where, repeats).ms}
    if held:
        free, beside = [], []
        for _ in range(_TURNS):
            free += speed.times(once, where, repeats)
            with holding(held):
                beside += speed.times(once, where, repeats)
        found |= {"free_ms": statistics.median(free), "held_ms": statistics.median(beside)}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=SHAPES)
    parser.add_argument("--sets", choices=SETS, nargs="+", default=list(SETS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--held", type=int, default=0, help="also time it beside a kernel that holds this many SMs")
    args = parser.parse_args()
    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    probe = torch.empty(0, device=where)
    card = device.gpu_of(probe)
    for model in args.models:
        layer = speed.build_layer(MODELS[model], torch.bfloat16 if where.type == "cuda" else torch.float16, where)
        for tokens in args.tokens:
            timed = partial(figures, speed.layer_workload(layer, MODELS[model], tokens, 0.5, True), where, args.repeats)
            stock = timed(0)["ms"]
            moepatch.apply(backend="triton", strict=True)
            for name in args.sets:
                with mock.patch.object(device, "_describe", {probe.device: card._replace(**SETS[name])}.get):
                    ours = timed(args.held)
                row = {"model": model, "tokens": tokens, "set": name, "stock_ms": stock, **ours}
                print(json.dumps({"version": 1, **row, "speedup": stock / ours["ms"]}), flush=True)
            moepatch.revert()


if __name__ == "__main__":
    main()
