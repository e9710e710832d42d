"""A module's settings may be numpy values, tensors or parameters. Constants are fused; the others are not lost."""

import numpy
import pytest
import torch
from torch import nn

import moepatch
from tests.machine import DEVICE
from tests.models.checks import assert_same
from tests.stock.harness import assert_as_stock, block, model, module_step, randn
from tests.trainers.harness import STACKED

CONSTANTS = {"numpy": numpy.float32, "tensor": torch.tensor}
OTHERS = {
    "parameter": lambda value: nn.Parameter(torch.tensor(value, device=DEVICE)),
    "shaped": lambda value: torch.full((1,), value, device=DEVICE),
}
FORMS = {**CONSTANTS, **OTHERS}


@pytest.mark.parametrize("form", FORMS)
def test_epsilon(form):
    def program():
        norm = model().model.norm
        del norm.variance_epsilon
        norm.variance_epsilon = FORMS[form](0.5)
        return module_step(norm)

    fused = {"rms_norm"} if form in CONSTANTS else set()
    assert_as_stock(program, fused=fused, warned={"rms_norm"} - fused, words="epsilon is not a constant")


@pytest.mark.parametrize("form", FORMS)
def test_the_clamped_activation(form):
    def program():
        moe = block("gpt_oss")
        del moe.experts.alpha, moe.experts.limit
        moe.experts.alpha, moe.experts.limit = FORMS[form](1.5), 0.5 if form == "tensor" else FORMS[form](0.5)
        return module_step(moe)

    fused = {"experts"} if form in CONSTANTS or STACKED else set()  # there its `_apply_gate` runs between the products
    assert_as_stock(program, fused={"router"} | fused, warned={"experts"} - fused, words="alpha or limit")


@pytest.mark.parametrize("form", [numpy.int64, numpy.int32, torch.tensor])
def test_top_k(form):
    def program():
        moe = block()
        owner = moe.gate if STACKED else moe
        owner.top_k, owner.norm_topk_prob = form(3), form(1)
        return module_step(moe)

    assert_as_stock(program, fused={"experts", "router"})


def test_an_adapters_scale():
    from tests.trainers.lora import adapted

    def program():
        moe = adapted(model()).get_submodule("base_model.model.model.layers.0.mlp")
        for module in moe.modules():
            if hasattr(module, "scaling"):
                module.scaling["default"] = numpy.float32(0.75)
        return module_step(moe)

    assert_as_stock(program, fused={"experts", "router", "lora"})


@pytest.mark.parametrize("form", FORMS)
def test_the_temperature_and_ignore_index_of_linear_log_probs(form):
    labels = torch.tensor([3, 5, 0, 8], device=DEVICE)

    def run(function):
        x, weight, temperature = randn(4, 16).requires_grad_(), randn(9, 16, seed=1), FORMS[form](0.5)
        out = function(x, weight, temperature)
        out.sum().backward()
        return {"out": out.detach(), "x": x.grad, **({"t": temperature.grad} if form == "parameter" else {})}

    def ours(x, weight, temperature):
        ignored = numpy.int64(5) if form == "numpy" else torch.tensor(5, device=DEVICE)
        return moepatch.linear_log_probs(x, weight, labels, temperature=temperature, ignore_index=ignored).log_probs

    moepatch.apply(backend="triton")
    assert_same(run(ours), run(lambda x, w, t: (x @ w.T / t).log_softmax(1)[range(4), labels] * (labels != 5)))


@pytest.mark.parametrize("form", CONSTANTS)
def test_a_constant_temperature_is_checked_in_any_form(form):
    labels = torch.tensor([3, 5], device=DEVICE)
    with pytest.raises(moepatch.OptionError, match="temperature must be a number above 0"):
        moepatch.linear_log_probs(randn(2, 16), randn(9, 16), labels, temperature=CONSTANTS[form](0.0))
