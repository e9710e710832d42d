import pytest
import torch

from moepatch import ops
from moepatch.ops import NormStyle
from moepatch.ops.rms_norm import reference
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, assert_matches, new_site, saved_by

STYLES = {
    "round_first": NormStyle(),
    "round_last": NormStyle(round_first=False),
    "zero_centered": NormStyle(round_first=False, zero_centered=True),
    "groups": NormStyle(round_first=False, zero_centered=True, group_size=24),
    "silu_gate": NormStyle(gate="silu"),
    "sigmoid_gate": NormStyle(gate="sigmoid"),
    "gate_in_fp32": NormStyle(round_first=False, gate="sigmoid"),
    "gate_first": NormStyle(gate="silu", gate_first=True),
    "gate_first_in_groups": NormStyle(group_size=24, gate="silu", gate_first=True),
}


def check(x, name="round_first", weight_dtype=None):
    style = STYLES[name]
    weight = (randn(x.shape[-1], scale=0.3) + (not style.zero_centered)).to(weight_dtype or x.dtype)
    assert_matches(
        lambda site, x, weight, *gate: ops.rms_norm(site, x, weight, 1e-2, style, *gate),
        lambda x, weight, *gate: reference(x, weight, 1e-2, style, *gate),
        [x, weight, torch.randn_like(x)] if style.gate else [x, weight],
    )


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_styles_and_dtypes(style, dtype, weight_dtype):
    check(randn(2, 40, 480, dtype=dtype), style, weight_dtype)


@pytest.mark.parametrize("shape", [(0, 48), (48,), (2, 0, 3, 48), (1,) * 8 + (5, 72)], ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_shapes_that_the_operator_does_not_take(style, shape):
    check(randn(*shape), style)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_without_a_weight(dtype):
    assert_matches(
        lambda site, x: ops.rms_norm(site, x, None, 1e-3, STYLES["round_last"]),
        lambda x: reference(x, None, 1e-3, STYLES["round_last"]),
        [randn(2, 40, 480, dtype=dtype)],
    )


def test_strided_inputs():
    check(randn(3, 7, 4, 128)[..., 64:])
    check(randn(3, 7, 4, 64).transpose(1, 2))
    check(randn(64, 9).T)


def test_a_broadcast_gradient_and_a_frozen_weight():
    x, weight = randn(37, 64).requires_grad_(), randn(64)
    results = ops.rms_norm(new_site(), x, weight, 1e-6, NormStyle()), reference(x, weight, 1e-6, NormStyle())
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


def test_the_usual_call_keeps_the_parameter_itself_and_one_copy_of_the_input():
    x, weight = (randn(*shape, dtype=torch.bfloat16).requires_grad_() for shape in [(2, 37, 64), (64,)])
    saved = saved_by(lambda: ops.rms_norm(new_site(), x, weight, 1e-6, NormStyle()))
    assert any(tensor is weight for tensor in saved)
    (copy,) = {tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()}
    assert copy != x.data_ptr()
