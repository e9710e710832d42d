"""What each routing tool adds to a step of the job: all layers, LoRA, autocast, checkpointing and fused AdamW.

usage: python -m benchmarks.routing [--model NAME] [--layers N] [--tokens T] [--rounds N]

Steps with and without a tool alternate, so that a drifting clock cancels. "nothing" shows the noise. `record` and
`replay` are attached and removed inside each timed step, before its backward, as in an RL loop.

Neither the replayed ids nor the capacity change the experts' work: the ids are the model's own, and a dropped slot is
still computed. Without a GPU, `--model tiny --layers 2 --tokens 16 --rounds 2` checks that the script works.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moepatch
from moepatch.cli.arguments import count
from moepatch.measure import devices, models
from moepatch.measure.job import Job, build, config_of
from moepatch.measure.presets import NAMES
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay

LENGTH = 4096
Attach = Callable[[], AbstractContextManager[Any]]


class Tool(NamedTuple):
    for_the_run: Attach = nullcontext
    for_each_forward: Attach = nullcontext


def milliseconds(job: Job, ids: Tensor, around_forward: Attach = nullcontext) -> float:
    accelerator = torch.get_device_module(job.device.type)
    accelerator.synchronize()
    start = time.perf_counter()
    with around_forward(), torch.autocast(job.device.type, job.dtype, enabled=job.dtype != torch.float32):
        loss = job.model(**models.text_batch(job.base, ids)).loss
    loss.backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    accelerator.synchronize()
    return 1e3 * (time.perf_counter() - start)


def compare(job: Job, ids: Tensor, tool: Tool, rounds: int) -> str:
    def with_tool() -> float:
        with tool.for_the_run():
            return milliseconds(job, ids, tool.for_each_forward)

    for _ in range(2):  # kernels are compiled, and replays recorded
        with_tool()
    plain, added = [milliseconds(job, ids)], []
    for _ in range(rounds):
        during = with_tool()
        plain.append(milliseconds(job, ids))
        added.append(during / statistics.mean(plain[-2:]) - 1)
    spread = f"{statistics.mean(added):+.2%} ± {statistics.stdev(added) / rounds**0.5:.2%}"
    return f"{statistics.median(added):+.2%} of {statistics.median(plain):.1f} ms (mean {spread})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=NAMES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=count, help="default: all")
    parser.add_argument("--tokens", type=count, default=4096)
    parser.add_argument("--rounds", type=count, default=12, help="steps with each tool, at least 2")
    args, device = parser.parse_args(argv), devices.choose("auto")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    moepatch.apply(backend="reference" if device.type == "cpu" else "auto", strict=True)
    config = config_of(args.model, args.layers)
    job = Job(build(config, torch.bfloat16, device))
    job.restart(learning_rate=0)  # or the routing would drift from the recording
    model, ids = job.model, job.random_ids(args.tokens, LENGTH)
    recording = record(model)
    milliseconds(job, ids, lambda: recording)
    tools = {
        "nothing": Tool(),
        "LoadMonitor": Tool(lambda: LoadMonitor(model)),
        "record": Tool(for_each_forward=lambda: record(model)),
        "replay": Tool(for_each_forward=lambda: replay(model, recording)),
        "both losses": Tool(lambda: configure(model, RoutingConfig(balance_loss=1e-3, z_loss=1e-3))),
        "capacity": Tool(lambda: configure(model, RoutingConfig(capacity_factor=1))),
    }
    layers = config.get_text_config().num_hidden_layers
    print(f"{devices.name_of(device)}, {args.model}, {layers} layers, {ids.numel()} tokens, median of {args.rounds}")
    for name, tool in tools.items():
        print(f"{name:12} {compare(job, ids, tool, args.rounds)}", flush=True)
    for patch in moepatch.status().to_dict()["patches"]:
        for reason, calls in patch["fallbacks"].items():
            print(f"stepped down {calls} times in {patch['target']}: {reason}")


if __name__ == "__main__":
    main()
