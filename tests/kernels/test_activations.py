"""Experts with other activations than SwiGLU, with code of the model's own, and with DBRX's storage."""

import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.ops.experts import each_product
from tests.kernels.harness import Layer, assert_same_bits, differentiate, new_site, relative_error
from tests.machine import DEVICE, GPU, HALF

EPILOGUES = ["clamped", "capped_last", "gelu", "gelu_tanh", "ungated", "ungated+transposed+biased"]
AROUND_OWN_CODE = ["own_gate", "own_gate+transposed+biased+post_norm", "ungated+post_norm", "post_norm", "paired"]
SMALL = (21, 40, 24, 3, 2)


@pytest.mark.parametrize("layout", EPILOGUES + AROUND_OWN_CODE)
def test_fp32_with_sizes_that_nothing_divides(layout, poisoned_memory):
    Layer(37, 75, 37, 3, 2, torch.float32, layout).check()


@pytest.mark.parametrize("layout", ["gelu_tanh", "capped_last", "ungated", *AROUND_OWN_CODE[1:]])
def test_16_bits_with_adapters(layout, poisoned_memory):
    ranks = (0, 0) if layout == "paired" else (8, 4)
    layer = Layer(*((2000, 1024, 512, 8, 4) if GPU else (150, 64, 48, 2, 2)), HALF, layout, ranks=ranks)
    layer.check(upstream=[gradient_away_from_the_limit(layer)] if layout == "capped_last" and not GPU else None)


def gradient_away_from_the_limit(layer):
    """Random, but zero for the tokens that have a value within a few roundings of the clamp's limit.

    Rounding decides whether such a value gets its whole gradient or none, in stock as in the kernels. At a small size
    a handful of them would make up both errors, and luck would decide which is larger. At real sizes they average out.
    """
    x, _, _, experts = layer.arguments(*(tensor.double() for tensor in layer.inputs))
    gate, up = torch.stack([product(x) for product in each_product(experts.up)], 1).chunk(2, 2)
    distance = torch.cat([torch.nn.functional.silu(gate), up.abs()], 2) - experts.activation.limit
    away = distance.abs().amin((1, 2)) > 2 * torch.finfo(HALF).eps
    assert away.sum() > len(x) / 2
    return torch.randn_like(layer.inputs[0]) * away[:, None]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2048, 768), (2688, 1856), (4096, 1536), (1440, 720)], ids=str)
@pytest.mark.parametrize("layout", EPILOGUES + AROUND_OWN_CODE)
def test_real_shapes(layout, sizes, poisoned_memory):
    """The Gluon kernels, and each set of plain tiles."""
    layer = Layer(2000, *sizes, 8, 4, HALF, layout)
    layer.ids[layer.ids == 3] = 8
    layer.check()
    first, upstream = layer.run()
    for _ in range(3):  # the gradient of the norm's weight is PyTorch's sum, which does not repeat
        assert_same_bits(layer.run(upstream)[0][:5], first[:5])


@pytest.mark.parametrize("layout", ["ungated", "own_gate+biased", "biased+post_norm", "paired"])
def test_tiles_of_other_cards_under_autocast(layout, portable_tiles, poisoned_memory):
    Layer(*((2000, 1024, 512, 8, 4) if GPU else (150, 128, 48, 2, 2)), torch.float32, layout).check(autocast=HALF)


@pytest.mark.parametrize("layout", ["own_gate+biased+post_norm", "post_norm"])
def test_remote_slots_and_idle_experts(layout, poisoned_memory):
    layer = Layer(*SMALL, torch.float32, layout)
    layer.ids[layer.ids == 1], layer.ids[0] = 3, -1
    outside = (layer.ids == 3) | (layer.ids < 0)
    layer.inputs[1][outside] = float("nan")
    out, dx, d_scores, *by_expert = layer.check()
    assert not out[0].any() and not dx[0].any() and not d_scores[outside].any()
    assert not any(grad[1].any() for grad in by_expert)


@pytest.mark.parametrize("layout", ["ungated", "own_gate+post_norm", "paired"])
def test_no_tokens(layout):
    Layer(0, *SMALL[1:], torch.float32, layout).check()


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
@pytest.mark.parametrize("layout", ["ungated+post_norm", "own_gate+biased", "paired"])
def test_second_derivatives(layout):
    layer = Layer(*SMALL, torch.float32, layout, ranks=(0, 0) if layout == "paired" else (3, 3))
    site = new_site()
    site.strict = False

    def of(function):
        leaves = [tensor.detach().requires_grad_() for tensor in layer.inputs]
        grads = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    for got, want in zip(of(lambda *tensors: layer.op(site, *tensors)), of(layer.reference), strict=True):
        assert relative_error(got, want) < 1e-4
    assert site.calls == {"triton": 1}


@pytest.mark.parametrize("layout", ["own_gate+biased+post_norm", "ungated+post_norm", "paired"])
def test_compiled_as_one_graph(layout):
    layer, site = Layer(*SMALL, torch.float32, layout, ranks=(0, 0) if layout == "paired" else (3, 0)), new_site()
    expected, upstream = layer.run()
    compiled = torch.compile(lambda *tensors: layer.op(site, *tensors), fullgraph=True, backend="aot_eager")
    for got, want in zip(differentiate(compiled, layer.inputs, upstream)[0], expected, strict=True):
        assert relative_error(got, want) < 1e-6
    assert site.calls == {"triton": 1}


def test_own_code_gets_one_row_for_each_slot_and_must_keep_the_width():
    layer, seen = Layer(*SMALL, torch.float32), []
    *call, experts = layer.arguments(*layer.inputs)
    with pytest.raises(moepatch.KernelError, match=r"activation gave \[42, 48\].*not \[42, 24\]"):
        ops.experts(new_site(), *call, experts._replace(activation=lambda z: seen.append(z) or z))
    token, choice = torch.tensor([[5], [1]], device=DEVICE)
    expected = layer.inputs[2][layer.ids[token, choice]][0] @ layer.inputs[0][5]
    assert relative_error(seen[0][5 * 2 + 1], expected) < 1e-5


@pytest.mark.parametrize("layout", ["clamped+biased", "capped_last+biased", "gpt_oss"])
def test_values_at_the_limit_have_the_gradient_that_this_torch_gives(layout):
    layer = Layer(*SMALL, torch.float32, layout)
    layer.inputs[2].zero_()
    layer.inputs[4].view(-1)[::3] = layer.arguments(*layer.inputs)[3].activation.limit
    layer.check()
