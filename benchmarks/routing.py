"""What each routing tool adds to a step of the job: all layers, LoRA, autocast, checkpointing and fused AdamW.

usage: python -m benchmarks.routing [--model NAME] [--layers N] [--tokens T] [--rounds N]

A round has one plain step and one with each tool, in a random order. Each step is compared with the plain one of its
round, so that a drifting clock cancels. "nothing" shows the noise. `record` and `replay` are attached and removed
inside each timed step, before its backward, as in an RL loop. "forward" is the host's time until the forward returns.

The garbage collector stays on, but skips the objects that are there after the warm-up. One pass over those would
outweigh any tool, in whichever step it fell.

Neither the replayed ids nor the capacity change the experts' work: the ids are the model's own, and a dropped slot is
still computed. Without a GPU, `--model tiny --layers 2 --tokens 16 --rounds 2` checks that the script works.
"""

from __future__ import annotations

import argparse
import gc
import random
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


class Times(NamedTuple):
    """In milliseconds from the start of a step."""

    forward: float
    step: float


def timed_step(job: Job, ids: Tensor, tool: Tool) -> Times:
    accelerator = torch.get_device_module(job.device.type)
    with tool.for_the_run():
        accelerator.synchronize()
        start = time.perf_counter()
        with tool.for_each_forward(), torch.autocast(job.device.type, job.dtype, enabled=job.dtype != torch.float32):
            loss = job.model(**models.text_batch(job.base, ids)).loss
        forward = time.perf_counter()
        loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        accelerator.synchronize()
        return Times(1e3 * (forward - start), 1e3 * (time.perf_counter() - start))


def in_rounds(job: Job, ids: Tensor, tools: dict[str, Tool], rounds: int) -> dict[str, list[Times]]:
    for tool in tools.values():  # kernels are compiled, and replays recorded if four layers are alike
        timed_step(job, ids, tool)
    gc.collect()
    gc.freeze()
    times: dict[str, list[Times]] = {name: [] for name in tools}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(tools), len(tools)):
            times[name].append(timed_step(job, ids, tools[name]))
    gc.unfreeze()
    return times


def compare(steps: list[Times], plain: list[Times]) -> str:
    pairs = list(zip(steps, plain, strict=True))
    added = [step.step / base.step - 1 for step, base in pairs]
    spread = f"{statistics.mean(added):+.2%} ± {statistics.stdev(added) / len(added) ** 0.5:.2%}"
    forward = statistics.median(step.forward - base.forward for step, base in pairs)
    return f"{statistics.median(added):+.2%} (mean {spread}), forward {forward:+.1f} ms"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=NAMES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=count, help="default: all")
    parser.add_argument("--tokens", type=count, default=4096)
    parser.add_argument("--rounds", type=count, default=18, help="steps with each tool, at least 2")
    args, device = parser.parse_args(argv), devices.choose("auto")
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    moepatch.apply(backend="reference" if device.type == "cpu" else "auto", strict=True)
    config = config_of(args.model, args.layers)
    job = Job(build(config, torch.bfloat16, device))
    job.restart(learning_rate=0)  # or the routing would drift from the recording
    model, ids = job.model, job.random_ids(args.tokens, LENGTH)
    recording = record(model)
    timed_step(job, ids, Tool(for_each_forward=lambda: recording))
    tools = {
        "plain": Tool(),
        "nothing": Tool(),
        "LoadMonitor": Tool(lambda: LoadMonitor(model)),
        "record": Tool(for_each_forward=lambda: record(model)),
        "replay": Tool(for_each_forward=lambda: replay(model, recording)),
        "both losses": Tool(lambda: configure(model, RoutingConfig(balance_loss=1e-3, z_loss=1e-3))),
        "capacity": Tool(lambda: configure(model, RoutingConfig(capacity_factor=1))),
    }
    layers = config.get_text_config().num_hidden_layers
    print(f"{devices.name_of(device)}, {args.model}, {layers} layers, {ids.numel()} tokens, median of {args.rounds}")
    times = in_rounds(job, ids, tools, args.rounds)
    plain = times.pop("plain")
    forward, step = map(statistics.median, zip(*plain, strict=True))
    print(f"{'plain':12} {step:.1f} ms, forward {forward:.1f} ms")
    for name, steps in times.items():
        print(f"{name:12} {compare(steps, plain)}")
    for patch in moepatch.status().to_dict()["patches"]:
        for reason, calls in patch["fallbacks"].items():
            print(f"stepped down {calls} times in {patch['target']}: {reason}")


if __name__ == "__main__":
    main()
