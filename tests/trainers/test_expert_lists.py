"""On transformers 4 the kernels read each expert's weights, so whatever else its modules do must force a fallback."""

from types import MethodType

import pytest
import torch
import wrapt
from torch import nn

import moepatch
from tests.machine import DEVICE
from tests.trainers.harness import (
    BLOCK,
    GROUPS,
    STACKED,
    assert_fused,
    assert_same,
    step,
    tiny_model,
    unreached,
)

pytestmark = pytest.mark.elsewhere(STACKED, reason="transformers 5 has no lists of experts")


def subclass_every_expert(experts, monkeypatch):
    class Doubled(type(experts[0])):
        def forward(self, x):
            return 2 * super().forward(x)

    for expert in experts:
        expert.__class__ = Doubled


def wrap_the_class_forward(experts, monkeypatch):
    kind = type(experts[0])
    doubled = wrapt.FunctionWrapper(kind.forward, lambda wrapped, instance, args, kwargs: 2 * wrapped(*args, **kwargs))
    monkeypatch.setattr(kind, "forward", doubled)


def replace_an_instance_forward(experts, monkeypatch):
    linear = experts[-1].up_proj
    linear.forward = MethodType(lambda self, x: 2 * nn.Linear.forward(self, x), linear)


def hook_an_expert(experts, monkeypatch):
    experts[-1].register_forward_hook(lambda module, args, out: 2 * out)


def hook_a_linears_input(experts, monkeypatch):
    experts[-1].down_proj.register_forward_pre_hook(lambda module, args: 2 * args[0])


def hook_a_linears_backward(experts, monkeypatch):
    experts[-1].down_proj.register_full_backward_hook(lambda module, grad_in, grad_out: (2 * grad_in[0],))


def hook_an_activation(experts, monkeypatch):
    experts[-1].act_fn.register_forward_hook(lambda module, args, out: 2 * out)


def add_a_bias(experts, monkeypatch):
    experts[-1].down_proj.bias = nn.Parameter(torch.ones(64, device=DEVICE))


def parametrize_a_weight(experts, monkeypatch):
    nn.utils.parametrize.register_parametrization(experts[-1].gate_proj, "weight", nn.ReLU())


CHANGES = {
    subclass_every_expert: "is not one that moepatch knows",
    wrap_the_class_forward: "is not one that moepatch knows",
    replace_an_instance_forward: "a hook",
    hook_an_expert: "hooked",
    hook_a_linears_input: "a hook",
    hook_a_linears_backward: "a hook",
    hook_an_activation: "a hook",
    add_a_bias: "a bias",
    parametrize_a_weight: "ParametrizedLinear",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_expert_is_called(change, monkeypatch):
    model = tiny_model(num_hidden_layers=1, mlp_only_layers=[])
    block, plain = model.model.layers[0].mlp, step(model)
    others = GROUPS - {"experts", "router"}
    moepatch.apply(backend="triton", disable=others)
    assert not [name for name in unreached(model) if name.endswith("mlp")]
    change(block.experts, monkeypatch)
    with pytest.warns(moepatch.MoepatchWarning, match=CHANGES[change]):
        ours = step(model)
    assert_fused({"router"}, experts=CHANGES[change])
    assert CHANGES[change] in unreached(model)["model.layers.0.mlp"]
    moepatch.revert()
    stock = step(model)
    assert_same(ours, stock)
    assert not torch.allclose(stock["model.embed_tokens.weight"], plain["model.embed_tokens.weight"])


def test_a_subclass_that_keeps_the_forward_stays_fused():
    model = tiny_model()
    experts = model.get_submodule(BLOCK).experts
    renamed = type("Renamed", (type(experts[0]),), {})
    for expert in experts:
        expert.__class__ = renamed
    stock = step(model)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    assert_fused()
