import functools

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moepatch.cuda import device
from moepatch.cuda.experts import large, plan, weight_grads
from moepatch.cuda.tiles import coarse
from tests.kernels.harness import Layer, assert_same_bits, new_site, randn
from tests.machine import DEVICE, DTYPES, GPU, HALF

TINY = (64, 48, 8, 2)
# On a GPU, Qwen3-30B-A3B with fewer experts. In the interpreter, the least that takes several tiles on every axis.
REAL = (2048, 768, 16, 8) if GPU else (320, 272, 3, 2)
TOKENS = 2000 if GPU else 300
LAYOUTS = ["plain", "transposed", "interleaved", "biased", "gpt_oss"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_shape(dtype, poisoned_memory):
    Layer(TOKENS, *REAL, dtype).check()


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(layout, dtype, poisoned_memory):
    Layer(*((2048, 2880, 1440, 8, 4) if GPU else (150, 272, 144, 2, 2)), dtype, layout).check()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["transposed", "gpt_oss"])
def test_layouts_on_the_tiles_of_small_experts(layout, poisoned_memory):
    Layer(2048, 1440, 720, 8, 4, HALF, layout).check()


@pytest.mark.gpu
def test_autocast_on_the_tiles_of_large_experts(poisoned_memory):
    layer = Layer(2048, 2880, 1440, 8, 4, torch.float32)
    layer.ids[layer.ids == 3] = 8  # an idle expert
    layer.check(autocast=HALF)


@pytest.mark.skipif(GPU, reason="the interpreter alone has these tiles")
def test_the_coarse_tiles_of_the_interpreter(poisoned_memory):
    layer = Layer(9, 1040, 528, 2, 1, torch.float32)
    assert coarse(device.gpu_of(layer.ids), 1040, 528)
    layer.check()


@pytest.mark.parametrize("layout", ["plain", "transposed", "gpt_oss"])
def test_tiles_of_other_cards(layout, portable_tiles, poisoned_memory):
    Layer(*((2048, 2880, 1440, 8, 4) if GPU else (150, 144, 144, 2, 2)), HALF, layout).check()


@pytest.mark.parametrize(("capability", "layout"), [(80, "plain"), (90, "gpt_oss"), (120, "transposed+biased")])
def test_tiles_in_groups_for_l2(capability, layout, pretend, poisoned_memory, monkeypatch):
    """Three experts in groups of two tiles, so the last group is short."""
    pretend(capability=capability, gluon=False, l2_bytes=0)
    monkeypatch.setattr("moepatch.cuda.tiles._ROW_GROUP", 2)
    Layer(*((2048, 2048, 768, 7, 4) if GPU else (20, 272, 144, 3, 2)), HALF, layout).check()


@pytest.fixture
def large_products(monkeypatch):
    """Who multiplied for each weight gradient."""
    calls, ours, pytorchs = [], weight_grads.matrix_grad, getattr(torch.nn.functional, "grouped_mm", None)

    def our_kernel(rows, tokens, order, k, *args, **named):
        calls.append("on sorted tokens" if k is None else "gathering")
        return ours(rows, tokens, order, k, *args, **named)

    monkeypatch.setattr(weight_grads, "matrix_grad", our_kernel)
    if pytorchs:
        monkeypatch.setattr(large.F, "grouped_mm", lambda *a, **named: calls.append("PyTorch") or pytorchs(*a, **named))
    if not GPU:
        monkeypatch.setattr(large, "_LEAST_WEIGHTS", 0)
    plan.plan.cache_clear()
    yield calls
    plan.plan.cache_clear()


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs torch 2.10")
@pytest.mark.parametrize(
    ("capability", "layout", "dtype", "tokens", "product"),
    [
        (89, "plain", HALF, 700, "PyTorch"),
        (86, "gpt_oss", HALF, 700, "PyTorch"),
        (120, "gpt_oss", HALF, 700, "PyTorch" if GPU else "on sorted tokens"),  # only its small tiles have TMA
        (80, "own_gate", torch.float16, 700, "PyTorch"),
        (80, "ungated", HALF, 1, "PyTorch"),
        (90, "plain", HALF, 700, "on sorted tokens"),
        (90, "own_gate", torch.float16, 700, "on sorted tokens"),
        (100, "gpt_oss", HALF, 700, "on sorted tokens"),
        (100, "ungated", HALF, 1, "on sorted tokens"),
    ],
    ids=str,
)
def test_a_few_large_experts(capability, layout, dtype, tokens, product, pretend, large_products, poisoned_memory):
    pretend(capability=capability, gluon=False)
    layer = Layer(*((tokens, 4096, 4096) if GPU else (min(tokens, 70), 48, 40)), 4, 2, dtype, layout)
    layer.ids[layer.ids == 2] = -1
    results, upstream = layer.run()
    for result in results:  # the next results are allocated where these lay
        result.fill_(float("nan"))
    del results, result
    _, _, _, d_up, d_down, *_ = layer.check(upstream=upstream)
    assert not d_up[2].any() and not d_down[2].any() and large_products == [product] * 4


@pytest.mark.parametrize(("capability", "product"), [(80, "gathering"), (90, "on sorted tokens")])
def test_fp32_gradients_of_a_few_large_experts_are_our_kernels(capability, product, pretend, large_products):
    pretend(capability=capability, gluon=False)
    Layer(*((300, 4104, 4168) if GPU else (20, 48, 40)), 2, 1, torch.float32).check(autocast=HALF)
    assert large_products == [product] * 2


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["plain", "gpt_oss"])
def test_sizes_that_nothing_divides(layout, dtype, poisoned_memory):
    Layer(131, 75, 37, 5, 3, dtype, layout).check()


@pytest.mark.parametrize("tokens", [0, 1, 37, 128, 129])
def test_any_token_count(tokens, poisoned_memory):
    Layer(tokens, *TINY, torch.float32).check()


def test_every_token_on_one_expert_and_the_rest_idle(poisoned_memory):
    layer = Layer(TOKENS, *REAL[:3], 1, HALF)
    layer.ids.fill_(1)
    _, _, _, d_gate_up, d_down = layer.check()
    for grad in (d_gate_up, d_down):
        assert grad[1].any()
        assert not grad[0].any() and not grad[2:].any()


def test_every_expert_chosen():
    Layer(37, 64, 48, 8, 8, torch.float32).check()


@pytest.mark.parametrize("layout", ["plain", "gpt_oss"])
def test_remote_slots_contribute_exactly_nothing(layout, poisoned_memory):
    """Expert parallelism marks the slots of other ranks with the id E."""
    layer = Layer(37, *TINY, torch.float32, layout)
    layer.ids[torch.rand(37, 2, device=DEVICE) < 0.5] = 8
    layer.ids[0] = 8
    layer.inputs[1][layer.ids == 8] = float("nan")
    for _ in range(3):
        out, dx, d_scores, *_ = layer.check()
        assert not out[0].any() and not dx[0].any() and not d_scores[layer.ids == 8].any()


def test_no_slot_is_local(poisoned_memory):
    layer = Layer(5, *TINY, torch.float32)
    layer.ids.fill_(8)
    assert not any(result.any() for result in layer.check())


@settings(max_examples=6 if GPU else 25, deadline=None, derandomize=True, database=None)
@given(
    tokens=st.integers(0, 200),
    hidden=st.sampled_from([8, 20, 64, 67]),
    width=st.sampled_from([4, 33, 40]),
    count=st.integers(1, 6),
    choices=st.integers(1, 3),
    layout=st.sampled_from(LAYOUTS),
    seed=st.integers(0, 2**16),
)
def test_random_layers(tokens, hidden, width, count, choices, layout, seed):
    """The ids may repeat within a token, and may be the remote id."""
    torch.manual_seed(seed)
    layer = Layer(tokens, hidden, width, count, min(choices, count), torch.float32, layout)
    layer.ids.random_(count + 1)
    layer.check()


def test_weights_at_unaligned_offsets_stay_fused():
    """FSDP1 hands out views of one flat parameter."""
    layer = Layer(TOKENS, *REAL, HALF)
    aligned, upstream = layer.run()
    layer.inputs = [torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in layer.inputs]
    assert all(tensor.data_ptr() % 16 for tensor in layer.inputs)
    assert_same_bits(layer.run(upstream)[0], aligned)


def test_strided_inputs_and_a_broadcast_gradient():
    layer = Layer(37, *TINY, torch.float32)
    upstream = [randn(1, 1).expand(37, 64)]
    dense, _ = layer.run([upstream[0].contiguous()])
    layer.inputs = [tensor.mT.contiguous().mT for tensor in layer.inputs]
    layer.ids = layer.ids.int().mT.contiguous().mT
    assert_same_bits(layer.run(upstream)[0], dense)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_autocast_over_fp32_weights(dtype):
    layer = Layer(TOKENS, *REAL, dtype, weight_dtype=torch.float32)
    layer.check(autocast=HALF)


def test_fp32_scores_with_16_bit_weights():
    layer = Layer(150, *TINY, HALF)
    layer.inputs[1] = layer.inputs[1].float()
    layer.check()


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (3,), (0, 1), (4, 5)], ids=str)
def test_frozen_inputs_cost_no_gradient(trained, monkeypatch):
    layer = Layer(37, *TINY, torch.float32, "biased")
    everything, upstream = layer.run()
    launched, matrix_grad = [], weight_grads.matrix_grad
    monkeypatch.setattr(weight_grads, "matrix_grad", lambda *a, **k: launched.append(1) or matrix_grad(*a, **k))
    leaves = [tensor.clone().requires_grad_(i in trained) for i, tensor in enumerate(layer.inputs)]
    layer.op(new_site(), *leaves).backward(upstream[0])
    assert len(launched) == len({2, 3} & set(trained))
    assert [leaf.grad is not None for leaf in leaves] == [i in trained for i in range(6)]
    assert_same_bits([leaves[i].grad for i in trained], [everything[1 + i] for i in trained])


def test_only_the_input_and_preactivations_are_saved():
    layer = Layer(37, *TINY, torch.float32)
    leaves = [tensor.requires_grad_() for tensor in layer.inputs]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with torch.no_grad():
            layer.op(new_site(), *leaves)
        assert not saved
        layer.op(new_site(), *leaves)
    own = [t for t in saved if t.is_floating_point() and not any(t is leaf for leaf in leaves)]
    x, scores, z = own
    assert (x.shape, scores.shape, z.shape[::2]) == (leaves[0].shape, leaves[1].shape, (2, 48))


def test_backward_twice_through_a_retained_graph():
    layer = Layer(37, *TINY, torch.float32)
    leaves = [tensor.requires_grad_() for tensor in layer.inputs]
    loss = layer.op(new_site(), *leaves).square().sum()
    assert_same_bits(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


def test_repeats_are_bitwise_equal():
    layer = Layer(512, *REAL, HALF) if GPU else Layer(37, *TINY, HALF)
    first, upstream = layer.run()
    for _ in range(40 if GPU else 2):
        assert_same_bits(layer.run(upstream)[0], first)


@pytest.mark.parametrize("layout", ["plain", "gpt_oss"])
def test_a_token_does_not_depend_on_its_batch_or_on_grad_mode(layout, monkeypatch):
    # The interpreter multiplies with BLAS, which on some CPUs sums a row in an order that depends on its position.
    monkeypatch.setattr("numpy.matmul", functools.partial(numpy.einsum, "ik,kj"))
    layer = Layer(TOKENS, *REAL, HALF, layout) if GPU else Layer(150, *TINY, HALF, layout)
    whole = layer.run()[0][0]
    ids, (x, scores, *weights) = layer.ids, layer.inputs
    for part in (slice(None), slice(70, 71), slice(13, 140)):
        layer.ids = ids[part]
        with torch.no_grad():
            assert torch.equal(layer.op(new_site(), x[part], scores[part], *weights), whole[part])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_token_stays_with_its_own_output_and_experts(poison):
    layer = Layer(37, *TINY, torch.float32)
    clean, upstream = layer.run()
    layer.inputs[0][0, 3] = poison
    out, dx, d_scores, d_gate_up, d_down = layer.run(upstream)[0]
    assert not out[0].isfinite().any()
    assert_same_bits([out[1:], dx[1:], d_scores[1:]], [result[1:] for result in clean[:3]])
    others = [e for e in range(8) if e not in layer.ids[0]]
    assert_same_bits([d_gate_up[others], d_down[others]], [result[others] for result in clean[3:]])


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_experts_kept_in_a_list(dtype):
    results = []
    for layout in ("listed", "plain"):
        torch.manual_seed(0)
        results.append(Layer(150, *TINY, dtype, layout).check()[0])
    assert torch.equal(*results)
