"""Build every kernel for a GPU that need not be here, and print what each needs as a line of JSON.

usage: python -m tests.kernels.cross_build CAPABILITY [CASE ...]

The real launchers run on CPU tensors, with each launch turned into a compilation.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moepatch import ops
from moepatch.cuda import backend as cuda
from moepatch.cuda import destinations, device
from moepatch.cuda.experts.places import number_slots
from moepatch.cuda.experts.weighted_sum import weighted_sum
from moepatch.ops.activation import SWIGLU, Activation
from moepatch.ops.experts import spec_of
from tests.kernels.harness import FORMATS, Layer, PackedLayer, random_packed

BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def experts(hidden, width, dtype, layout="plain", *, weight_dtype=None, ranks=(0, 0)):
    layer = Layer(128, hidden, width, 2, 2, dtype, layout, weight_dtype, ranks)
    x, ids, scores, described = layer.arguments(*[tensor.cpu().requires_grad_() for tensor in layer.inputs])
    return cuda.experts("build", x, ids.cpu().repeat(1, 4), scores.repeat(1, 4), described, spec_of(described, dtype))


def packed_experts(name, hidden, width, layout, tokens):
    layer = PackedLayer(name, tokens, hidden, width, 2, 2, BF16, layout, ranks=(16, 16))
    x, ids, scores, described = layer.arguments(*[tensor.cpu().requires_grad_() for tensor in layer.inputs])
    return cuda.experts("build", x, ids.cpu(), scores, described, spec_of(described, BF16))


def small_ops():
    q, k, table = empty(2, 9, 32, 128).transpose(1, 2), empty(2, 9, 4, 128).transpose(1, 2), empty(1, 9, 128).detach()
    grouped = ops.RouterSpec(8, "given", True, eps=1e-20, scale=2.5, groups=ops.Groups(8, 3))
    results = [
        cuda.gated_activation("build", empty(9, 6144), empty(9, 6144), SWIGLU),
        cuda.route("build", empty(9, 128), ops.RouterSpec(8, renormalize=True), BF16, None, None)[0],
        cuda.route("build", empty(9, 160), grouped, BF16, empty(160), None)[0],
        *cuda.rope("build", q, k, table, table, ops.RopeStyle()),
        *(cuda.rms_norm("build", empty(9, d), empty(d), 1e-6, ops.NormStyle(), None) for d in (128, 2048)),
    ]
    # The most shared memory that a norm asks for: fp32, gated, at the widest sizes with three and two stages.
    for d in (2048, 4096):
        x, weight = empty(9, d, dtype=torch.float32), empty(d, dtype=torch.float32)
        results.append(cuda.rms_norm("build", x, weight, 1e-6, ops.NormStyle(gate="silu"), x.clone()))
    # The styles that take other paths through the kernels.
    mamba = ops.NormStyle(group_size=512, gate="silu", gate_first=True)
    last_pairs = ops.RopeStyle(adjacent=True, stay_adjacent=True, trailing=True)
    results += [
        cuda.rms_norm("build", empty(9, 4096), empty(4096), 1e-6, mamba, empty(9, 4096)),
        *(cuda.rms_norm("build", empty(9, d), None, 1e-6, ops.NormStyle(), None) for d in (512, 28672)),
        cuda.rope("build", q, None, table[..., :64], table[..., :64], last_pairs)[0],
        cuda.gated_activation("build", empty(9, 2112), empty(9, 2112), Activation("gelu_tanh", 7.0)),
    ]
    labels = torch.zeros(9, dtype=torch.int64)
    results += cuda.token_log_probs("build", empty(9, 8), empty(49155, 8), labels, 1.0, -100, True)
    results.append(cuda.cross_entropy("build", empty(9, 8), empty(151936, 8), labels, 1.0, -100))
    results.append(cuda.cross_entropy("build", empty(9, 8), empty(262144, 8), labels, 1.0, -100, 30.0))
    return sum(result.sum() for result in results)


def routing_tools():
    logits, spec, real = empty(9, 128), ops.RouterSpec(8, renormalize=True), torch.ones(9, dtype=torch.bool)
    ids = torch.zeros(9, 8, dtype=torch.int64)
    weights = cuda.force("build", logits, spec, empty(9, 8), ids, ids.short())[0]
    weights = cuda.overflow("build", ids, weights, real, 128, 1.25)[0]
    return weights.sum() + cuda.router_losses("build", logits, None, ids, real, 0.1, 0.1)[0]


def layer_ops():
    q, k, table = empty(2, 9, 32, 128).transpose(1, 2), empty(2, 9, 4, 128).transpose(1, 2), empty(1, 9, 128).detach()
    spec = ops.HeadsSpec(1e-6, ops.NormStyle(), ops.RopeStyle())
    results = list(cuda.norm_rope("build", q, k, empty(128), empty(128), table, table, spec))
    # The most shared memory: fp32, at the widest sizes with three and two stages.
    for width, dtype in ((2048, BF16), (2048, torch.float32), (4096, torch.float32)):
        x, weight = empty(9, width, dtype=dtype), empty(width, dtype=dtype)
        results += cuda.residual_norm("build", x, x.clone(), weight, 1e-6, ops.NormStyle())
    return sum(result.sum() for result in results)


def linears():
    results = []
    for dtype, rank in ((BF16, 16), (BF16, 128), (torch.float32, 64)):
        factors = [(empty(rank, 2048, dtype=torch.float32), empty(n, rank, dtype=torch.float32)) for n in (4096, 512)]
        layers = [ops.Linear(None, None, ops.Factors(a, b, 2.0)) for a, b in (*factors, factors[1])]
        results += cuda.linears("build", empty(9, 2048, dtype=dtype), tuple(layers), True)
    return sum(result.sum() for result in results)


def dispatching():
    ids = torch.zeros(9, 8, dtype=torch.int64)
    for ranks in (1, 64):
        counts = ids.new_empty((ranks, 1, 3))
        _, rows_of_token, labels = destinations.place_tokens(ids, empty(9, 8), counts, 0, 128 // ranks, 1, 3)
        destinations.spread_tokens(empty(9, 2048), rows_of_token, rows_of_token.numel())
    destinations.split_labels(labels, 0)
    numbered = number_slots(ids, 16, 72)
    return weighted_sum(empty(72, 2048), empty(9, 8, dtype=torch.float32), numbered.place_of_slot, BF16, "build")


def expansions():
    packed = [random_packed(name, (2, 1536, 2048), 2, BF16, "cpu") for name in FORMATS]
    return sum(cuda.expand(one, BF16).requires_grad_().sum() for one in packed)


CASES = {
    "plain": lambda: experts(2048, 768, BF16),
    "large": lambda: experts(4096, 4096, BF16, "biased", ranks=(16, 16)),
    "odd_width": lambda: experts(2048, 704, BF16),
    "gpt_oss": lambda: experts(2880, 2880, BF16, "gpt_oss"),
    "gpt_oss_autocast": lambda: experts(2880, 2880, BF16, "gpt_oss", weight_dtype=torch.float32),
    "transposed_autocast": lambda: experts(2048, 768, torch.float16, "transposed", weight_dtype=torch.float32),
    "fp32": lambda: experts(2048, 768, torch.float32),
    "lora": lambda: experts(2048, 768, BF16, ranks=(64, 16)),
    "odd_lora_fp16": lambda: experts(2048, 704, torch.float16, ranks=(16, 16)),
    "ungated": lambda: experts(2688, 1856, BF16, "ungated"),
    "gelu": lambda: experts(2816, 704, BF16, "gelu_tanh"),
    "own_code": lambda: experts(1024, 512, BF16, "own_gate"),
    "small_ops": small_ops,
    "routing_tools": routing_tools,
    "layer_ops": layer_ops,
    "linears": linears,
    "four_bits": lambda: packed_experts("bnb_wide", 512, 256, "plain", 300),
    "eight_bits": lambda: packed_experts("fp8", 512, 256, "plain", 100),
    "few_rows": lambda: packed_experts("mxfp4", 320, 192, "gpt_oss", 1),
    "dispatching": dispatching,
    "expansions": expansions,
}


def pretend(capability, report):
    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *args: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    triton.runtime.driver.set_active(Driver())
    device._describe = lambda _: device.real_gpu(capability, 132, 50 * 2**20)
    run = JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **options: report(run(self, *args, warmup=True, **options))


def stack_bytes(kernel):
    """Of each thread. These kernels have a stack only for registers that spill."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(kernel):
    ptx = kernel.asm["ptx"]
    facts = {"kernel": kernel.name, "shared": kernel.metadata.shared, "tma": "cp.async.bulk.tensor" in ptx}
    facts["atomics"] = sorted(set(re.findall(r"\b(?:atom|red)\.\S*global\S*|cp\.reduce\S*", ptx)))
    ttgir = kernel.asm["ttgir"]
    facts["barriers_left"] = ttgir.count("ttng.init_barrier") - ttgir.count("ttng.inval_barrier")
    facts["depth_runs"] = sorted(set(map(int, re.findall(r"kWidth = (\d+)", ttgir))))
    # What comes last before each run of tensor-core instructions: the wait for their operands, or a proxy fence.
    events = " ".join(re.findall(r"try_wait|async\.wait|fence\.proxy\.async|wgmma\.mma_async|tcgen05\.mma", ptx))
    facts["async_gathers"] = bool(re.search(r"cp\.async\.c[ag]", ptx))
    facts["unfenced_gathers"] = bool(facts["async_gathers"] and re.search("wait (wgmma|tcgen05)", events))
    print(json.dumps({**facts, "mma": "mma" in ptx, "stack": stack_bytes(kernel)}), flush=True)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), describe)
    for case in sys.argv[2:] or CASES:
        CASES[case]().sum().backward()
