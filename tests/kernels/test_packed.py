"""Packed weights: the kernel gives the definition's bits, and the ops give what they give on the expanded weights.

tests/trainers/test_quantized.py compares the definitions with each format's own library.
"""

import pytest
import torch

from moepatch import ops
from moepatch.cuda.expand import expand, shares_of
from moepatch.cuda.experts import few_rows, plan
from moepatch.cuda.tiles import Tile
from moepatch.errors import FallbackError
from moepatch.ops import formats
from moepatch.ops.packed import Encoding
from tests.kernels.harness import FORMATS, PackedLayer, assert_same_bits, differentiate, new_site, randn, random_packed
from tests.machine import DEVICE, DTYPES, GPU, HALF

HIDDEN, WIDTH = (2048, 768) if GPU else (96, 32)


def bits(tensor):
    """Every NaN counts as the same, and the two zeros do not."""
    return tensor.nan_to_num(7.0).view(torch.int32 if tensor.itemsize == 4 else torch.int16)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rounding", [torch.bfloat16, torch.float16, torch.float32])
def test_the_kernel_has_the_bits_of_the_definition(name, rounding):
    """Blocks of FP8 and outer groups of bitsandbytes end short, and so does the last program."""
    packed = random_packed(name, (2, 1512 if GPU else 192, 96), 4, rounding)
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


def test_experts_take_turns_in_one_buffer_and_an_idle_one_is_not_expanded(poisoned_memory, monkeypatch):
    monkeypatch.setattr("moepatch.cuda.expand._MOST_BYTES", 4 * 8 * 32 * 4)
    packed, counts = random_packed("int4", (5, 8, 32), 5, torch.float32), torch.tensor([2, 0, 1, 1, 1], device=DEVICE)
    shares = [
        (s.first, s.matrices.data_ptr(), s.matrices.clone()) for s in shares_of(packed, randn(1), counts.int(), 1)
    ]
    firsts, addresses, matrices = zip(*shares, strict=True)
    assert firsts == (0, 3) and addresses[0] == addresses[1]
    got = torch.cat(matrices)
    assert torch.equal(got[counts > 0], packed.stacked()[counts > 0]) and got[1].isnan().all()
    assert [len(share.matrices) for share in shares_of(packed, randn(1), counts.int(), 1024)] == [5]


@pytest.fixture
def in_turns(monkeypatch):
    """Of the four experts below, each projection expands one or two at a time."""
    monkeypatch.setattr("moepatch.cuda.expand._MOST_BYTES", 5 * HIDDEN * WIDTH)


def packed_layer(name, dtype, layout, tokens=11):
    layer = PackedLayer(name, tokens, HIDDEN, WIDTH, 4, 2, dtype, layout, ranks=(3, 5))
    layer.ids = layer.ids.clamp(max=2)  # the last expert is idle
    return layer


LAYOUTS = {
    "bnb": "transposed",
    "bnb_nested": "plain",
    "mxfp4": "clamped+interleaved+biased",
    "nvfp4": "own_gate",
    "int4": "ungated",
    "fp8": "post_norm",
}


@pytest.mark.parametrize(("name", "layout"), LAYOUTS.items())
def test_experts_give_the_bits_of_their_expanded_weights(name, layout, in_turns, poisoned_memory):
    dtype = HALF if name in ("bnb_nested", "mxfp4") else torch.float32
    layer = packed_layer(name, dtype, layout, tokens=400 if GPU else 11)
    results, upstream = layer.run()
    assert all(result.any() for result in results)
    layer.expanded = True
    assert_same_bits(results, layer.run(upstream)[0])


def test_turns_of_experts_whose_tiles_are_in_groups(in_turns, pretend, poisoned_memory):
    layer = packed_layer("fp8", HALF, "plain", tokens=1200 if GPU else 11)
    pretend(gluon=False)
    results, upstream = layer.run()
    pretend(l2_bytes=0)
    assert_same_bits(results, layer.run(upstream)[0])


@pytest.fixture
def decoded_inside(monkeypatch, without_gluon):
    """Every product decodes its own weights, in tiles of `rows[0]` rows. Lists the kernels' launches."""
    rows, launches, launch = [16], [], few_rows.launch
    monkeypatch.setattr(plan, "few_rows_tile", lambda *args: rows[0] and Tile(rows[0], 64, 64, 4, 2))
    monkeypatch.setattr(few_rows, "launch", lambda *args, **options: (launches.append(1), launch(*args, **options)))
    return rows, launches


@pytest.mark.parametrize(("name", "layout"), [*LAYOUTS.items(), ("fp8", "gpt_oss"), ("bnb", "plain")])
def test_few_rows_decode_their_weights_inside_the_products(name, layout, decoded_inside, poisoned_memory):
    """Each expert has a full tile and a part of one. Without a GPU, no side is a whole number of tiles."""
    (rows, launches), layer = decoded_inside, packed_layer(name, HALF if GPU else torch.float32, layout, tokens=37)
    results, upstream = layer.run()
    assert len(launches) == 4
    rows[0] = None
    expected = layer.run(upstream)[0]
    if GPU:
        assert_same_bits(results, expected)
    for ours, theirs in zip(results, expected, strict=True):  # NumPy's sums depend on the shape of a tile
        assert ours.any() and (ours - theirs).float().norm() <= 1e-5 * theirs.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bnb", "bnb_nested", "nvfp4"])
def test_the_bits_do_not_depend_on_the_batch(name, in_turns, poisoned_memory):
    """The sizes take each way of reading packed weights: two heights of tile or the decoder, and expanding."""
    layer = packed_layer(name, torch.bfloat16, "plain", tokens=9000)
    ids, (x, scores, *factors) = layer.ids, layer.inputs
    layer.expanded = True
    whole, (upstream,) = layer.run()
    layer.expanded = False
    for tokens in (1, 90, 9000):
        layer.ids, layer.inputs = ids[:tokens], [x[:tokens], scores[:tokens], *factors]
        assert_same_bits(layer.run([upstream[:tokens]])[0][:3], [result[:tokens] for result in whole[:3]])


def test_experts_match_their_definition_and_save_no_expanded_weight():
    layer, saved = packed_layer("fp8", torch.float32, "plain"), []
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
    layer = packed_layer("int4", torch.float32, "plain")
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
