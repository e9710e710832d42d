import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.ops import NormStyle
from moepatch.ops.rms_norm import reference
from tests.kernels.harness import assert_matches, in_every_layout, new_site, randn
from tests.machine import DTYPES, GPU, HALF

STYLES = {
    "round_last": NormStyle(round_first=False),
    "zero_centered": NormStyle(round_first=False, zero_centered=True),
    "groups": NormStyle(round_first=False, zero_centered=True, group_size=24),
    "silu_gate": NormStyle(gate="silu"),
    "sigmoid_gate": NormStyle(gate="sigmoid"),
    "gate_in_fp32": NormStyle(round_first=False, gate="sigmoid"),
    "gate_first": NormStyle(gate="silu", gate_first=True),
    "gate_first_in_groups": NormStyle(group_size=24, gate="silu", gate_first=True),
}


def check(x, style=NormStyle(), weight_dtype=None):  # noqa: B008
    inputs = [x, 1 + randn(x.shape[-1], dtype=weight_dtype or x.dtype, scale=0.3)]
    inputs += [torch.randn_like(x)] if style.gate else []
    assert_matches(
        lambda site, x, weight, *gate: ops.rms_norm(site, x, weight, 1e-3, style, *gate),
        lambda x, weight, *gate: reference(x, weight, 1e-3, style, *gate),
        inputs,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(4, 4096, 2048), (4096, 32, 128)] if GPU else [(3, 11, 2048), (70, 4, 128)], ids=str)
def test_wide_and_narrow_rows(shape, dtype):
    check(randn(*shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(0, 64), (64,), (5, 3), (37, 75), (9, 2880), (3, 16384)], ids=str)
def test_other_shapes(shape):
    check(randn(*shape))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_styles(style, dtype):
    check(randn(2, 300, 96, dtype=dtype), STYLES[style])


@pytest.mark.parametrize("style", [NormStyle(), *map(STYLES.get, ["round_last", "silu_gate", "gate_first"])], ids=str)
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(HALF, torch.float32), (torch.float32, HALF)], ids=str)
def test_mixed_dtypes_promote_as_stock_does(dtype, weight_dtype, style):
    check(randn(37, 512, dtype=dtype), style, weight_dtype)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(37, 75), (3, 16384), (3, 28672), (2, 16391), (0, 28672)], ids=str)
def test_without_a_weight_rows_have_any_width(shape, dtype):
    assert_matches(
        lambda site, x: ops.rms_norm(site, x, None, 1e-3, STYLES["round_last"]),
        lambda x: reference(x, None, 1e-3, STYLES["round_last"]),
        [randn(shape[0], shape[1] + 16, dtype=dtype)[:, 16:]],
    )


def test_wider_rows_with_a_weight_are_declined():
    with pytest.raises(moepatch.FallbackError, match="wider than 16384"):
        ops.rms_norm(new_site(), randn(2, 16385), randn(16385), 1e-6, NormStyle())


def test_strided_inputs():
    check(randn(3, 7, 4, 128)[..., 64:])
    check(randn(3, 7, 4, 64).transpose(1, 2))
    check(randn(64, 9).T)


@pytest.mark.parametrize("first", range(5))
def test_input_gate_and_gradient_each_have_their_own_strides(first):
    (x, gate, grad), style = (in_every_layout() * 2)[first : first + 3], STYLES["silu_gate"]
    assert_matches(
        lambda site, x, weight, gate: ops.rms_norm(site, x, weight, 1e-3, style, gate),
        lambda x, weight, gate: reference(x, weight, 1e-3, style, gate),
        [x, randn(48), gate],
        upstream=[grad],
    )


def test_zero_and_huge_rows():
    x = randn(8, 64, dtype=HALF)
    x[0], x[1] = 0, 6e4
    check(x)


def test_a_frozen_weight_gets_no_gradient():
    x, weight = randn(37, 64).requires_grad_(), randn(64)
    ops.rms_norm(new_site(), x, weight, 1e-6, NormStyle()).square().sum().backward()
    expected = torch.autograd.grad(reference(x, weight, 1e-6, NormStyle()).square().sum(), x)[0]
    torch.testing.assert_close(x.grad, expected, rtol=1e-4, atol=1e-4)
    assert weight.grad is None
