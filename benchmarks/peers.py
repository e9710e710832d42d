"""The experts layer, forward + backward: stock, Liger and moepatch on the same weights and routing.

usage: pip install liger-kernel; python benchmarks/peers.py [--model PRESET] [--tokens T ...]

Liger tunes itself on first use, which takes minutes. Without a GPU, TRITON_INTERPRET=1 and LIGER_FUSED_MOE_AUTOTUNE=0
with `--model tiny` check that the script works.
"""

from __future__ import annotations

import argparse
from types import MethodType
from unittest import mock

import torch
from liger_kernel.transformers.swiglu import LigerExperts

import moepatch
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    plain = [name for name, preset in PRESETS.items() if preset.family != "gpt_oss"]
    parser.add_argument("--model", choices=plain, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 16384, 32768])
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    preset, gpu = PRESETS[args.model], torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    layer = speed.build_layer(preset, torch.bfloat16 if gpu else torch.float32, device)
    for tokens in args.tokens:
        workload = speed.layer_workload(layer, preset, tokens, 0.5, True)
        times = {"stock": speed.measure(workload, device, args.repeats).ms}
        with mock.patch.object(layer, "forward", MethodType(LigerExperts.forward, layer)):
            times["Liger"] = speed.measure(workload, device, args.repeats).ms
        with moepatch.patched(backend="triton", strict=True):
            times["moepatch"] = speed.measure(workload, device, args.repeats).ms
        print(
            f"T={tokens}:", ", ".join(f"{name} {ms:.2f} ms ({times['stock'] / ms:.2f}x)" for name, ms in times.items())
        )


if __name__ == "__main__":
    main()
