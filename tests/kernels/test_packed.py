"""Packed weights: the kernel gives the definition's bits, and the ops give what they give on the expanded weights.

tests/trainers/test_quantized.py compares the definitions with each format's own library.
"""

import pytest
import torch

from moepatch import ops
from moepatch.cuda.expand import expand
from moepatch.errors import FallbackError
from moepatch.ops import formats
from moepatch.ops.packed import Encoding
from tests.kernels.harness import FORMATS, Layer, assert_same_bits, differentiate, new_site, randn, random_packed
from tests.machine import DEVICE, DTYPES, GPU, HALF

HIDDEN, WIDTH = (2048, 768) if GPU else (96, 32)


def bits(tensor):
    """Every NaN counts as the same, and the two zeros do not."""
    return tensor.nan_to_num(7.0).view(torch.int32 if tensor.itemsize == 4 else torch.int16)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rounding", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernel_has_the_bits_of_the_definition(name, rounding):
    """Blocks of FP8 and outer groups of bitsandbytes end short, and so does the last program."""
    packed = random_packed(name, (2, 1500 if GPU else 188, 96), 4, rounding)
    for dtype in DTYPES:
        assert torch.equal(bits(expand(packed, dtype)), bits(packed._replace(dtype=dtype).stacked()))


@pytest.mark.filterwarnings("ignore:overflow encountered")  # in the interpreter, at the largest exponents
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4"])
def test_every_byte_as_a_code_and_as_a_scale(name):
    every = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    form, parts = {
        "fp8": (formats.Fp8Block(32, 256, 32), (every.repeat(32), torch.full((1,), 0.3, device=DEVICE))),
        "mxfp4": (formats.Mxfp4(), (every[::17].repeat(256), every.clamp(max=254))),
        "nvfp4": (formats.Nvfp4(), (every[::17].repeat(256), every.repeat_interleave(2), 1 + randn(1).abs())),
    }[name]
    packed = ops.Packed(Encoding(form, (1, 256, 32), 1, torch.float32), parts, torch.float32)
    assert torch.equal(bits(expand(packed, torch.float32)), bits(packed.stacked()))


def test_one_piece_for_all_matrices_or_a_list_of_pieces():
    whole = random_packed("bnb_nested", (3, 100, 96), 1, torch.float32)
    assert torch.equal(expand(whole, torch.float32), whole.stacked())
    joined = random_packed("bnb_nested", (3, 100, 96), 6, torch.float32)
    listed = joined.holding([part[piece] for piece in range(6) for part in joined.tensors])
    assert listed.shape == joined.shape == (3, 100, 96)
    assert torch.equal(expand(listed, torch.float32), joined.stacked())


def test_an_idle_expert_is_not_expanded(poisoned_memory):
    packed = random_packed("int4", (3, 8, 32), 3, torch.float32)
    got = expand(packed, torch.float32, torch.tensor([2, 0, 1], dtype=torch.int32, device=DEVICE))
    assert torch.equal(got[::2], packed.stacked()[::2]) and got[1].isnan().all()


class PackedLayer(Layer):
    """Its matrices are none of the inputs."""

    def __init__(self, name, dtype, layout, tokens=11):
        super().__init__(tokens, HIDDEN, WIDTH, 4, 2, dtype, layout, ranks=(3, 5))
        self.ids = self.ids.clamp(max=2)  # the last expert is idle
        self.packed = [random_packed(name, tuple(self.inputs.pop(2).shape), 4, dtype) for _ in range(2)]
        self.expanded = False

    def arguments(self, x, scores, *rest):
        *routed, layer = super().arguments(x, scores, *[one.stacked() for one in self.packed], *rest)
        if not self.expanded:
            up, down = [
                projection._replace(storage=one._replace(transposed=projection.storage.transposed))
                for projection, one in zip(layer[:2], self.packed, strict=True)
            ]
            layer = layer._replace(up=up, down=down)
        return *routed, layer


LAYOUTS = {
    "bnb": "transposed",
    "bnb_nested": "plain",
    "mxfp4": "clamped+interleaved+biased",
    "nvfp4": "own_gate",
    "int4": "ungated",
    "fp8": "post_norm",
}


@pytest.mark.parametrize(("name", "layout"), LAYOUTS.items())
def test_experts_give_the_bits_of_their_expanded_weights(name, layout, poisoned_memory):
    layer = PackedLayer(name, HALF if name in ("bnb_nested", "mxfp4") else torch.float32, layout)
    results, upstream = layer.run()
    assert all(result.any() for result in results)
    layer.expanded = True
    assert_same_bits(results, layer.run(upstream)[0])


def test_experts_match_their_definition_and_save_no_expanded_weight():
    layer, saved = PackedLayer("fp8", torch.float32, "plain"), []
    inputs = [tensor.requires_grad_() for tensor in layer.inputs]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = layer.op(new_site(), *inputs)
    sizes = {one.encoding.size for one in layer.packed}
    assert saved and not any(tensor.is_floating_point() and tensor.shape in sizes for tensor in saved)
    upstream = torch.randn_like(out)
    for ours, exact in zip(
        (out, *torch.autograd.grad(out, inputs, upstream)),
        differentiate(layer.reference, inputs, [upstream])[0],
        strict=True,
    ):
        assert (ours - exact).norm() <= 1e-4 * exact.norm()


def test_parts_of_the_wrong_size_never_reach_a_kernel():
    layer = PackedLayer("int4", torch.float32, "plain")
    x, ids, scores, experts = layer.arguments(*layer.inputs)
    codes, scales = experts.up.storage.tensors
    short = experts.up._replace(storage=experts.up.storage.holding([codes, scales[:-1]]))
    with pytest.raises(FallbackError, match="shapes"):
        ops.experts(new_site(), x, ids, scores, experts._replace(up=short))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:.*create_graph:moepatch.MoepatchWarning")
def test_linears_give_the_bits_of_their_expanded_weights(create_graph):
    packed = [random_packed("fp8", (1, rows, HIDDEN), 1, torch.float32) for rows in (48, 16)]
    inputs = [t.requires_grad_() for t in (randn(2, 5, HIDDEN), randn(3, HIDDEN), randn(48, 3), randn(16))]

    def results(first, second):
        x, a, b, bias = inputs
        site = new_site()
        site.strict = not create_graph
        outs = ops.linears(site, x, (ops.Linear(first, None, ops.Factors(a, b, 0.7)), ops.Linear(second, bias)))
        assert site.calls == {"triton": 1}
        return [*outs, *torch.autograd.grad(sum(out.sin().sum() for out in outs), inputs, create_graph=create_graph)]

    assert_same_bits(results(*packed), results(*[one.stacked()[0] for one in packed]))
