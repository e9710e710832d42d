"""The Gluon kernels in `gluon_emulator`. Programs work in pairs from 100 tokens on, and else alone."""

import pytest
import torch

from tests.kernels import gluon_emulator, gluon_language
from tests.kernels.gluon_language import Pointer
from tests.kernels.harness import Layer, PackedLayer, assert_same_bits
from tests.machine import GPU

pytestmark = [pytest.mark.slow, pytest.mark.elsewhere(GPU, reason="a GPU runs the kernels themselves")]
FP16 = torch.float16
EVERY_PRODUCT = ["_rows_kernel"] * 3 + ["_sums_kernel", "_rows_kernel", "_sums_kernel"]


@pytest.fixture
def launched(monkeypatch, pretend, poisoned_memory):
    from moepatch.cuda.hopper import products, weight_grads

    pretend(processors=4, l2_bytes=2**18, gluon=True)
    monkeypatch.setattr("moepatch.cuda.tiles._ROW_GROUP", 4)
    monkeypatch.setattr("moepatch.cuda.hopper.pairs._LEAST_ROWS", 32)
    monkeypatch.setattr("moepatch.cuda.hopper.pairs._LEAST_DECODED_ROWS", 32)
    names = []

    def launch(kernel, *args):
        names.append(kernel.__name__)
        gluon_emulator.launch(kernel, *args)

    for module in (products, weight_grads):
        monkeypatch.setattr(module, "launch", launch)
    return names


@pytest.mark.parametrize(
    ("layout", "sides", "weights", "ranks"),
    [
        ("plain", (256, 256), FP16, (0, 0)),
        ("gpt_oss", (320, 192), FP16, (16, 80)),
        ("gpt_oss", (2816, 64), FP16, (0, 0)),  # enough steps for the short phases, and for early biases
        ("biased+capped_last", (192, 320), torch.float32, (0, 0)),
        ("ungated+biased+transposed", (64, 320), torch.float32, (16, 16)),
        ("gelu_tanh+interleaved", (128, 64), FP16, (0, 0)),
        ("gelu+transposed", (64, 64), FP16, (0, 0)),
    ],
    ids=str,
)
def test_output_and_gradients(layout, sides, weights, ranks, launched):
    """One expert has two tiles of rows, one is idle, and one fills less than half a tile."""
    layer = Layer(100, *sides, 3, 2, weights, layout, ranks=ranks)
    layer.ids[:] = torch.tensor([0] * 150 + [2] * 45 + [-1] * 5)[torch.randperm(200)].view(-1, 2)
    layer.check(autocast=None if weights == FP16 else FP16)
    assert launched == EVERY_PRODUCT


@pytest.mark.parametrize("tokens", [20, 100])
def test_programs_that_start_last_find_no_tile(tokens, launched, monkeypatch):
    """So they do not hold up a kernel's end, if they have waited for an SM that NCCL holds."""
    from moepatch.cuda.hopper import consumer

    mma, multiplying = gluon_language.GLOBALS["warpgroup_mma"], set()

    def noting(*args, **options):
        multiplying.add(gluon_language.thread.program[0])
        return mma(*args, **options)

    monkeypatch.setitem(gluon_emulator.translate(consumer), "warpgroup_mma", noting)
    Layer(tokens, 128, 64, 3, 2, FP16).check()
    assert launched == EVERY_PRODUCT and 0 in multiplying and multiplying <= {0, 1}


@pytest.mark.parametrize("across", [1, 2, 3])
@pytest.mark.parametrize("group", [1, 2])
def test_every_tile_has_one_place_and_pairs_of_full_tiles_share_b(across, group):
    from moepatch.cuda.hopper import products

    counts = torch.tensor([40, 0, 128, 129, 300, 700, 64, 0, 650], dtype=torch.int32)
    tiles = (counts + 127) // 128
    first_row = (tiles.cumsum(0) - tiles).int() * 128
    order = [Pointer(tensor) for tensor in (torch.arange(9).repeat_interleave(tiles).int(), first_row, counts)]
    place = gluon_emulator.translate(products._place)
    found = [tuple(map(int, place(tile, 1, *order, across, group))) for tile in range((tiles.sum() - 1) * across)]
    assert sorted(found) == [
        (e, first_row[e] + 128 * i, 256 * j) for e in range(1, 9) for i in range(tiles[e]) for j in range(across)
    ]
    sharing = [one[::2] == other[::2] for one, other in zip(found[::2], found[1::2], strict=False)]
    assert sum(sharing) >= ((counts + 63) // 256).sum() * across


@pytest.mark.parametrize("layout", ["biased", "gpt_oss"])
def test_a_tile_past_the_edge_takes_nothing_from_the_next_expert(layout, launched):
    layer = Layer(20, 64, 64, 2, 1, FP16, layout)
    layer.ids.zero_()
    clean, upstream = layer.run()
    for weights in layer.inputs[2:]:
        weights[1] = float("nan")
    assert_same_bits(layer.run(upstream)[0], clean)


@pytest.mark.parametrize("layout", ["clamped+biased", "gpt_oss"])
def test_a_value_that_rounds_to_the_limit_from_past_it_gets_no_gradient(layout, launched):
    layer = Layer(20, 64, 64, 1, 1, FP16, layout, torch.float32)
    layer.inputs[2].zero_()
    layer.inputs[4].fill_(1.25 + 1e-4)
    with torch.autocast("cpu", FP16):
        *_, d_down, d_up_bias, _ = layer.run()[0]
    assert d_down.any() and not d_up_bias.any() and launched == EVERY_PRODUCT


@pytest.mark.parametrize(("name", "layout"), [("bnb", "plain"), ("fp8", "gpt_oss")])
def test_the_decoder_gives_the_bits_of_expanded_weights(name, layout, launched, monkeypatch):
    """The first pair of tiles has one expert, and the second two."""
    layer = PackedLayer(name, 150, 64, 192, 2, 2, FP16, layout, ranks=(16, 16))
    layer.ids[:] = (torch.randperm(300) < 30).view(-1, 2)
    with monkeypatch.context() as patches:
        patches.setattr("moepatch.cuda.hopper.products.shares_of", lambda *args: pytest.fail("it expanded them"))
        results, upstream = layer.run()
    assert launched == ["_rows_kernel"] * 4 and all(result.any() for result in results)
    layer.expanded = True
    assert_same_bits(results, layer.run(upstream)[0])
