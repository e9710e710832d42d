"""The two kernels of the `layer` group: the residual sum with its norm, and the heads' norms with RoPE."""

import itertools

import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.ops import HeadsSpec, NormStyle, RopeStyle
from moepatch.ops.norm_rope import reference as norm_rope
from moepatch.ops.residual_norm import reference as residual_norm
from tests.kernels.harness import assert_matches, in_every_layout, new_site, randn
from tests.kernels.test_rope import heads
from tests.machine import DTYPES, GPU, HALF

ZERO_CENTERED = NormStyle(round_first=False, zero_centered=True)
SPEC = HeadsSpec(1e-3, NormStyle(), RopeStyle())


def weight_for(x, dtype=None):
    return 1 + randn(x.shape[-1], dtype=dtype or x.dtype, scale=0.3)


def check_sum(x, addend, style=SPEC.norm, weight_dtype=None, **options):
    assert_matches(
        lambda site, x, weight, addend=None: ops.residual_norm(site, x, addend, weight, 1e-3, style),
        lambda x, weight, addend=None: residual_norm(x, addend, weight, 1e-3, style),
        [x, weight_for(x, weight_dtype), *([] if addend is None else [addend])],
        **options,
    )


def check_heads(q, k, table_shape, spec=SPEC, table_dtype=None, weight_dtype=None):
    # Unlike real tables these differ between their halves, so a kernel that reads only one half fails.
    cos, sin = (randn(*table_shape, dtype=table_dtype or q.dtype) for _ in range(2))
    return assert_matches(
        lambda site, *tensors: ops.norm_rope(site, *tensors, cos, sin, spec),
        lambda *tensors: norm_rope(*tensors, cos, sin, spec),
        [q, k, weight_for(q, weight_dtype), weight_for(k, weight_dtype)],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("adds", [False, True])
def test_the_sum_at_a_real_width(adds, dtype):
    x = randn(3, 4096 if GPU else 11, 2048, dtype=dtype)
    check_sum(x, torch.randn_like(x) if adds else None)


@pytest.mark.parametrize("shape", [(0, 64), (64,), (37, 75), (9, 2880), (3, 8192)], ids=str)
def test_the_sum_in_other_shapes(shape):
    check_sum(randn(*shape), randn(*shape), ZERO_CENTERED)


@pytest.mark.parametrize(("dtype", "addend", "weight"), [(torch.float32, HALF, torch.float32), (HALF, HALF, None)])
def test_the_sum_in_the_dtypes_of_autocast(dtype, addend, weight):
    check_sum(randn(37, 512, dtype=dtype), randn(37, 512, dtype=addend), weight_dtype=weight or torch.float32)


def test_the_sum_and_its_gradients_in_every_layout():
    tensors = in_every_layout()
    for x, addend in zip(tensors, tensors[::-1], strict=True):
        check_sum(x, addend, upstream=[addend, x])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("table_batch", [1, 2])
def test_heads_of_a_real_shape(table_batch, dtype):
    length = 4096 if GPU else 5
    q, k = heads(2, 32, length, 128, dtype), heads(2, 4, length, 128, dtype)
    q_out, k_out, *_ = check_heads(q, k, (table_batch, length, 128))
    assert (q_out.stride(), k_out.stride()) == (q.stride(), k.stride())


@pytest.mark.parametrize("length", [0, 1, 37])
def test_heads_that_nothing_divides(length):
    check_heads(heads(3, 5, length, 72), heads(3, 3, length, 72), (3, length, 72))


def test_partly_rotated_heads_that_lie_beside_their_gates():
    """As in Qwen3-Next."""
    q = heads(2, 100, 5, 128)[..., :64]
    check_heads(q, heads(2, 1, 5, 64), (1, 5, 24), SPEC._replace(norm=ZERO_CENTERED))


@pytest.mark.parametrize("keep_dtype", [False, True])
@pytest.mark.parametrize("wider", ["table_dtype", "weight_dtype"])
def test_heads_promote_as_stock_does(wider, keep_dtype):
    q, k = heads(2, 4, 9, 64, HALF), heads(2, 2, 9, 64, HALF)
    check_heads(q, k, (1, 9, 64), SPEC._replace(rope=RopeStyle(keep_dtype=keep_dtype)), **{wider: torch.float32})


def _calls():
    tables = randn(2, 1, 3, 16).unbind()
    return {
        "sum": (
            [randn(5, 16), randn(5, 16), randn(16)],
            lambda site, *tensors: ops.residual_norm(site, *tensors, 1e-3, SPEC.norm),
        ),
        "heads": (
            [heads(1, 2, 3, 16), heads(1, 1, 3, 16), randn(16), randn(16)],
            lambda site, *tensors: ops.norm_rope(site, *tensors, *tables, SPEC),
        ),
    }


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("name", ["sum", "heads"])
def test_any_inputs_may_be_frozen_and_either_result_unused(name, second_order):
    inputs, op = _calls()[name]

    def run(backend, trained, used):
        leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(inputs, trained, strict=True)]
        site, wanted = new_site(backend), [leaf for leaf in leaves if leaf.requires_grad]
        site.strict = False
        site.optional = True  # a second derivative runs in plain PyTorch
        results = op(site, *leaves)
        assert site.calls == {backend: 1}
        loss = sum(results[index].sin().sum() for index in used) + sum(leaf.sum() ** 2 for leaf in wanted)
        if second_order and wanted:
            loss = sum(grad.square().sum() for grad in torch.autograd.grad(loss, wanted, create_graph=True))
        return [result.requires_grad for result in results], torch.autograd.grad(loss, wanted) if wanted else ()

    for index, trained in enumerate(itertools.product([False, True], repeat=len(inputs))):
        for used in [(0, 1), (index % 2,)]:
            (flags, grads), (stock_flags, stock) = run("triton", trained, used), run("reference", trained, used)
            assert flags == stock_flags
            assert all((got - want).norm() <= 1e-4 * want.norm() for got, want in zip(grads, stock, strict=True))


def test_wider_rows_are_declined():
    with pytest.raises(moepatch.FallbackError, match="wider than 8192"):
        ops.residual_norm(new_site(), randn(2, 8193), None, randn(8193), 1e-6, NormStyle())
