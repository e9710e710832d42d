import itertools

import pytest
import torch

from moepatch import ops
from moepatch.ops.linears import reference
from tests.kernels.harness import assert_matches, assert_same_bits, new_site, randn
from tests.machine import DTYPES, GPU, HALF

TOKENS, INPUTS = (2048, 2048) if GPU else (70, 96)
KINDS = {
    "qkv": ["weight rank8", "weight rank8", "weight rank8"],
    "mixed": ["weight bias rank3", "weight bias", "weight", "weight rank16"],
    "no_adapter": ["weight", "weight bias"],
    "adapter_alone": ["rank5"],
    "high_ranks": ["weight rank80", "bias weight rank33"],
}


class Layers:
    """Random Linears. The inputs are x, and then each layer's weight, bias and factors, as far as it has them."""

    def __init__(self, kinds, dtype=torch.float32, factor_dtype=None, leading=(2, TOKENS)):
        self.kinds, self.inputs = kinds, [randn(*leading, INPUTS, dtype=dtype)]
        for index, kind in enumerate(kinds):
            outputs, rank = INPUTS + 8 * index, int(kind.partition("rank")[2] or 0)
            self.inputs += [randn(outputs, INPUTS, dtype=dtype, scale=INPUTS**-0.5)] if "weight" in kind else []
            self.inputs += [randn(outputs, dtype=dtype)] if "bias" in kind else []
            for shape in [(rank, INPUTS), (outputs, rank)] if rank else []:
                self.inputs.append(randn(*shape, dtype=factor_dtype or dtype, scale=shape[1] ** -0.5))

    def arguments(self, x, *rest):
        rest, layers = iter(rest), []
        for index, kind in enumerate(self.kinds):
            weight, bias = (next(rest) if word in kind else None for word in ("weight", "bias"))
            lora = ops.Factors(next(rest), next(rest), 0.7 + index) if "rank" in kind else None
            layers.append(ops.Linear(weight, bias, lora))
        return x, tuple(layers)

    def op(self, site, *inputs):
        return ops.linears(site, *self.arguments(*inputs))

    def reference(self, *inputs):
        return reference(*self.arguments(*inputs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kinds", KINDS)
def test_results_and_gradients(kinds, dtype, poisoned_memory):
    layers = Layers(KINDS[kinds], dtype, torch.float32)
    assert_matches(layers.op, layers.reference, layers.inputs)


def test_autocast():
    layers = Layers(KINDS["mixed"])
    assert_matches(layers.op, layers.reference, layers.inputs, autocast=HALF)


@pytest.mark.parametrize("leading", [(), (0,), (3, 0, 2), (1,)], ids=str)
def test_other_shapes(leading, poisoned_memory):
    layers = Layers(KINDS["mixed"], leading=leading)
    assert_matches(layers.op, layers.reference, layers.inputs)


@pytest.mark.parametrize("twice", [False, True], ids=["kernels", "create_graph"])
def test_any_inputs_may_be_frozen(twice):
    layers, site = Layers(["weight bias rank3", "weight"], leading=(5,)), new_site()
    site.optional = True

    def gradients(function, trained):
        leaves = [tensor.clone().requires_grad_(wanted) for tensor, wanted in zip(layers.inputs, trained, strict=True)]
        results = function(*leaves)
        chosen = [leaf for leaf in leaves if leaf.requires_grad]
        grads = torch.autograd.grad(sum(y.sin().sum() for y in results), chosen, create_graph=twice)
        if twice:
            grads += torch.autograd.grad(sum(grad.square().sum() for grad in grads), chosen)
        return [y.requires_grad for y in results], grads

    for trained in list(itertools.product([False, True], repeat=len(layers.inputs)))[1:]:
        ours, stock = gradients(lambda *leaves: layers.op(site, *leaves), trained), gradients(layers.reference, trained)
        assert ours[0] == stock[0], trained
        for got, want in zip(ours[1], stock[1], strict=True):
            assert (got - want).norm() <= 1e-4 * want.norm(), trained
    assert site.calls == {"triton": 63} and bool(site.fallbacks) == twice


def test_training_gives_the_bits_of_inference_and_results_may_be_overwritten():
    layers = Layers(KINDS["mixed"], HALF, torch.float32)
    leaves = [tensor.clone().requires_grad_() for tensor in layers.inputs]
    results = layers.op(new_site(), *leaves)
    assert_same_bits(results, layers.op(new_site(), *layers.inputs))
    results[0].mul_(0).sum().backward()
    assert not leaves[0].grad.any()
