"""Time the first step of the job (see benchmarks/job.py) on an empty Triton cache, and the second.

usage: python -m benchmarks.cold_start [--cache FOLDER]

With --cache, a second run times the first step on a full cache.
Without a GPU, `--model tiny --tokens 64` checks that the script works.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from triton import knobs

import moepatch
from benchmarks.job import DEVICE, options_of
from moepatch.cli.arguments import count
from moepatch.cuda.ahead.threads import spare_cores
from moepatch.measure.job import Job, build, config_of
from moepatch.measure.presets import NAMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=NAMES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=count, help="default: all")
    parser.add_argument("--tokens", type=count, default=4096, help="of the one sequence")
    parser.add_argument("--side", default="moepatch", help="as in benchmarks/job.py, such as moepatch-layer")
    parser.add_argument("--cache", help="default: a new folder")
    args, compiled = parser.parse_args(), list[tuple[float, str]]()

    def listener(src: Any, times: Any, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            compiled.append((times.total / 1e6, src.name))

    with tempfile.TemporaryDirectory() as empty:
        knobs.cache.dir, knobs.compilation.listener = args.cache or empty, listener
        job = Job(build(config_of(args.model, args.layers), torch.bfloat16, DEVICE))
        moepatch.apply(**options_of(args.side))
        for name in ("first", "second"):
            job.reset_peak()
            ms, _ = job.step(job.random_ids(args.tokens, args.tokens))
            print(f"{name} step: {ms / 1e3:.2f} s, peak {job.peak_mib():.0f} MiB")
    print(f"{len(compiled)} kernels compiled on {spare_cores()} cores, in {sum(s for s, _ in compiled):.1f} s together")
    for seconds, name in sorted(compiled, reverse=True)[:5]:
        print(f"{seconds:6.1f} s  {name}")


if __name__ == "__main__":
    main()
