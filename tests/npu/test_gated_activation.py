import pytest
import torch

from moepatch import ops
from moepatch.ops.activation import Activation
from moepatch.ops.gated_activation import reference
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, assert_matches, new_site


@pytest.mark.parametrize("up_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype, up_dtype):
    assert_matches(
        ops.gated_activation, reference, [randn(2, 37, 75, dtype=dtype, scale=3), randn(2, 37, 75, dtype=up_dtype)]
    )


@pytest.mark.parametrize("shape", [(0, 48), (48,), (5, 1), (1,) * 8 + (5, 7)], ids=str)
def test_shapes(shape):
    assert_matches(ops.gated_activation, reference, [randn(*shape), randn(*shape)])


@pytest.mark.parametrize("activation", [Activation("gelu_tanh"), Activation(limit=7.0)], ids=["gelu", "clamped"])
def test_other_activations_are_declined_without_a_warning(activation):
    site = new_site()
    assert ops.gated_activation(site, randn(5, 8), randn(5, 8), activation) is None
    assert (site.calls, list(site.fallbacks)) == ({}, ["the npu backend fuses only SwiGLU without a clamp"])


def test_strided_inputs_and_a_broadcast_gradient():
    gate, up = randn(48, 9).T.requires_grad_(), randn(9, 96)[:, ::2].requires_grad_()
    results = ops.gated_activation(new_site(), gate, up), reference(gate, up)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (gate, up)) for result in results))
