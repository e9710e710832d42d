"""Every kernel, forward and backward, at the sizes and ids that are likeliest to take it out of bounds.

usage: compute-sanitizer python -m tests.kernels.awkward_calls

Nothing is compared, because the references would take most of the time.
"""

import torch

from tests.kernels import cross_build
from tests.kernels.harness import Layer, PackedLayer, new_site

BF16 = torch.bfloat16
LAYERS = {
    "gluon": ((256, 256, 16, 8, BF16), {}),
    "gluon, long reductions": ((2048, 768, 16, 8, BF16), {}),
    "gluon, transposed, LoRA": ((256, 256, 16, 8, torch.float16, "transposed"), {"ranks": (3, 80)}),
    "sides of 64, gpt-oss's gate": ((320, 192, 5, 3, BF16, "gpt_oss"), {"ranks": (3, 80)}),
    "sides of 64, no gate": ((192, 320, 5, 3, BF16, "ungated+biased"), {}),
    "plain, LoRA": ((200, 72, 5, 3, BF16), {"ranks": (3, 80)}),
    "plain, few large experts": ((4104, 4104, 3, 2, BF16), {}),
    "plain, large tiles": ((2880, 2880, 3, 2, BF16, "gpt_oss"), {}),
    "pointers": ((100, 37, 5, 3, BF16), {}),
    "fp32": ((200, 72, 5, 3, torch.float32), {}),
    "gluon, own gate and norm": ((256, 256, 5, 3, BF16, "own_gate+post_norm"), {}),
    "plain, no gate, norm": ((200, 72, 5, 3, BF16, "ungated+biased+post_norm"), {}),
    "decoder, four bits": (("bnb_wide", 256, 256, 16, 8, BF16), {"ranks": (3, 80)}),
    "decoder, FP8": (("fp8", 768, 256, 16, 8, BF16), {}),
    "packed, few rows or expanded": (("mxfp4", 160, 96, 5, 3, BF16, "gpt_oss"), {"ranks": (3, 3)}),
}


def main():
    for name, (shape, options) in LAYERS.items():
        for tokens, strays in ((1, 0.0), (333, 0.2), (5, 1.0), (1111, 0.6)):  # the last runs in pairs
            packed = isinstance(shape[0], str)
            layer = PackedLayer(shape[0], tokens, *shape[1:], **options) if packed else Layer(tokens, *shape, **options)
            bad = torch.tensor([-1, layer.count, 2**31, -(2**40), 2**32 + 1], device=layer.ids.device)
            chosen = torch.rand_like(layer.ids, dtype=torch.float32) < strays
            layer.ids = torch.where(chosen, bad[layer.ids % len(bad)], layer.ids)
            leaves = [tensor.requires_grad_() for tensor in layer.inputs]
            torch.autograd.grad(layer.op(new_site(), *leaves).sum(), leaves)
        print(name, flush=True)
    with torch.device("cuda"):
        cross_build.small_ops().backward()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
