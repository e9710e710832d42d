"""LoRA adapters inside the experts op."""

import pytest
import torch

from moepatch import FallbackError, ops
from tests.kernels.harness import Layer, assert_same_bits, differentiate, new_site, relative_error
from tests.machine import DEVICE, GPU, HALF
from tests.ops.shapes import Shapes

TINY = (37, 64, 48, 4, 2)
# On a GPU, Qwen3-30B-A3B with fewer experts. In the interpreter, the least that takes several tiles on every axis.
REAL = (2000, 2048, 768, 16, 8) if GPU else (140, 272, 144, 2, 2)
LARGE = (2048, 2880, 1440, 8, 4) if GPU else TINY


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "ranks"),
    [
        (REAL, HALF, "plain", (16, 16)),
        (REAL, torch.float32, "plain", (3, 40)),
        (LARGE, HALF, "gpt_oss", (8, 64)),
        (LARGE, HALF, "transposed", (0, 96)),
        ((131, 75, 37, 3, 2), torch.float32, "gpt_oss", (5, 0)),
        ((0, *TINY[1:]), torch.float32, "plain", (3, 3)),
        pytest.param(REAL, HALF, "plain", (256, 128), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_output_and_gradients(shape, dtype, layout, ranks, poisoned_memory):
    Layer(*shape, dtype, layout, ranks=ranks).check()


@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_tiles_of_other_cards(layout, portable_tiles, poisoned_memory):
    Layer(*LARGE, HALF, layout, ranks=(32, 3)).check()


def test_the_definition_is_the_merged_weight():
    layer = Layer(*TINY, torch.float32, ranks=(3, 5))
    *call, (up, down, *_) = layer.arguments(*layer.inputs)
    merged = [ops.Projection(ops.Dense(w.tensor + scale * b.mT @ a)) for w, _, (a, b, scale) in (up, down)]
    truth = ops.experts(new_site("reference"), *call, ops.Experts(*merged))
    assert relative_error(layer.reference(*layer.inputs), truth) < 1e-5


def test_idle_experts_and_remote_slots(poisoned_memory):
    layer = Layer(*TINY, torch.float32, "biased", ranks=(3, 3))
    layer.ids[layer.ids == 1] = 4
    layer.inputs[1][layer.ids == 4] = float("nan")
    assert not any(grad[1].any() for grad in layer.check()[3:])


def test_fp32_factors_on_16_bit_weights():
    layer = Layer(150, *TINY[1:], HALF, ranks=(16, 16))
    layer.inputs[4:] = [factor.float() * 1.001 for factor in layer.inputs[4:]]
    layer.check()


@pytest.mark.parametrize("trained", [(0,), (4, 5), (7,), (4, 5, 6, 7)], ids=str)
def test_frozen_weights_get_no_buffer_and_the_same_bits(trained):
    layer = Layer(*TINY, torch.float32, ranks=(3, 3))
    everything, upstream = layer.run()
    leaves = [tensor.requires_grad_(i in trained) for i, tensor in enumerate(layer.inputs)]
    with Shapes() as shapes:
        layer.op(new_site(), *leaves).backward(upstream[0])
    assert not shapes.made & {leaves[2].shape, leaves[3].shape}
    assert_same_bits([leaves[i].grad for i in trained], [everything[1 + i] for i in trained])


def test_repeats_and_grad_modes_give_the_same_bits():
    layer = Layer(*(REAL if GPU else TINY), HALF, ranks=(16, 16))
    first, upstream = layer.run()
    for _ in range(10 if GPU else 1):
        assert_same_bits(layer.run(upstream)[0], first)
    with torch.no_grad():
        assert torch.equal(layer.op(new_site(), *layer.inputs), first[0])


def test_experts_kept_in_a_list():
    Layer(*TINY, torch.float32, "listed", ranks=(6, 3)).check()


def test_it_compiles_in_one_graph():
    layer, site = Layer(*TINY, torch.float32, ranks=(3, 20)), new_site()
    eager, upstream = layer.run()
    compiled = torch.compile(lambda *inputs: layer.op(site, *inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(differentiate(compiled, layer.inputs, upstream)[0], eager)
    assert site.calls == {"triton": 1}


def test_factors_of_the_wrong_shape_are_declined():
    layer = Layer(*TINY, torch.float32, ranks=(3, 0))
    layer.inputs[-1] = torch.empty(0, device=DEVICE)
    with pytest.raises(FallbackError, match="factors do not have the shapes"):
        layer.op(new_site(), *layer.inputs)


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("factor", range(4), ids=["up_a", "up_b", "down_a", "down_b"])
def test_a_nan_in_one_experts_factor_stays_in_that_expert(factor, layout):
    """The Gluon kernels load 64 ranks at a time, which spans four of these experts."""
    layer = Layer(*((256, 256, 256) if GPU else (24, 64, 48)), 4, 1, HALF, layout, ranks=(16, 16))
    layer.ids = torch.arange(len(layer.ids), device=layer.ids.device)[:, None] % 4
    clean, upstream = layer.run()
    layer.inputs[4 + factor][2, 3, 5] = float("nan")
    poisoned, others = layer.run(upstream)[0], layer.ids[:, 0] != 2
    assert poisoned[0][~others].isnan().any()
    assert_same_bits([result[others] for result in poisoned[:3]], [result[others] for result in clean[:3]])
    assert_same_bits([grad[[0, 1, 3]] for grad in poisoned[3:]], [grad[[0, 1, 3]] for grad in clean[3:]])
