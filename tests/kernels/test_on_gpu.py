"""What only a real GPU can show: huge tensors, stalls, streams, graphs and a shared compile cache."""

import random
import subprocess
import sys

import pytest
import torch

from moepatch import ops
from moepatch.ops import NormStyle, RopeStyle
from moepatch.ops.rms_norm import reference as norm_reference
from moepatch.ops.rope import reference as rope_reference
from moepatch.ops.swiglu import reference as swiglu_reference
from tests.kernels.harness import Layer, differentiate, new_site, relative_error
from tests.machine import ROOT, environment

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
REAL = (2048, 768, 128, 8)


def big(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda", requires_grad=True)


def assert_ends_match(op, reference, inputs, axis=0):
    """The first and last 128 rows, output and input gradients, against the definition on those rows alone."""
    out = op(*inputs)
    upstream = torch.randn_like(out)
    grads = torch.autograd.grad(out, inputs, upstream)
    for start in (0, out.shape[axis] - 128):
        parts = [tensor.narrow(axis, start, 128).double() for tensor in inputs]
        truth, _ = differentiate(lambda *t, at=start: reference(at, *t), parts, [upstream.narrow(axis, start, 128)])
        for got, exact in zip((out, *grads), truth, strict=True):
            assert relative_error(got.detach().narrow(axis, start, 128), exact) < 1e-2


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "layout"),
    [(REAL, "plain"), (REAL, "transposed"), ((2048, 512, 512, 10), "plain"), ((2880, 2880, 32, 4), "gpt_oss")],
    ids=["qwen3_30b", "qwen3_30b_transposed", "qwen3_next", "gpt_oss_20b"],
)
def test_whole_layers_of_real_models(shape, layout):
    Layer(4096, *shape, BF16, layout).check()


@pytest.mark.large
def test_experts_past_2_to_the_31_elements():
    layer = Layer(180000, *REAL, BF16)
    ids, (x, scores, *weights) = layer.ids, layer.inputs
    exact = [w.double() for w in weights]

    def reference(start, x, scores):
        layer.ids = ids[start : start + 128]
        return layer.reference(x, scores, *exact)

    leaves = [x.requires_grad_(), scores.requires_grad_()]
    assert_ends_match(lambda *t: layer.op(new_site(), *t, *weights), reference, leaves)

    # The last expert's rows lie past the boundary, and its weight gradients depend on its own tokens alone.
    layer.ids, upstream = ids, torch.randn_like(x)
    grads = torch.autograd.grad(
        layer.op(new_site(), x, scores, *(w.requires_grad_() for w in weights)), weights, upstream
    )
    mine = (ids == 127).any(1)
    layer.ids = ids[mine] - 127
    truth, _ = differentiate(
        layer.reference, [x[mine].double(), scores[mine].double(), *(w[127:] for w in exact)], [upstream[mine]]
    )
    for got, want in zip(grads, truth[3:], strict=True):
        assert relative_error(got[127:], want) < 1e-2


@pytest.mark.large
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_weights_past_2_to_the_31_elements(layout):
    layer = Layer(64, 4096, 2048, 132, 2, BF16, layout)
    layer.ids = torch.randint(129, 132, (64, 2), device="cuda")
    leaves = [tensor.requires_grad_() for tensor in layer.inputs]
    out = layer.op(new_site(), *leaves)
    upstream = torch.randn_like(out)
    dx, _, d_gate_up, _ = torch.autograd.grad(out, leaves, upstream)
    layer.ids = layer.ids - 129
    parts = [t.double() for t in (*leaves[:2], leaves[2][129:], leaves[3][129:])]
    truth, _ = differentiate(layer.reference, parts, [upstream])
    for got, want in ((out, truth[0]), (dx, truth[1]), (d_gate_up[129:], truth[3])):
        assert relative_error(got.detach(), want) < 1e-2


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**24 + 64, 128), (2**20 + 64, 2048)], ids=str)
def test_norm_past_2_to_the_31_elements(shape):
    weight = big(shape[1])
    assert_ends_match(
        lambda x: ops.rms_norm(new_site(), x, weight, 1e-6, NormStyle()),
        lambda _, x: norm_reference(x, weight.double(), 1e-6, NormStyle()),
        [big(*shape)],
    )


@pytest.mark.large
def test_swiglu_past_2_to_the_31_elements():
    inputs = [big(350000, 6144), big(350000, 6144)]
    assert_ends_match(lambda *t: ops.swiglu(new_site(), *t), lambda _, *t: swiglu_reference(*t), inputs)


@pytest.mark.large
def test_rope_past_2_to_the_31_elements():
    length = 2**19 + 64
    cos, sin = (big(1, length, 128).detach() for _ in range(2))
    assert_ends_match(
        lambda q: ops.rope(new_site(), q, None, cos, sin, RopeStyle())[0],
        lambda at, q: rope_reference(q, None, cos[:, at : at + 128], sin[:, at : at + 128], RopeStyle())[0],
        [big(1, length, 32, 128).transpose(1, 2)],
        axis=2,
    )


class Block:
    """Every op, chained as in a decoder layer."""

    def __init__(self):
        self.site = new_site()
        shapes = [(2048,), (128,), (128, 2048), (128, 1536, 2048), (128, 2048, 768)]
        self.weights = [(big(*shape) * 0.02).detach().requires_grad_() for shape in shapes]

    def __call__(self, x):
        site, (wide, narrow, router, gate_up, down) = self.site, self.weights
        h = ops.rms_norm(site, x, wide, 1e-6, NormStyle())
        q = ops.rms_norm(site, h.view(1, -1, 16, 128), narrow, 1e-6, NormStyle()).transpose(1, 2)
        table = x.detach()[None, :, :128].contiguous()
        q, k = (t.transpose(1, 2).reshape(x.shape) for t in ops.rope(site, q, q, table, table, RopeStyle()))
        h = h + ops.swiglu(site, q, k)
        scores, ids = ops.route(site, h @ router.T, 8, True, BF16)
        out = ops.experts(site, h, ids, scores, ops.ExpertWeights(gate_up, down))
        return out.detach(), *torch.autograd.grad(out, [x, *self.weights], x.detach())


def memory_at_rest():
    """Autograd's device thread may hold the last gradients for a moment after it has returned them."""
    nothing = big(0)
    nothing.clone().backward(nothing.detach())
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
    compiled.clear()
    before = memory_at_rest()
    draw = random.Random(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in [1, 2, 16, 64, 65, 4096, 32768, *(draw.randint(1, 8192) for _ in range(200))]:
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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_launch_on_the_tensors_device():
    layer = Layer(300, 256, 128, 8, 2, BF16)
    here, upstream = layer.run()
    layer.ids, layer.inputs = layer.ids.to("cuda:1"), [tensor.to("cuda:1") for tensor in layer.inputs]
    there, _ = layer.run([upstream[0].to("cuda:1")])
    assert torch.cuda.current_device() == 0
    for a, b in zip(here, there, strict=True):
        assert b.device.index == 1 and torch.equal(a.cpu(), b.cpu())


@pytest.mark.large
def test_a_cold_start_in_little_memory(tmp_path):
    """Nothing is tuned at run time, so the first call needs no more memory than later ones."""
    script = """
import torch
from tests.kernels.harness import Layer, new_site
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
    script = "import torch; from tests.kernels.harness import Layer; Layer(300, 256, 128, 8, 2, torch.bfloat16).check()"
    command, variables = [sys.executable, "-c", script], environment(TRITON_CACHE_DIR=tmp_path)
    processes = [subprocess.Popen(command, cwd=ROOT, env=variables) for _ in range(8)]
    assert [process.wait(300) for process in processes] == [0] * 8
    assert any(tmp_path.iterdir())
