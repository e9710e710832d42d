"""Forward + backward of eight layers with head and loss, in full and with LoRA: stock, moepatch and Liger.

usage: python -m benchmarks.step [--tokens T ...] [--kinds full lora lora-fp32] [--liger] [--profile]

`--liger` needs liger-kernel, which tunes itself on first use for minutes. Without a GPU, `--model tiny --tokens 64`
checks that the script works.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import peft
import torch
from torch import nn

import moepatch
from moepatch.measure import models, speed
from moepatch.measure.presets import PRESETS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KINDS = ("full", "lora", "lora-fp32")
SIDES = {"stock": {"disable": "all"}, 'disable="loss"': {"disable": "loss"}, "apply()": {}}


def build(preset: str, layers: int, kind: str) -> nn.Module:
    """LoRA is of rank 16, on both expert tensors and on q, k, v and o. PEFT's default keeps its factors in fp32."""
    gc.collect()
    torch.manual_seed(0)
    model = models.build(models.preset_config(PRESETS[preset], layers), torch.bfloat16, DEVICE)
    models.use_experts_backend(model, "grouped_mm")
    if kind == "full":
        return model
    config = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    with DEVICE:
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=kind == "lora-fp32")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # products of zeros draw less power, and so run faster
            nn.init.normal_(parameter, std=0.002)
    return model.train()


def patched(side: str) -> AbstractContextManager[object]:
    """Strict, so that a fallback is an error and not a figure."""
    backend = "auto" if DEVICE.type == "cuda" else "reference"
    return moepatch.patched(strict=True, backend=backend, **SIDES[side]) if side in SIDES else nullcontext()


def calls() -> set[str]:
    return {patch["group"] for patch in moepatch.status().to_dict()["patches"] if patch["calls"]}


def cells(args: argparse.Namespace) -> Iterator[tuple[str, str, nn.Module]]:
    """Liger comes last, since its patches stay."""
    for kind in args.kinds:
        model = build(args.model, args.layers, kind)
        yield from ((kind, side, model) for side in SIDES)
        del model
    if args.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe

        apply_liger_kernel_to_qwen3_moe()  # by class: its patch of a built model fails on PEFT's wrappers
        for kind in args.kinds:
            yield kind, "Liger", build(args.model, args.layers, kind)


def profile(workload: speed.Workload) -> None:
    with torch.profiler.profile() as trace:
        torch.autograd.grad(workload.forward(), workload.inputs)
        torch.accelerator.synchronize()
    kernels = [event for event in trace.key_averages() if event.device_type != torch.autograd.DeviceType.CPU]
    print(f"    kernels in all: {sum(kernel.device_time_total for kernel in kernels) / 1e3:.1f} ms")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_time_total)[:30]:
        print(f"    {kernel.device_time_total / 1e3:7.2f} ms {kernel.count:4}x {kernel.key[:150]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=PRESETS, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 4096])
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--liger", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list the kernels; the profiler slows all later steps")
    args = parser.parse_args()
    stock = {}
    for kind, side, model in cells(args):
        for tokens in args.tokens:
            torch.manual_seed(0)
            workload = speed.step_workload(model, tokens, 4096, True)
            with patched(side):
                ms, _, peak = speed.measure(workload, DEVICE, args.repeats)
                speedup, loss = stock.setdefault((kind, tokens), ms) / ms, workload.forward().item()
                print(
                    f"{kind:9} T={tokens:<6} {side:14} {ms:6.1f} ms {speedup:.2f}x  peak {(peak or 0) / 1024:5.2f} GiB"
                    f"  loss {loss:.4f}  {' '.join(sorted(calls()))}",
                    flush=True,
                )
                if args.profile and side == "apply()":
                    profile(workload)
        del model, workload


if __name__ == "__main__":
    main()
