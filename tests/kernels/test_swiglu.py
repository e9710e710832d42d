import pytest

from moepatch import ops
from moepatch.ops.swiglu import reference
from tests.kernels.harness import assert_matches, in_every_layout, randn
from tests.machine import DTYPES, GPU


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_shape(dtype):
    shape = (2, 2048 if GPU else 5, 6144)
    assert_matches(ops.swiglu, reference, [randn(*shape, dtype=dtype, scale=3), randn(*shape, dtype=dtype)])


@pytest.mark.parametrize("shape", [(0, 48), (48,), (37, 75), (3, 2880)], ids=str)
def test_other_shapes(shape):
    assert_matches(ops.swiglu, reference, [randn(*shape), randn(*shape)])


def test_halves_of_one_tensor():
    assert_matches(ops.swiglu, reference, list(randn(37, 96).chunk(2, 1)))


@pytest.mark.parametrize("first", range(5))
def test_gate_up_and_gradient_each_have_their_own_strides(first):
    gate, up, grad = (in_every_layout() * 2)[first : first + 3]
    assert_matches(ops.swiglu, reference, [gate, up], upstream=[grad])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_saturated_gates():
    assert_matches(ops.swiglu, reference, [randn(37, 48, scale=200), randn(37, 48)])
