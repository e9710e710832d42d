import pytest
import torch

from moepatch import ops
from moepatch.ops.swiglu import reference
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, assert_matches, new_site


@pytest.mark.parametrize("up_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype, up_dtype):
    assert_matches(ops.swiglu, reference, [randn(2, 37, 75, dtype=dtype, scale=3), randn(2, 37, 75, dtype=up_dtype)])


@pytest.mark.parametrize("shape", [(0, 48), (48,), (5, 1), (1,) * 8 + (5, 7)], ids=str)
def test_shapes(shape):
    assert_matches(ops.swiglu, reference, [randn(*shape), randn(*shape)])


def test_strided_inputs_and_a_broadcast_gradient():
    gate, up = randn(48, 9).T.requires_grad_(), randn(9, 96)[:, ::2].requires_grad_()
    results = ops.swiglu(new_site(), gate, up), reference(gate, up)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (gate, up)) for result in results))
