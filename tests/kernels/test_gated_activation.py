import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.ops.activation import FUNCTIONS, Activation
from moepatch.ops.gated_activation import reference
from tests.kernels.harness import assert_matches, in_every_layout, new_site, randn
from tests.machine import DTYPES, GPU, HALF

ACTIVATIONS = {
    **{function: Activation(function) for function in FUNCTIONS},
    "clamped": Activation(limit=1.25),
    "capped_last": Activation(limit=1.25, cap_last=True),
    "offset": Activation(limit=1.25, alpha=1.702, up_offset=1.0),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_shape(dtype):
    shape = (2, 2048 if GPU else 5, 6144)
    assert_matches(ops.gated_activation, reference, [randn(*shape, dtype=dtype, scale=3), randn(*shape, dtype=dtype)])


@pytest.mark.parametrize("shape", [(0, 48), (48,), (37, 75), (3, 2880)], ids=str)
def test_other_shapes(shape):
    assert_matches(ops.gated_activation, reference, [randn(*shape), randn(*shape)])


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, dtype):
    assert_matches(
        lambda site, gate, up: ops.gated_activation(site, gate, up, ACTIVATIONS[name]),
        lambda gate, up: reference(gate, up, ACTIVATIONS[name]),
        [randn(37, 75, dtype=dtype, scale=2), randn(37, 75, dtype=dtype)],
    )


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("limit", [1.0, 1.25, 7.0])
def test_values_at_the_limit_have_the_gradient_that_this_torch_gives(limit, dtype):
    gate, up = randn(37, 75, dtype=dtype), randn(37, 75, dtype=dtype)
    gate[::2], up[::3], up[1::3] = limit, limit, -limit
    activation = Activation(limit=limit)
    assert_matches(
        lambda site, gate, up: ops.gated_activation(site, gate, up, activation),
        lambda gate, up: reference(gate, up, activation),
        [gate, up],
    )


def test_a_negative_limit_is_declined():
    with pytest.raises(moepatch.FallbackError, match="limit is negative"):
        ops.gated_activation(new_site(), randn(3, 8), randn(3, 8), Activation(limit=-1.0))


def test_halves_of_one_tensor():
    assert_matches(ops.gated_activation, reference, list(randn(37, 96).chunk(2, 1)))


@pytest.mark.parametrize("first", range(5))
def test_gate_up_and_gradient_each_have_their_own_strides(first):
    gate, up, grad = (in_every_layout() * 2)[first : first + 3]
    assert_matches(ops.gated_activation, reference, [gate, up], upstream=[grad])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_saturated_gates():
    assert_matches(ops.gated_activation, reference, [randn(37, 48, scale=200), randn(37, 48)])
