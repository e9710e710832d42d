"""The Gluon kernels, which need an H100 and a Triton release that they are gated to."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moepatch import ops
from moepatch.cuda import device
from moepatch.cuda.experts.sort import Order
from tests.kernels.harness import Layer, PackedLayer, assert_same_bits, differentiate, new_site
from tests.machine import DEVICE, GPU

pytestmark = pytest.mark.skipif(
    not (GPU and device.gpu_of(torch.empty(0, device=DEVICE)).gluon), reason="needs Hopper and a known Triton"
)
BF16 = torch.bfloat16
SMALL = (256, 256)  # a tile has fewer steps than the epilogue has phases
WIDE = (2048, 768)
EVERY_PRODUCT = ["_rows_kernel"] * 3 + ["_sums_kernel", "_rows_kernel", "_sums_kernel"]


@pytest.fixture
def launched(monkeypatch):
    from moepatch.cuda.hopper import products, weight_grads

    names, launch = [], products.launch
    for module in (products, weight_grads):
        monkeypatch.setattr(
            module, "launch", lambda kernel, *args: (names.append(kernel.__name__), launch(kernel, *args))
        )
    return names


def work_in_pairs(monkeypatch, paired):
    monkeypatch.setattr("moepatch.cuda.hopper.pairs.are_paired", lambda *args, **kwargs: paired)


@pytest.fixture(params=[0, 1], ids=["alone", "paired"])
def alone_and_paired(request, monkeypatch):
    work_in_pairs(monkeypatch, request.param)


@pytest.mark.parametrize("ranks", [(0, 0), (3, 80)], ids=["full", "lora"])
@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "plain"), (torch.float16, "transposed")], ids=str)
@pytest.mark.parametrize(("sides", "tokens"), [(SMALL, 20000), (WIDE, 1500)], ids=["small", "wide"])
def test_output_and_gradients(sides, tokens, dtype, layout, ranks, launched, poisoned_memory):
    Layer(tokens, *sides, 16, 8, dtype, layout, ranks=ranks).check()
    assert launched == EVERY_PRODUCT


@pytest.mark.parametrize("hidden", [512, 1280, 1536])
def test_tiles_that_overlap_only_some_epilogue_rounds_and_ten_choices(hidden, launched, poisoned_memory):
    Layer(3000, hidden, 512, 16, 10, BF16).check()
    assert launched == EVERY_PRODUCT


@pytest.mark.parametrize(
    ("name", "pieces", "sides", "dtype", "layout", "ranks"),
    [
        ("bnb", 16, WIDE, BF16, "plain", (16, 16)),
        ("bnb_wide", 1, SMALL, torch.float16, "transposed", (0, 0)),
        ("fp8", 32, WIDE, BF16, "plain", (16, 16)),
        ("fp8", 16, SMALL, torch.float16, "own_gate", (3, 80)),
    ],
    ids=str,
)
def test_the_decoder_gives_the_bits_of_expanded_weights(
    name, pieces, sides, dtype, layout, ranks, launched, poisoned_memory, alone_and_paired, monkeypatch
):
    layer = PackedLayer(name, 600, *sides, 16, 8, dtype, layout, ranks=ranks, pieces=pieces)
    layer.ids[layer.ids == 3] = -1
    with monkeypatch.context() as patches:
        patches.setattr("moepatch.cuda.hopper.products.shares_of", lambda *args: pytest.fail("it expanded them"))
        results, upstream = layer.run()
    assert launched == ["_rows_kernel"] * 4 and all(result.any() for result in results)
    layer.expanded = True
    assert_same_bits(results, layer.run(upstream)[0])


@pytest.mark.parametrize("name", ["bnb", "fp8"])
def test_a_backward_that_computes_the_activation_changes_no_bit(name, launched, poisoned_memory):
    layer = PackedLayer(name, 2100, *WIDE, 16, 8, BF16, ranks=(16, 16))
    layer.ids[layer.ids == 3] = -1
    expected, upstream = layer.run()

    def forward(x, *rest):
        *routed, experts = layer.arguments(x, *rest)
        return ops.experts(site, *routed, experts._replace(residual=ops.Residual(torch.zeros_like(x), True)))

    site, launched[:] = new_site(), []
    results, _ = differentiate(partial(checkpoint, forward, use_reentrant=False), layer.inputs, upstream)
    assert launched == ["_rows_kernel"] * 5
    assert_same_bits(results, expected)


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_decoding_step_has_the_bits_of_a_long_batch(tokens, launched, poisoned_memory):
    layer = Layer(1500, *WIDE, 128, 8, BF16, ranks=(16, 16))
    with torch.no_grad():
        whole = layer.op(new_site(), *layer.inputs)
        layer.ids, (x, scores, *rest) = layer.ids[:tokens], layer.inputs
        assert torch.equal(layer.op(new_site(), x[:tokens], scores[:tokens], *rest), whole[:tokens])
    assert launched == ["_rows_kernel"] * 2  # the short one ran on `few_rows`


def test_a_retained_graph_finds_the_counter_of_tiles_at_zero():
    layer = Layer(3000, *SMALL, 16, 8, BF16)
    leaves = [tensor.requires_grad_() for tensor in layer.inputs]
    out = layer.op(new_site(), *leaves)
    first, second = (torch.autograd.grad(out, leaves, out.detach(), retain_graph=True) for _ in range(2))
    assert_same_bits(first, second)
    assert Order(*out.grad_fn.saved_tensors[7:12]).first_row[-1] == 0


@pytest.mark.parametrize("ranks", [(0, 0), (3, 80)], ids=["full", "lora"])
@pytest.mark.parametrize("sides", [SMALL, WIDE], ids=["small", "wide"])
def test_counts_around_each_box_and_ids_of_no_expert(sides, ranks, poisoned_memory, alone_and_paired):
    counts = torch.tensor([0, 1, 63, 64, 65, 0, 127, 128, 129, 191, 192, 193, 256, 257, 700, 0])
    ids = torch.cat(
        [torch.arange(16).repeat_interleave(counts), torch.tensor([-1, 16, 2**31, -(2**40), 2**32 + 1] * 2)]
    )
    layer = Layer(len(ids) // 8, *sides, 16, 8, BF16, ranks=ranks)
    layer.ids = ids[torch.randperm(len(ids))].view(-1, 8).to(DEVICE)
    nowhere = (layer.ids < 0) | (layer.ids > 15)
    layer.inputs[1][nowhere] = float("nan")
    _, _, d_scores, d_gate_up, d_down, *_ = layer.check()
    assert not d_scores[nowhere].any() and not d_gate_up[counts == 0].any() and not d_down[counts == 0].any()


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_rows_at_all(tokens, poisoned_memory, alone_and_paired):
    layer = Layer(tokens, *SMALL, 16, 8, BF16)
    layer.ids.fill_(16)
    assert not any(result.any() for result in layer.run()[0])


def test_in_turn_with_the_plain_kernels(launched, poisoned_memory):
    """Only those store a weight's gradient in the other 16-bit dtype."""
    Layer(1000, *SMALL, 16, 8, torch.float16).check(autocast=BF16)
    assert launched == ["_rows_kernel"] * 4


@pytest.mark.parametrize(
    ("layout", "sides", "weights", "ranks"),
    [
        ("gpt_oss", (2880, 2880), BF16, (0, 0)),
        ("gpt_oss", (320, 192), torch.float16, (3, 80)),
        ("biased+capped_last", (192, 320), torch.float32, (0, 0)),
        ("ungated+biased+transposed", (2688, 1856), torch.float32, (16, 16)),
        ("gelu_tanh+interleaved", (2816, 704), BF16, (0, 0)),
        ("gelu+transposed", (64, 64), BF16, (0, 0)),
        ("own_gate", SMALL, BF16, (0, 0)),
        ("plain", SMALL, torch.float32, (0, 0)),
        ("plain", (4096, 3584), BF16, (0, 0)),  # in groups for L2
    ],
    ids=str,
)
def test_any_side_bias_activation_and_fp32_weights_alone_and_in_pairs(
    layout, sides, weights, ranks, launched, poisoned_memory, monkeypatch
):
    layer = Layer(1500, *sides, 8, 4, weights, layout, ranks=ranks)
    layer.ids[layer.ids == 3] = -1
    layer.check(autocast=BF16 if weights == torch.float32 else None)
    assert launched == EVERY_PRODUCT
    with torch.autocast("cuda", BF16, enabled=weights == torch.float32):
        in_pairs, upstream = layer.run()
        work_in_pairs(monkeypatch, 0)
        assert_same_bits(layer.run(upstream)[0], in_pairs)


def test_frozen_weights_and_no_grad_change_no_bit(launched, poisoned_memory):
    layer = Layer(1000, *WIDE, 16, 8, BF16)
    (x, scores, *weights), (whole, upstream) = layer.inputs, layer.run()
    launched.clear()
    frozen, _ = differentiate(lambda *tensors: layer.op(new_site(), *tensors, *weights), [x, scores], upstream)
    assert_same_bits([*frozen, layer.op(new_site(), *layer.inputs)], [*whole[:3], whole[0]])
    assert launched == ["_rows_kernel"] * 6


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_token_stays_with_its_own_output_and_experts(poison):
    layer = Layer(1000, *WIDE, 16, 8, BF16)
    clean, upstream = layer.run()
    layer.inputs[0][0, 3] = poison
    out, dx, d_scores, d_gate_up, d_down = layer.run(upstream)[0]
    assert not out[0].isfinite().any()
    assert_same_bits([out[1:], dx[1:], d_scores[1:]], [result[1:] for result in clean[:3]])
    others = [e for e in range(16) if e not in layer.ids[0]]
    assert_same_bits([d_gate_up[others], d_down[others]], [result[others] for result in clean[3:]])


def test_gates_far_out_in_either_tail():
    """The sigmoid flushes subnormal results, and its exponential overflows."""
    layer = Layer(1000, *SMALL, 16, 8, BF16)
    layer.inputs[0] *= 100
    layer.check()
