"""Every op of a layer, at the size of Qwen3-30B-A3B, under what a long job does to it."""

import gc
import random
import shutil
import subprocess
import sys

import pytest
import torch
import triton

from moepatch import ops
from moepatch.ops import NormStyle, RopeStyle
from moepatch.patching.gates import satisfies
from tests.kernels.harness import FORMATS, Layer, PackedLayer, assert_same_bits, new_site
from tests.kernels.test_on_gpu import BF16, REAL, big
from tests.machine import ROOT, environment

pytestmark = pytest.mark.gpu


class Block:
    """Every op, chained as in a decoder layer.

    The results come in the order in which they are computed, so the first that differs shows which op is at fault.
    """

    def __init__(self):
        self.site = new_site()
        shapes = [(2048,), (128,), (128, 2048), (128, 1536, 2048), (128, 2048, 768)]
        self.weights = [(big(*shape) * 0.02).detach().requires_grad_() for shape in shapes]

    def __call__(self, x):
        site, (wide, narrow, router, gate_up, down) = self.site, self.weights
        normed = ops.rms_norm(site, x, wide, 1e-6, NormStyle())
        heads = ops.rms_norm(site, normed.view(1, -1, 16, 128), narrow, 1e-6, NormStyle()).transpose(1, 2)
        table = x.detach()[None, :, :128].contiguous()
        q, k = (t.transpose(1, 2).reshape(x.shape) for t in ops.rope(site, heads, heads, table, table, RopeStyle()))
        h = normed + ops.gated_activation(site, q, k)
        logits = h @ router.T
        scores, ids = ops.route(site, logits, ops.RouterSpec(8, renormalize=True), BF16)
        out = ops.experts(site, h, ids, scores, ops.Experts(*[ops.Projection(ops.Dense(w)) for w in (gate_up, down)]))
        forward = [normed, heads, q, h, logits, scores, out]
        backward = [scores, down, gate_up, logits, router, h, q, heads, narrow, normed, wide, x]
        return *(tensor.detach() for tensor in forward), *torch.autograd.grad(out, backward, x.detach())


def memory_at_rest():
    """Autograd's device thread may hold the last gradients for a moment after it has returned them."""
    nothing = big(0)
    nothing.clone().backward(nothing.detach())
    gc.collect()
    return torch.cuda.memory_allocated()


def test_no_compilation_sync_or_growth_as_the_token_count_varies(monkeypatch):
    import triton

    from moepatch.cuda import launch

    # Forget what earlier tests of this process have compiled.
    monkeypatch.setattr(launch, "_variants", {})
    for module in [module for name, module in sys.modules.items() if name.startswith("moepatch.cuda.")]:
        for kernel in vars(module).values():
            if isinstance(kernel, triton.JITFunction):
                kernel.device_caches.clear()
    block, compiled = Block(), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    block(big(1000, 2048))
    assert len(compiled) == 21  # one for each launch
    block(big(1, 2048))  # the products of a decoding step have kernels of their own
    compiled.clear()
    before = memory_at_rest()
    draw = random.Random(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in [1, 2, 16, 64, 65, 4096, 32768, *(draw.randint(1, 32768) for _ in range(1000))]:
            block(big(tokens, 2048))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
    assert memory_at_rest() == before


def test_a_side_stream_and_a_cuda_graph_give_the_same_bits():
    block, x = Block(), big(777, 2048)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        aside = block(x)
    torch.cuda.current_stream().wait_stream(stream)
    assert all(map(torch.equal, aside, block(x)))
    with torch.cuda.graph(graph):
        replayed = block(x)
    x.data.normal_()  # other routing than was captured
    graph.replay()
    assert all(map(torch.equal, replayed, block(x)))


@pytest.mark.parametrize("tokens", [5000, 9000], ids=["alone", "paired"])
def test_forty_repeats_give_the_same_bits_beside_other_work(tokens):
    """The other stream takes processors away at random, which changes who computes which tile, and when."""
    block, x, other, draw = Block(), big(tokens, 2048), torch.cuda.Stream(), random.Random(0)
    first, busy = block(x), big(4096, 4096).detach()
    other.wait_stream(torch.cuda.current_stream())
    for _ in range(40):
        with torch.cuda.stream(other):
            for _ in range(20):
                busy[: draw.randint(1, 4096)] @ busy
        assert_same_bits(block(x), first)
    other.synchronize()


@pytest.mark.parametrize("kind", ["chosen", "plain", "large", "bnb", "fp8", "fp8, expanded"])
def test_the_same_bits_while_another_process_shares_the_card(kind, request):
    """The card then stops our kernels midway, and saves and restores their state, every few milliseconds."""
    if kind in ("plain", "large"):
        request.getfixturevalue("without_gluon")
    script = """
import torch
busy = torch.randn(4096, 4096, device="cuda")
print(flush=True)
while True:
    (busy @ busy).sum().item()
"""
    block, x = Block(), big(16384, 2048)
    name, _, expanded = kind.partition(", ")
    if name in FORMATS:
        tokens = 16384 if expanded else 4096  # few enough for the decoder
        layer = PackedLayer(name, tokens, *REAL, BF16, ranks=(16, 16))

        def block(x):
            return layer.run([x.detach()[:tokens]])[0]

    if kind == "large":
        layer, x = Layer(2048, 4096, 4096, 4, 2, BF16), big(2048, 4096)

        def block(x):
            return layer.run([x.detach()])[0]

    alone = block(x)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            for _ in range(60):
                assert_same_bits(block(x), alone)
            assert rival.poll() is None
        finally:
            rival.kill()


def test_a_sequence_alone_and_inside_a_batch():
    layer = Layer(4 * 1500, *REAL, BF16)
    (out, dx, d_scores, *_), (upstream,) = layer.run()
    ids, (x, scores, *weights) = layer.ids, layer.inputs
    for part in (slice(1500, 3000), slice(5999, 6000)):
        layer.ids, layer.inputs = ids[part], [x[part], scores[part], *weights]
        assert_same_bits(layer.run([upstream[part]])[0][:3], [out[part], dx[part], d_scores[part]])


@pytest.mark.parametrize("tokens", [1, 777])
def test_freed_memory_full_of_nan(tokens):
    block, x = Block(), big(tokens, 2048)
    clean = block(x)
    torch.cuda.empty_cache()
    # All bits set is NaN in every float, and -1. The allocator keeps small blocks apart from large ones.
    junk = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in [2**31, *[2**19] * 128]]
    del junk
    reserved = torch.cuda.memory_reserved()
    assert_same_bits(block(x), clean)
    assert torch.cuda.memory_reserved() == reserved, "it ran on fresh memory"
    assert all(result.isfinite().all() for result in clean)


def test_recovery_after_running_out_of_memory():
    block, x = Block(), big(16384, 2048)
    clean, card, failures = block(x), torch.cuda.get_device_properties(0).total_memory, 0
    before = memory_at_rest()
    for spare in range(100, 2300, 150):  # MiB, so that it fails in each of the passes
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare * 2**20) / card)
        try:
            block(x)
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert_same_bits(block(x), clean)
    assert failures >= 5
    assert memory_at_rest() == before


@pytest.mark.large
def test_a_cold_start_in_little_memory(tmp_path):
    """Nothing is tuned at run time, so the first call needs no more memory than later ones."""
    script = """
import torch
from tests.kernels.harness import FORMATS, Layer, PackedLayer, new_site
layer = Layer(32768, 2048, 768, 128, 8, torch.bfloat16)
leaves = [t.requires_grad_() for t in layer.inputs]
torch.cuda.empty_cache()
peaks = []
for _ in range(2):
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(layer.op(new_site(), *leaves).sum(), leaves)
    peaks.append(torch.cuda.max_memory_allocated())
assert peaks[0] <= peaks[1], peaks
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment(TRITON_CACHE_DIR=tmp_path), check=True)


@pytest.mark.large
def test_eight_processes_start_on_one_empty_cache(tmp_path):
    script = "import torch; from tests.kernels.harness import Layer; Layer(300, 256, 256, 8, 2, torch.bfloat16).check()"
    command, variables = [sys.executable, "-c", script], environment(TRITON_CACHE_DIR=tmp_path)
    processes = [subprocess.Popen(command, cwd=ROOT, env=variables) for _ in range(8)]
    assert [process.wait(300) for process in processes] == [0] * 8
    assert any(tmp_path.iterdir())


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
def test_memcheck_finds_no_error():
    """Without the caching allocator every tensor is an allocation of its own, whose ends the tool knows."""
    command = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", "--kernel-name", "regex=^_[a-z]"]
    if satisfies(triton.__version__, ">=3.8"):
        # Its loader tries an attribute that older drivers refuse. A call that it needs raises if it fails.
        command += ["--report-api-errors", "no"]
    command += [sys.executable, "-m", "tests.kernels.awkward_calls"]
    variables = environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr
