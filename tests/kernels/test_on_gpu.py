"""What only a real GPU can show: real sizes, tensors past 2^31 elements, and a second card."""

import pytest
import torch

from moepatch import ops
from moepatch.ops import NormStyle, RopeStyle
from moepatch.ops.gated_activation import reference as swiglu_reference
from moepatch.ops.rms_norm import reference as norm_reference
from moepatch.ops.rope import reference as rope_reference
from tests.kernels.harness import Layer, differentiate, new_site, relative_error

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
    [
        (REAL, "plain"),
        (REAL, "transposed"),
        ((2048, 512, 512, 10), "plain"),
        ((2880, 2880, 32, 4), "gpt_oss"),
        ((4096, 1536, 16, 8), "plain"),
    ],
    ids=["qwen3_30b", "qwen3_30b_transposed", "qwen3_next", "gpt_oss_20b", "qwen3_235b_fewer_experts"],
)
def test_whole_layers_of_real_models(shape, layout):
    Layer(4096, *shape, BF16, layout).check()


@pytest.mark.large
def test_a_real_layer_on_the_plain_kernels(without_gluon):
    Layer(4096, *REAL, BF16).check()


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
    assert_ends_match(lambda *t: ops.gated_activation(new_site(), *t), lambda _, *t: swiglu_reference(*t), inputs)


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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_launch_on_the_tensors_device():
    layer = Layer(300, 256, 128, 8, 2, BF16)
    here, upstream = layer.run()
    layer.ids, layer.inputs = layer.ids.to("cuda:1"), [tensor.to("cuda:1") for tensor in layer.inputs]
    there, _ = layer.run([upstream[0].to("cuda:1")])
    assert torch.cuda.current_device() == 0
    for a, b in zip(here, there, strict=True):
        assert b.device.index == 1 and torch.equal(a.cpu(), b.cpu())
