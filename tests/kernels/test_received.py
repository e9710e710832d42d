"""The experts op on tokens that came from other ranks, most of whose slots are for experts that are not here."""

import warnings

import pytest
import torch

from moepatch import ops
from moepatch.cuda.experts.sort import most_rows
from moepatch.cuda.launch import TakesLaunches
from moepatch.ops.experts import reference
from tests.kernels.harness import Layer, assert_same_bits, differentiate, new_site, relative_error
from tests.machine import GPU, HALF

SIZES = (3000, 256, 128) if GPU else (40, 32, 16)
EXPERTS, CHOICES = 3, 3
LAYOUTS = ["own_gate+biased", "post_norm+biased", "own_gate+post_norm", "paired"]


class Arrived(Layer):
    def __init__(self, layout, dtype=torch.float32, sizes=SIZES, among=8 * EXPERTS, **options):
        super().__init__(*sizes, EXPERTS, CHOICES, dtype, layout, **options)
        self.ids, self.sent = torch.randint_like(self.ids, among) - (among - EXPERTS) // 2, []

    @property
    def slots(self):
        return int(((self.ids >= 0) & (self.ids < EXPERTS)).sum())

    def op(self, site, *inputs):
        *routed, layer = self.arguments(*inputs)
        return ops.experts(site, *routed, layer._replace(received=ops.Received(self.slots, self.sent.append)))


@pytest.mark.parametrize(
    ("layout", "dtype", "ranks"),
    [
        ("plain", torch.float16, (0, 0)),
        ("own_gate+biased", torch.float32, (4, 4)),
        ("post_norm+biased", torch.float32, (4, 4)),
        ("own_gate+post_norm", HALF, (0, 0)),
        ("post_norm", torch.float16, (0, 0)),
        ("paired", torch.float32, (0, 0)),
    ],
)
def test_results_and_the_gradient_that_leaves_early(layout, dtype, ranks):
    layer = Arrived(layout, dtype, ranks=ranks)
    out, dx, *_ = layer.check()
    assert_same_bits(layer.sent, [] if layout == "paired" else [dx])
    with torch.no_grad():
        assert_same_bits([layer.op(new_site(), *layer.inputs)], [out])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_slot_for_these_experts(layout):
    layer = Arrived(layout)
    layer.ids.fill_(EXPERTS)
    assert not any(result.any() for result in layer.run()[0])


@pytest.mark.parametrize("layout", ["own_gate", "post_norm"])
def test_second_derivatives(layout):
    layer, site = Arrived(layout), new_site()
    site.strict = False

    def penalty(function):
        def of(*inputs):
            (dx,) = torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)
            return dx.square().sum()

        return differentiate(of, layer.inputs, [layer.inputs[0].new_ones(())])[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the definition serves
        ours = penalty(lambda *inputs: layer.op(site, *inputs))
    for got, want in zip(ours, penalty(lambda *inputs: reference(*layer.arguments(*inputs))), strict=True):
        assert relative_error(got, want) <= 1e-4
    assert not layer.sent


class Heights(TakesLaunches):
    """The most rows of any new floating-point matrix. No kernel runs."""

    most = 0

    def take_launch(self, *launch):
        pass

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.ndim > 1:
            self.most = max(self.most, result.shape[-2])
        return result


@pytest.mark.parametrize("layout", ["plain", "own_gate", "paired"])
def test_remote_slots_get_no_room(layout):
    layer = Arrived(layout, torch.float16, (600, 32, 16))
    heights = Heights()
    with heights, torch.autograd.set_multithreading_enabled(False):
        out = layer.op(new_site(), *[tensor.requires_grad_() for tensor in layer.inputs])
        out.backward(out)
    assert heights.most == max(len(layer.ids), most_rows(layer.slots, EXPERTS)) < layer.ids.numel() / 2
