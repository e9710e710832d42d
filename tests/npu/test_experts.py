import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import moepatch
from moepatch.npu import products
from moepatch.npu.slots import scatter
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, LAYOUTS, assert_same_bits, layer_of, new_site, saved_by

pytestmark = pytest.mark.usefixtures("either_scatter")
KINDS = ["plain", "gpt_oss", "listed"]


def gradients_of_expert(results, expert):
    grads = results[3:]
    return grads[3 * expert : 3 * expert + 3] if grads[0].ndim == 2 else [grad[expert] for grad in grads]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype):
    layer_of(layout, 600, (128, 96, 8, 3), dtype).check()


@pytest.mark.parametrize("tokens", [0, 1, 2, 129])
@pytest.mark.parametrize("layout", KINDS)
def test_any_token_count(layout, tokens):
    layer_of(layout, tokens).check()


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("layout", KINDS)
def test_a_single_expert(layout, tokens):
    layer_of(layout, tokens, (64, 48, 1, 1)).check()


@pytest.mark.parametrize(
    "sizes", [(75, 37, 5, 3), (64, 48, 8, 8), (32, 32, 4, 2), (32, 16, 4, 2), (1, 1, 3, 2)], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_sizes(layout, sizes):
    """Odd ones, K = E, and square matrices, where a wrong transposition has the right shape."""
    layer_of(layout, 37, sizes).check()


def test_the_worked_example_of_the_slots():
    rows, slots = scatter(torch.tensor([[1.0], [2.0]]), torch.tensor([[2, 0], [3, 0]]), torch.ones(2, 2), 3)
    assert rows.flatten().tolist() == [1, 2, 0, 0, 0, 1, 0, 0]
    assert slots.ends.tolist() == [4, 5, 8]
    assert slots.remote.flatten().tolist() == [False] * 7 + [True]


@pytest.mark.parametrize("busy", [0, 3, 7])
@pytest.mark.parametrize("layout", KINDS)
def test_idle_experts_get_exactly_zero(layout, busy):
    layer = layer_of(layout)
    layer.ids.fill_(busy)
    results = layer.check()
    for expert in range(8):
        assert {bool(grad.any()) for grad in gradients_of_expert(results, expert)} == {expert == busy}


@pytest.mark.parametrize("sentinel", [8, -1, 2**24, 2**32 + 1])
@pytest.mark.parametrize("layout", KINDS)
def test_remote_slots_contribute_exactly_nothing(layout, sentinel):
    """Not even when their scores are NaN. They share the last expert's group, so that one is left idle."""
    layer = layer_of(layout)
    remote = (torch.rand(37, 2) < 0.5) | (layer.ids == 7)
    remote[0] = True
    layer.ids[remote], layer.inputs[1][remote] = sentinel, torch.nan
    results = out, dx, d_scores, *_ = layer.check()
    assert not out[0].any() and not dx[0].any() and not d_scores[remote].any()
    assert not any(grad.any() for grad in gradients_of_expert(results, 7))


@pytest.mark.parametrize("layout", KINDS)
def test_no_slot_is_local(layout):
    layer = layer_of(layout, 5)
    layer.ids.fill_(8)
    assert not any(result.any() for result in layer.check())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("layout", KINDS)
def test_a_bad_token_stays_with_its_own_output_and_experts(layout, poison):
    layer = layer_of(layout)
    layer.all_local = False
    layer.ids[0], layer.ids[1] = torch.tensor([2, 8]), 8
    clean, upstream = layer.run()
    layer.inputs[0][:2], upstream[0][:2] = poison, poison
    results = layer.run(upstream)[0]
    assert not results[0][0].isfinite().any()
    assert_same_bits([result[1:] for result in results[:3]], [result[1:] for result in clean[:3]])
    for expert in set(range(8)) - {2}:
        assert_same_bits(gradients_of_expert(results, expert), gradients_of_expert(clean, expert))


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(
    tokens=st.integers(0, 60),
    hidden=st.sampled_from([8, 20, 67]),
    width=st.sampled_from([4, 33]),
    count=st.integers(1, 7),
    choices=st.integers(1, 4),
    layout=st.sampled_from(LAYOUTS),
    seed=st.integers(0, 2**16),
)
def test_random_layers(tokens, hidden, width, count, choices, layout, seed):
    """The ids may repeat within a token, and may lie outside on either side."""
    torch.manual_seed(seed)
    layer = layer_of(layout, tokens, (hidden, width, count, min(choices, count)))
    layer.ids.random_(-1, count + 1)
    layer.check()


@pytest.mark.parametrize("layout", KINDS)
def test_strided_inputs_and_a_broadcast_gradient(layout):
    layer = layer_of(layout)
    upstream = randn(1, 1).expand(37, 64)
    dense, _ = layer.run([upstream.contiguous()])
    layer.inputs = [tensor.mT.contiguous().mT for tensor in layer.inputs]
    layer.ids = layer.ids.int().mT.contiguous().mT
    assert_same_bits(layer.run([upstream])[0], dense)


@pytest.mark.parametrize("autocast", DTYPES[1:], ids=str)
@pytest.mark.parametrize("wide_input", [False, True])
@pytest.mark.parametrize("layout", KINDS)
def test_autocast_over_fp32_weights(layout, wide_input, autocast):
    dtype = torch.float32 if wide_input else autocast
    layer_of(layout, 600, (128, 96, 8, 3), dtype, weight_dtype=torch.float32).check(autocast=autocast)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_fp32_scores_with_16_bit_weights(dtype):
    layer = layer_of("plain", 600, dtype=dtype)
    layer.inputs[1] = torch.rand(600, 2)
    layer.check()


@pytest.mark.parametrize(
    ("layout", "trained", "weight_products"),
    [
        *[("biased", trained, 0) for trained in [(0,), (1,), (0, 1)]],
        *[("biased", (i,), 1) for i in range(2, 6)],
        ("listed", (0, 1), 0),
        ("listed", (3, 8), 1),
        ("listed", (0, 4), 1),
    ],
    ids=str,
)
def test_frozen_inputs_cost_no_gradient(layout, trained, weight_products, monkeypatch):
    layer = layer_of(layout)
    everything, upstream = layer.run()
    axes, multiply = [], products._multiply
    monkeypatch.setattr(products, "_multiply", lambda *args: axes.append(args[-1]) or multiply(*args))
    leaves = [tensor.clone().requires_grad_(i in trained) for i, tensor in enumerate(layer.inputs)]
    layer.op(new_site(), *leaves).backward(upstream[0])
    assert axes.count(2) == weight_products
    assert_same_bits([leaves[i].grad for i in trained], [everything[1 + i] for i in trained])


@pytest.mark.parametrize("layout", KINDS)
def test_weights_that_are_freed_and_refilled_before_backward(layout):
    """As ZeRO-3 does it. A cast or a view that was kept instead would hold on to the old values."""
    layer = layer_of(layout)
    with torch.autocast("cpu", torch.bfloat16):
        leaves = [tensor.clone().requires_grad_() for tensor in layer.inputs]
        saved = saved_by(lambda: layer.op(new_site(), *leaves))
        outs = [layer.op(new_site(), *leaves) for _ in range(2)]
    matrices = leaves[2:] if layout == "listed" else leaves[2:4]
    assert all(any(tensor is matrix for tensor in saved) for matrix in matrices)
    assert len({id(tensor) for tensor in saved if tensor.ndim == 3}) == (0 if layout == "listed" else 2)
    expected = torch.autograd.grad(outs[0].sum(), leaves)
    for leaf, values in zip(leaves[2:], layer.inputs[2:], strict=True):
        leaf.data.fill_(torch.nan)
        leaf.data = values
    assert_same_bits(torch.autograd.grad(outs[1].sum(), leaves), expected)


def test_frozen_weights_keep_no_input_of_a_product():
    layer = layer_of("plain")
    x, *rest = layer.inputs
    saved = saved_by(lambda: layer.op(new_site(), x.requires_grad_(), *rest))
    widths = [t.shape[1] for t in saved if t.ndim == 2 and len(t) > len(x)]  # those with a row for each slot
    assert widths.count(96) == 1 and widths.count(64) <= 1 and 48 not in widths


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(reentrant):
    layer = layer_of("gpt_oss", dtype=torch.bfloat16)
    plain, upstream = layer.run()
    leaves = [tensor.clone().requires_grad_() for tensor in layer.inputs]
    out = checkpoint(lambda *tensors: layer.op(new_site(), *tensors), *leaves, use_reentrant=reentrant)
    out.backward(upstream[0])
    assert_same_bits([out, *(leaf.grad for leaf in leaves)], plain)


def test_backward_twice_through_a_retained_graph():
    layer = layer_of("plain")
    leaves = [tensor.requires_grad_() for tensor in layer.inputs]
    loss = layer.op(new_site(), *leaves).square().sum()
    assert_same_bits(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


def test_a_list_gives_the_bits_of_the_stacked_experts():
    layers = []
    for layout in ("plain", "listed"):
        torch.manual_seed(0)
        layers.append(layer_of(layout, dtype=torch.bfloat16))
    stacked, upstream = layers[0].run()
    assert_same_bits(layers[1].run(upstream)[0][:3], stacked[:3])


@pytest.mark.parametrize("layout", ["clamped", "capped_last", "gelu_tanh", "ungated+transposed+biased", "paired"])
def test_other_activations_and_storage(layout):
    layer_of(layout).check()


@pytest.mark.parametrize(("layout", "reason"), [("own_gate", "activations that it knows"), ("post_norm", "no norm")])
def test_code_of_the_models_own_is_declined(layout, reason):
    with pytest.raises(moepatch.FallbackError, match=reason):
        layer_of(layout).run()
