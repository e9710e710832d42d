"""One experts layer, forward + backward: plain, and expert-parallel through the real collectives.

usage: python benchmarks/parallel.py [TOKENS [PRESET]]
       torchrun --nproc-per-node 8 benchmarks/parallel.py [TOKENS [PRESET]] [--trace FOLDER]
       python benchmarks/parallel.py [TOKENS [PRESET]] --one-card --trace FOLDER

Every rank has TOKENS tokens of its own. The plain layer holds all experts, and does not communicate. At one rank the
ratio is the cost of dispatching alone. Without an accelerator it runs a small layer on the reference op.

"fp16" and "own_gate" are `fused` on other layers, each beside its own plain layer. The gate is Mish, which has no
epilogue and so runs as PyTorch code. One rank receives no slots for other ranks' experts, and with one stage it does
not divide the experts' gradient by the number of ranks.

--trace writes each rank's profiler traces in place of timing, and reports how far exchanges and products overlap.
Without --one-card it also reports the GPU's busy time, its idle gaps and its top kernels. The profiler slows the host,
which widens the gaps.
--one-card starts two ranks that share a GPU and talk through loopback. That shows what overlaps, but not what it gains.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import re
import tempfile
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moepatch
from moepatch.measure import devices, speed
from moepatch.measure.presets import PRESETS, Preset
from moepatch.parallel import Plan, expert_parallelize


class Case(NamedTuple):
    plan: Plan
    layer: str = "plain"


CASES = {
    "fused": Case(Plan()),
    "fp16": Case(Plan(), "plain_fp16"),
    "own_gate": Case(Plan(), "plain_own_gate"),
    "stages2": Case(Plan(stages=2)),
    "eager": Case(Plan(dispatcher="eager")),
}
TIMEOUT = timedelta(seconds=180)
TRACED_STEPS = 6
SHORTEST_GAP_US = 15
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_EXCHANGE = re.compile(r"nccl\w*Kernel_SendRecv|gloo:all_to_all")
_PRODUCT = re.compile(r"_(rows|sums|up|product|matrix|few_rows)_kernel|aten::mm$")
Spans = list[tuple[float, float]]


def start(store: dist.Store | None, rank: int, ranks: int) -> torch.device:
    """Without a store, torchrun has said where the ranks meet."""
    device = devices.choose("auto")
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) if store is None else 0)
        torch.get_device_module(device.type).set_device(device)
    backend = dist.get_default_backend_for_device(device)
    if store is None:
        dist.init_process_group(backend, timeout=TIMEOUT)
    else:  # NCCL refuses two ranks on one card, unless it takes them for different hosts
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    return device


def spans(events: list[dict[str, Any]], names: re.Pattern[str]) -> Spans:
    """When any of these ran, in ms, as disjoint spans. If the trace has a device's kernels, only those count."""
    events = [event for event in events if event.get("cat") == "kernel"] or events
    merged: Spans = []
    for begin, end in sorted((e["ts"], e["ts"] + e["dur"]) for e in events if "dur" in e and names.match(e["name"])):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return [(begin / 1e3, end / 1e3) for begin, end in merged]


def overlap(events: list[dict[str, Any]], steps: int) -> str:
    exchanges, products = spans(events, _EXCHANGE), spans(events, _PRODUCT)
    both = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in exchanges for b in products) / steps
    moving, multiplying = (sum(end - begin for begin, end in one) / steps for one in (exchanges, products))
    if not moving or not multiplying:
        return "the trace lacks the exchanges or the products"
    shares = f"{both / moving:.0%} of the exchanges, {both / multiplying:.0%} of the products"
    return f"exchanges {moving:.2f} ms, products {multiplying:.2f} ms, both at once {both:.2f} ms: {shares}"


def gpu_time(events: list[dict[str, Any]], steps: int) -> list[str]:
    """Means over the steps. The first is left out: the host has had no chance to run ahead of it."""
    work = sorted((event for event in events if event.get("cat") in _ON_GPU), key=lambda event: event["ts"])
    skipped = len(work) // steps
    if not skipped:
        return ["  the trace has no GPU work"]
    gaps, kernels = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    last = max(work[:skipped], key=_end)
    begin = _end(last)
    for index, event in enumerate(work[skipped:]):
        kernels[_short(event)].append(event["dur"])
        if event["ts"] > _end(last):
            gaps[f"#{index % skipped} {_short(last)} -> {_short(event)}"].append(event["ts"] - _end(last))
        last = max(last, event, key=_end)
    steps -= 1
    whole, idle = (_end(last) - begin) / steps, sum(map(sum, gaps.values())) / steps
    lines = [f"  a step takes {whole:.0f} us, in {skipped} launches: busy {whole - idle:.0f} us, idle {idle:.0f} us"]
    for place in sorted(gaps, key=lambda place: int(place[1:].split()[0])):
        if (gap := sum(gaps[place]) / steps) >= SHORTEST_GAP_US:
            lines.append(f"  idle {gap:6.0f} us  {place}")
    for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:15]:
        lines.append(f"  busy {sum(times) / steps:6.0f} us  {len(times) / steps:.0f} x {name}")
    return lines


def _end(event: dict[str, Any]) -> float:
    return event["ts"] + event["dur"]


def _short(event: dict[str, Any]) -> str:
    return re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event["name"])[:64]


def traced(work: speed.Workload, device: torch.device, file: Path, one_card: bool) -> str:
    """Steps follow each other without a wait, as they do when they are timed."""

    def run_steps(count: int) -> None:
        for _ in range(count):
            torch.autograd.grad(work.forward(), work.inputs, work.upstream)
        torch.get_device_module(device.type).synchronize()

    steps = 1 if one_card else TRACED_STEPS
    # Recording the host's operators would slow it further.
    only_gpu = [torch.profiler.ProfilerActivity.CUDA] if device.type == "cuda" and not one_card else None
    run_steps(3)
    with torch.profiler.profile(activities=only_gpu) as profile:
        if dist.get_world_size() > 1:
            dist.barrier()  # the profiler takes each rank another time to start
        run_steps(steps)
    profile.export_chrome_trace(str(file))
    events = json.loads(file.read_text())["traceEvents"]
    return "\n".join([f"{file}: {overlap(events, steps)}", *([] if one_card else gpu_time(events, steps))])


def plain_layers(preset: Preset, device: torch.device) -> dict[str, torch.nn.Module]:
    plain = speed.build_layer(preset, torch.float32 if device.type == "cpu" else torch.bfloat16, device)
    layers = {"plain": plain, "plain_fp16": copy.deepcopy(plain).half()}
    if hasattr(plain, "act_fn"):
        layers["plain_own_gate"] = copy.deepcopy(plain)
        layers["plain_own_gate"].act_fn = torch.nn.Mish()
    return layers


def timed(plain: speed.Workload, parallel: speed.Workload, device: torch.device, kind: str) -> str:
    runs = 3 if device.type == "cpu" else 150  # about a second, so that both sides run at the card's power limit
    before, after = speed.measure(plain, device, runs), speed.measure(parallel, device, 3 if kind == "eager" else runs)
    line = f"plain {before.ms:.2f} ms, {kind} {after.ms:.2f} ms: ratio {after.ms / before.ms:.3f}"
    if device.type != "cpu":
        line += f"; saved {before.saved_mib:.0f} -> {after.saved_mib:.0f} MiB"
        line += f", peak {before.peak_mib:.0f} -> {after.peak_mib:.0f} MiB"
    return line


def run(options: argparse.Namespace, device: torch.device) -> None:
    on_cpu, rank, ranks = device.type == "cpu", dist.get_rank(), dist.get_world_size()
    tokens = options.tokens or (256 if on_cpu else 16384)
    name = options.preset or ("tiny" if on_cpu else "qwen3-30b-a3b")
    moepatch.apply(backend="reference" if on_cpu else "auto", strict=True)
    torch.manual_seed(0)
    layers = plain_layers(PRESETS[name], device)
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("ep",))
    per_rank, plain = max(1, PRESETS[name].experts // ranks), list(layers)
    if ranks > PRESETS[name].experts:  # a model's own gate cannot have its width split
        plain = [layer for layer in plain if layer != "plain_own_gate"]
    cases = {kind: case for kind, case in CASES.items() if per_rank % case.plan.stages == 0 and case.layer in plain}
    for kind, case in cases.items():
        layers[kind] = expert_parallelize(copy.deepcopy(layers[case.layer]), mesh, case.plan)

    def work(kind: str) -> speed.Workload:
        return speed.layer_workload(layers[kind], PRESETS[name], tokens, 0.5, True)

    lines = [f"{devices.name_of(device)}, {dist.get_backend()}, {ranks} ranks, {name}, T={tokens} on each"]
    kinds = [kind for kind in cases if kind != "eager"]
    if options.trace:
        options.trace.mkdir(parents=True, exist_ok=True)
        for kind in kinds if options.one_card else [*plain, *kinds]:
            lines.append(traced(work(kind), device, options.trace / f"{kind}-rank{rank}.json", options.one_card))
    else:  # the repeat shows the noise
        lines += [timed(work(cases[kind].layer), work(kind), device, kind) for kind in (*kinds, *kinds, "eager")]
    (layout,) = moepatch.status(layers["fused"]).to_dict()["parallel"]
    lines.append(f"fused ran on {', '.join(layout['calls'])}; fallbacks: {', '.join(layout['fallbacks']) or 'none'}")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def _on_one_card(rank: int, options: argparse.Namespace, store: str) -> None:
    run(options, start(dist.FileStore(store, 2), rank, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", nargs="?", type=int)
    parser.add_argument("preset", nargs="?", choices=PRESETS)
    parser.add_argument("--trace", type=Path, metavar="FOLDER")
    parser.add_argument("--one-card", action="store_true")
    options = parser.parse_args()
    if not options.one_card:
        run(options, start(None if "RANK" in os.environ else dist.HashStore(), 0, 1))
    elif options.trace is None or "RANK" in os.environ:
        parser.error("--one-card starts its own ranks, and needs --trace: their times would mean nothing")
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_on_one_card, (options, os.path.join(folder, "store")), nprocs=2)


if __name__ == "__main__":
    main()
