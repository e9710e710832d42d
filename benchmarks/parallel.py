"""One experts layer, forward + backward: plain, and expert-parallel through the real collectives.

usage: python benchmarks/parallel.py [TOKENS [PRESET]]
       torchrun --nproc-per-node 8 benchmarks/parallel.py [TOKENS [PRESET]]

Every rank has TOKENS tokens of its own. The plain layer holds all experts, and does not communicate. At one rank the
ratio is the cost of dispatching alone. Without an accelerator it runs a small layer on the reference op.
"""

from __future__ import annotations

import copy
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moepatch
from moepatch.measure import devices, speed
from moepatch.measure.presets import PRESETS
from moepatch.parallel import Plan, expert_parallelize, fused


def start() -> torch.device:
    device = devices.choose("auto")
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.get_device_module(device.type).set_device(device)
    backend = dist.get_default_backend_for_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def main() -> None:
    device = start()
    on_cpu, rank, ranks = device.type == "cpu", dist.get_rank(), dist.get_world_size()
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 256 if on_cpu else 16384
    name = sys.argv[2] if len(sys.argv) > 2 else "tiny" if on_cpu else "qwen3-30b-a3b"
    moepatch.apply(backend="reference" if on_cpu else "auto", strict=True)
    torch.manual_seed(0)
    layers = {"plain": speed.build_layer(PRESETS[name], torch.float32 if on_cpu else torch.bfloat16, device)}
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("ep",))
    for dispatcher in ("fused", "eager"):
        layers[dispatcher] = expert_parallelize(copy.deepcopy(layers["plain"]), mesh, Plan(dispatcher=dispatcher))

    def measure(kind: str, repeats: int) -> speed.Measurement:
        return speed.measure(speed.layer_workload(layers[kind], PRESETS[name], tokens, 0.5, True), device, repeats)

    lines = [f"{devices.name_of(device)}, {dist.get_backend()}, {ranks} ranks, {name}, T={tokens} on each"]

    def compare(kind: str, repeats: int, note: str = "") -> None:
        plain, parallel = measure("plain", repeats), measure(kind, repeats)
        line = f"plain {plain.ms:.2f} ms, {kind}{note} {parallel.ms:.2f} ms: ratio {parallel.ms / plain.ms:.3f}"
        if not on_cpu:
            line += f"; saved {plain.saved_mib:.0f} -> {parallel.saved_mib:.0f} MiB"
            line += f", peak {plain.peak_mib:.0f} -> {parallel.peak_mib:.0f} MiB"
        lines.append(line)

    for _ in range(2):  # the repeat shows the noise
        compare("fused", 30)
    if ranks <= 2:
        with mock.patch.object(fused, "_few_ranks", return_value=False):
            compare("fused", 30, " as it runs on more than two ranks")
    compare("eager", 3)
    (layout,) = moepatch.status(layers["fused"]).to_dict()["parallel"]
    lines.append(f"fused ran on {', '.join(layout['calls'])}; fallbacks: {', '.join(layout['fallbacks']) or 'none'}")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
