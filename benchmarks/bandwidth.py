"""The memory-bound ops against a plain copy: bytes that each must read and write, over its time.

usage: python benchmarks/bandwidth.py [TOKENS]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import triton

from moepatch import ops
from moepatch.patching.site import site_of


def new(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def terabytes_per_second(run: Callable[[], object], moved: int) -> float:
    def several() -> None:  # back to back, so that the host is ahead of the device
        for _ in range(8):
            run()

    return 8 * moved / triton.testing.do_bench(several, warmup=20, rep=100, return_mode="median") / 1e9


def report(name: str, op: Callable[..., Any], inputs: list[torch.Tensor], passes: tuple[int, int], copy: float) -> None:
    """`passes`: how many tensors the size of the output the forward and the backward each move."""
    outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream, size = [torch.randn_like(out) for out in outputs], sum(out.nbytes for out in outputs)
    forward = terabytes_per_second(lambda: op(*inputs), passes[0] * size)
    backward = terabytes_per_second(
        lambda: torch.autograd.grad(outputs, inputs, upstream, retain_graph=True), passes[1] * size
    )
    print(f"{name:32} forward {forward / copy:4.0%}  backward {backward / copy:4.0%}")


def main() -> None:
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 131072
    site = site_of("benchmark")
    site.strict = True
    source, target = new(tokens, 4096).detach(), new(tokens, 4096).detach()
    copy = terabytes_per_second(lambda: target.copy_(source), 2 * source.nbytes)
    print(f"{torch.cuda.get_device_name()}, bf16, T={tokens}: a copy moves {copy:.2f} TB/s")

    def norm(x: torch.Tensor, weight: torch.Tensor) -> Any:
        return ops.rms_norm(site, x, weight, 1e-6, ops.NormStyle())

    for shape in ((2048,), (4096,), (32, 128)):
        report(f"RMSNorm {shape}", norm, [new(tokens, *shape), new(shape[-1])], (3, 3), copy)  # it saves a copy
    cos, sin = new(1, 4096, 128).detach(), new(1, 4096, 128).detach()
    heads = [new(tokens // 4096, 4096, count, 128).transpose(1, 2) for count in (32, 4)]
    report("RoPE (32 + 4, 128)", lambda q, k: ops.rope(site, q, k, cos, sin, ops.RopeStyle()), heads, (2, 2), copy)
    report(
        "SwiGLU (6144,)",
        lambda *t: ops.gated_activation(site, *t),
        [new(tokens, 6144), new(tokens, 6144)],
        (3, 5),
        copy,
    )


if __name__ == "__main__":
    main()
