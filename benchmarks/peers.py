"""The experts layer with the same weights and routing: stock, Liger, SonicMoE, moepatch and the cuBLAS ceiling.

usage: python -m benchmarks.peers [--json FILE]

docs/performance.md says how to install the peers. Both compile and tune themselves on first use, which takes minutes.
Without a GPU, `--model tiny --tokens 64 --without Liger SonicMoE` checks that the script works.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import moepatch
from moepatch.measure import devices, speed
from moepatch.measure.presets import PRESETS, Preset

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKEND = "triton" if DEVICE.type == "cuda" else "reference"
SKEW, ROUNDS = 0.5, 3
SONIC_TILES = [(128, 256, False), (256, 128, False), (128, 192, True), (128, 128, True)]
"""Rows, columns and ping-pong, in clusters of 2 x 1. Tuning over all of its tiles gave no result in four minutes."""


def own(layer: nn.Module, preset: Preset, tokens: int, backward: bool) -> speed.Workload:
    torch.manual_seed(tokens)
    return speed.layer_workload(layer, preset, tokens, SKEW, backward)


def liger(layer: nn.Module, preset: Preset, tokens: int, backward: bool) -> speed.Workload:
    from liger_kernel.transformers.swiglu import LigerExperts

    twin = copy.copy(layer)
    twin.forward = MethodType(LigerExperts.forward, twin)
    return own(twin, preset, tokens, backward)


def sonic(layer: Any, preset: Preset, tokens: int, backward: bool) -> speed.Workload:
    """Its fastest path, that of a fixed top-k, less the router. Weights, ids and scores come as it likes them."""
    from quack import gemm_interface
    from sonicmoe import functional
    from sonicmoe.enums import ActivationType

    for tuner in (gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned):
        tuner.configs = [one for one in tuner.configs if _is_tried(one.kwargs["config"])]
    x = own(layer, preset, tokens, True).inputs[0]
    scores, ids = speed.random_routing(preset, tokens, SKEW, DEVICE)
    scores, ids, k, swiglu = scores.requires_grad_(), ids.int(), preset.choices, ActivationType.SWIGLU
    interleaved = layer.gate_up_proj.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    w1, w2 = (w.detach().permute(1, 2, 0).requires_grad_() for w in (interleaved, layer.down_proj))

    def forward() -> Tensor:
        counts, offsets = ids.new_empty(preset.experts), ids.new_empty(preset.experts + 1)
        maps = [ids.new_empty(tokens * k) for _ in range(3)]
        functional.TC_topk_router_metadata_triton(ids, preset.experts, counts, offsets, *maps)
        a, z = functional._UpProjection.apply(
            x, w1, None, offsets, tokens * k, k, *maps, None, False, swiglu, not backward, False
        )
        return functional._DownProjection.apply(a, z, w2, None, scores, offsets, tokens, k, *maps, None, False, swiglu)

    return speed.Workload(forward, [x, scores, w1, w2] if backward else [], torch.randn_like(x))


def _is_tried(config: Any) -> bool:
    tile = config.tile_m, config.tile_n, config.pingpong
    return tile in SONIC_TILES and (config.cluster_m, config.cluster_n, config.swap_ab) == (2, 1, False)


def ceiling(layer: Any, preset: Preset, tokens: int, backward: bool) -> speed.Workload:
    """The products as cuBLAS does them when every expert has the same number of rows, and nothing else."""
    w1, w2, rows = layer.gate_up_proj, layer.down_proj, tokens * preset.choices // preset.experts
    x, z, a = (w1.new_empty(preset.experts, rows, n).normal_() for n in (preset.hidden, w1.shape[1], preset.width))
    pairs = [(x, w1.mT), (a, w2.mT), (x, w2), (x.mT, a), (z, w1), (z.mT, x)]

    def products() -> Tensor:
        for left, right in pairs[: 6 if backward else 2]:
            out = torch.bmm(left, right)
        return out

    return speed.Workload(products, [], None)


SIDES: dict[str, Callable[[Any, Preset, int, bool], speed.Workload]] = {
    "stock": own,
    "Liger": liger,
    "SonicMoE": sonic,
    "moepatch": own,
    "ceiling": ceiling,
}


def compare(layer: nn.Module, preset: Preset, tokens: int, backward: bool, names: list[str]) -> dict[str, Any]:
    """The sides take turns, since a card at its power limit runs slower after hard work."""
    workloads = {name: SIDES[name](layer, preset, tokens, backward) for name in names}
    runs: dict[str, list[speed.Measurement]] = {name: [] for name in names}
    with torch.no_grad():
        expected = own(layer, preset, tokens, False).forward().float()
    for turn in range(ROUNDS):
        for name in names[:: -1 if turn % 2 else 1]:
            with moepatch.patched(backend=BACKEND, strict=True) if name == "moepatch" else nullcontext():
                runs[name].append(speed.measure(workloads[name], DEVICE, 20))
                with torch.no_grad():
                    if name != "ceiling" and not (workloads[name].forward() - expected).norm() < 0.02 * expected.norm():
                        raise SystemExit(f"{name} does not compute what stock does")
    return {
        name: {"ms": statistics.median(run.ms for run in its), "peak_mib": its[-1].peak_mib or 0}
        for name, its in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    plain = [name for name, preset in PRESETS.items() if preset.family != "gpt_oss"]
    parser.add_argument("--model", choices=plain, default="qwen3-30b-a3b")
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[16384, 32768, 4096, 1024], help="Liger tunes on the first"
    )
    parser.add_argument("--without", choices=["Liger", "SonicMoE"], nargs="+", default=[])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    preset, names = PRESETS[args.model], [name for name in SIDES if name not in args.without]
    layer = speed.build_layer(preset, torch.bfloat16, DEVICE)
    rows: list[dict[str, Any]] = []
    for backward in (True, False):
        print("forward + backward" if backward else "forward", "in ms, speedup over stock, peak MiB")
        for tokens in args.tokens:
            sides = compare(layer, preset, tokens, backward, names)
            rows.append({"tokens": tokens, "backward": backward, "sides": sides})
            stock = sides["stock"]["ms"]
            cells = [f"{name} {s['ms']:.2f} {stock / s['ms']:.2f}x {s['peak_mib']:.0f}" for name, s in sides.items()]
            print(f"T={tokens:<6}", " | ".join(cells), flush=True)
            if args.json:
                facts = {"version": 1, "model": args.model, "device": devices.name_of(DEVICE), "rows": rows}
                args.json.write_text(json.dumps(facts, indent=1))


if __name__ == "__main__":
    main()
