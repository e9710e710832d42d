"""What is not fused takes PEFT's own path, with stock's numbers and a reason. No adapter is ever dropped."""

import functools
import inspect
from types import MethodType

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import moepatch
from moepatch.hf import recognise
from moepatch.hf.lora import LISTED
from moepatch.hf.v4 import listed_lora
from tests.machine import DEVICE, GPU
from tests.trainers.harness import STACKED, assert_same, patches, step, unreached
from tests.trainers.lora import (
    BACKEND,
    BOTH,
    DENSE,
    adapted,
    apply,
    assert_adapters_fused,
    assert_left_to_peft,
    by_expert,
    config,
    counted,
    experts_of,
    logits,
    one_layer,
    peft,
    randomise,
)

layer = peft.tuners.lora.layer
lists_only = pytest.mark.elsewhere(STACKED, reason="transformers 5 has no lists of experts")


def stacked_model(**settings):
    """gpt-oss is stacked on every release."""
    return adapted(one_layer("qwen3_moe" if STACKED else "gpt_oss"), **settings)


def results(model):
    torch.manual_seed(2)
    return by_expert(model, step(model))


def with_two_adapters(base):
    settings = config(base)
    model = peft.get_peft_model(base, settings)
    try:
        model.add_adapter("second", settings)
    except ValueError:
        pytest.skip("this release of PEFT allows one adapter with target_parameters")
    model.base_model.set_adapter(["default", "second"])
    return randomise(model)


def edit_pefts_source(monkeypatch, line):
    """As a later release might. Only the text that moepatch checks differs."""
    source, read = inspect.getsource(layer), inspect.getsource
    assert line in source
    edited = source.replace(line, f"{line}; pass")
    monkeypatch.setattr(recognise.inspect, "getsource", lambda thing: edited if thing is layer else read(thing))


def lora_patch(name):
    return next(patch for patch in patches() if patch["group"] == "lora" and name in patch["target"])


# Stacked experts: PEFT merges, the experts stay fused, and strict does not object.


def test_several_active_adapters():
    model = with_two_adapters(one_layer("qwen3_moe" if STACKED else "gpt_oss"))
    stock = results(model)
    assert any("second" in name and "experts" in name for name in stock)
    apply()
    with pytest.warns(moepatch.MoepatchWarning, match="several adapters"):
        assert_same(results(model), stock)
    assert_left_to_peft("several adapters")
    assert counted("experts", "calls") == {BACKEND: 1}
    assert list(unreached(model).values()).count("several adapters are active") == 2
    moepatch.attach(model)


def test_an_unsupported_family_is_named_under_its_adapters():
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    apply()
    assert "not a supported family" in unreached(model)[""]


def override_a_method(model, monkeypatch):
    activate = layer.ParamWrapper._activate_lora
    monkeypatch.setattr(layer.ParamWrapper, "_activate_lora", lambda self, names: activate(self, [*names, *names]))


def set_a_forward_on_the_experts(model, monkeypatch):
    experts = experts_of(model).get_base_layer()
    experts.forward = MethodType(lambda self, *args, **kwargs: 2 * type(self).forward(self, *args, **kwargs), experts)


def subclass_the_experts(model, monkeypatch):
    experts = experts_of(model).get_base_layer()

    class Doubled(type(experts)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    experts.__class__ = Doubled


def filter_the_experts_keywords(model, monkeypatch):
    def hook(module, args, kwargs):
        return args, {key: value for key, value in kwargs.items() if isinstance(value, torch.Tensor)}

    experts_of(model).get_base_layer().register_forward_pre_hook(hook, with_kwargs=True)


def call_the_experts_from_a_hook(model, monkeypatch):
    experts_of(model).get_base_layer().register_forward_hook(
        lambda module, args, kwargs, out: out + module.forward(*args, **kwargs), with_kwargs=True
    )


def read_the_weights_in_a_hook(model, monkeypatch):
    experts_of(model).get_base_layer().register_forward_hook(lambda module, args, out: out * module.down_proj.norm())


def hook_the_inner_wrapper(model, monkeypatch):
    inner = experts_of(model).base_layer
    inner.register_forward_pre_hook(lambda _, args: (args[0] * inner.get_base_layer().down_proj.std(), *args[1:]))


def make_the_scales_tensors(model, monkeypatch):
    for module in experts_of(model).modules():
        if isinstance(module, layer.ParamWrapper):
            module.scaling["default"] = torch.tensor(0.7, device=DEVICE)


STACKED_CHANGES = {
    override_a_method: "_activate_lora has been overridden",
    set_a_forward_on_the_experts: "a forward on the instance",
    subclass_the_experts: "is not patched",
    filter_the_experts_keywords: "have a hook",
    call_the_experts_from_a_hook: "have a hook",
    read_the_weights_in_a_hook: "have a hook",
    hook_the_inner_wrapper: "have a hook",
}
if GPU:  # on the host, such a tensor is read as a number
    STACKED_CHANGES[make_the_scales_tensors] = "not a constant number"


@pytest.mark.parametrize("change", STACKED_CHANGES)
def test_a_change_around_stacked_experts(change, monkeypatch):
    model = stacked_model()
    apply()
    change(model, monkeypatch)
    with pytest.warns(moepatch.MoepatchWarning, match=STACKED_CHANGES[change]) as seen:
        ours = results(model)
    assert sum(warning.category is moepatch.MoepatchWarning for warning in seen) == 1
    reasons = counted("lora", "fallbacks")
    assert reasons and all(STACKED_CHANGES[change] in reason for reason in reasons)
    assert set(counted("experts", "calls")) == {BACKEND}
    moepatch.revert()
    assert_same(ours, results(model))


def test_a_forward_that_device_map_captured():
    """On transformers 4 the captured forward has no room for the keyword, until `attach` replaces it."""
    model = stacked_model()
    stock = results(model)
    add_hook_to_module(experts_of(model).get_base_layer(), AlignDevicesHook(DEVICE))
    apply()
    if not STACKED:
        with pytest.warns(moepatch.MoepatchWarning, match="captured before apply"):
            assert_same(results(model), stock)
        assert_left_to_peft("captured before apply()")
        moepatch.attach(model)
    assert_same(results(model), stock)
    assert counted("lora", "calls") == {BACKEND: 1}


def test_hooks_around_the_adapters_leave_them_fused():
    model = stacked_model()
    experts_of(model).register_forward_hook(lambda module, args, out: 2 * out)
    experts_of(model).register_forward_pre_hook(lambda module, args: (0.5 * args[0], *args[1:]))
    stock = results(model)
    apply(strict=True)
    assert_same(results(model), stock)
    assert_adapters_fused(1)


def test_adapters_on_a_bias_and_the_router_leave_those_on_the_matrices_fused():
    names = [f"experts.{name}" for name in (*BOTH, "gate_up_proj_bias", "down_proj_bias")]
    model = adapted(one_layer("gpt_oss"), target_parameters=[*names, "router.weight"])
    stock = results(model)
    apply(strict=True)
    assert_same(results(model), stock)
    assert counted("lora", "calls") == {BACKEND: 1}
    assert ["not a stack of expert matrices" in reason for reason in counted("lora", "fallbacks")] == [True] * 3


@pytest.mark.elsewhere(not STACKED, reason="transformers 4 has no experts backends")
def test_an_experts_backend_chosen_by_name_gets_the_merged_weights(monkeypatch):
    from transformers.integrations import moe

    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS, "mine", moe.batched_mm_experts_forward)
    model = stacked_model()
    model.config._experts_implementation_internal = "mine"
    stock = results(model)
    apply(strict=True)
    assert_same(results(model), stock)
    assert_left_to_peft("the experts did not run fused")


@pytest.mark.parametrize("line", ["return W + self.delta_weight", "self._remove_parametrizations()"])
def test_an_unknown_release_of_peft(line, monkeypatch):
    model = stacked_model()
    stock, forward = results(model), layer.ParamWrapper.forward
    edit_pefts_source(monkeypatch, f"    {line}")
    apply(strict=True)
    assert layer.ParamWrapper.forward is forward
    assert lora_patch("ParamWrapper")["state"] == "skipped"
    assert "not one that moepatch knows" in lora_patch("ParamWrapper")["reason"]
    with pytest.raises(moepatch.FallbackError, match="it is not patched"):
        results(model)
    apply(strict=False)
    with pytest.warns(moepatch.MoepatchWarning, match="merges the adapter"):
        assert_same(results(model), stock)
    assert counted("experts", "calls") == {BACKEND: 1}


def test_another_librarys_patch_of_peft_is_left_alone(monkeypatch):
    forward = layer.ParamWrapper.forward
    theirs = functools.wraps(forward)(lambda *args, **kwargs: 2 * forward(*args, **kwargs))
    monkeypatch.setattr(layer.ParamWrapper, "forward", theirs)
    model = stacked_model()
    stock = results(model)
    apply()
    assert __name__ in lora_patch("ParamWrapper")["reason"]
    with pytest.warns(moepatch.MoepatchWarning, match=__name__):
        assert_same(results(model), stock)


def test_a_mixed_batch_is_refused_as_peft_refuses_it():
    model = stacked_model().eval()
    apply(strict=True)
    with pytest.raises(ValueError, match="mixed"):
        logits(model, adapter_names=["default", "__base__"])


@pytest.mark.parametrize("group", ["lora", "experts"])
def test_a_group_turned_off(group):
    model = adapted()
    stock = results(model)
    apply(disable=[group], strict=True)
    assert_same(results(model), stock)
    assert {patch["state"] for patch in patches() if patch["group"] == "lora"} == {"skipped"}
    assert not counted("lora", "calls")
    assert bool(counted("experts", "calls")) == (STACKED and group == "lora")


# Lists of experts: PEFT's own path means a loop over the experts, which is slow enough to warn of.


def last_adapter(model):
    return experts_of(model)[-1].down_proj


def hook_an_adapter(model, monkeypatch):
    last_adapter(model).register_forward_hook(lambda module, args, out: 2 * out)


def hook_a_factor(model, monkeypatch):
    last_adapter(model).lora_B["default"].register_forward_hook(lambda module, args, out: 2 * out)


def hook_the_dropout(model, monkeypatch):
    last_adapter(model).lora_dropout["default"].register_forward_hook(lambda module, args, out: 2 * out)


def hook_the_base_layer(model, monkeypatch):
    last_adapter(model).base_layer.register_forward_hook(lambda module, args, out: 2 * out)


def subclass_an_adapter(model, monkeypatch):
    doubled = {"forward": lambda self, x: 2 * layer.Linear.forward(self, x)}
    last_adapter(model).__class__ = type("Doubled", (layer.Linear,), doubled)


def patch_pefts_linear(model, monkeypatch):
    forward = layer.Linear.forward
    monkeypatch.setattr(layer.Linear, "forward", lambda self, x: 2 * forward(self, x))


def nothing(model, monkeypatch):
    pass


LISTED_CASES = {
    "dora": (lambda: adapted(use_dora=True), nothing, "DoRA"),
    "dropout": (lambda: adapted(lora_dropout=0.5), nothing, "dropout"),
    "lora_bias": (lambda: adapted(lora_bias=True), nothing, "lora_bias"),
    "two_adapters": (lambda: with_two_adapters(one_layer()), nothing, "several adapters"),
    "hooked_adapter": (adapted, hook_an_adapter, "has a hook"),
    "hooked_factor": (adapted, hook_a_factor, "factor is wrapped or hooked"),
    "hooked_dropout": (adapted, hook_the_dropout, "dropout has a hook"),
    "hooked_base_layer": (adapted, hook_the_base_layer, "a bias or a hook"),
    "subclass": (adapted, subclass_an_adapter, "Doubled"),
    "patched_class": (adapted, patch_pefts_linear, "has already replaced it"),
}


@lists_only
@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
@pytest.mark.parametrize(("build", "change", "words"), LISTED_CASES.values(), ids=LISTED_CASES)
def test_listed_experts_are_called(build, change, words, monkeypatch):
    model = build()
    apply()
    change(model, monkeypatch)
    with pytest.warns(moepatch.MoepatchWarning, match=words):
        ours = results(model)
    assert_left_to_peft(words)
    assert words in unreached(model)["base_model.model.model.layers.0.mlp"]
    moepatch.revert()
    assert_same(ours, results(model))


class Tagged(torch.nn.Parameter):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.filterwarnings("ignore:.*Tagged:moepatch.MoepatchWarning")
def test_a_factor_that_is_a_tensor_subclass():
    model = adapted(parts=["down_proj"])
    stock = results(model)
    factor = (experts_of(model) if STACKED else last_adapter(model)).lora_A["default"]
    factor.weight = Tagged(factor.weight.detach())
    apply()
    assert_same(results(model), stock)
    assert_left_to_peft("Tagged")


@lists_only
def test_dropout_is_fused_in_evaluation():
    model = adapted(lora_dropout=0.5).eval()
    stock = logits(model)
    apply(strict=True)
    assert_same(logits(model), stock)
    assert_adapters_fused(1)


@lists_only
def test_a_mixed_batch_on_listed_experts_goes_to_peft():
    """PEFT matches the names to an expert's rows, so this needs one token per sequence and every expert chosen."""
    model = adapted(one_layer(num_experts=1, num_experts_per_tok=1)).eval()
    batch = {"input_ids": torch.tensor([[3], [4]], device=DEVICE), "adapter_names": ["default", "__base__"]}
    stock = {"logits": model(**batch).logits}
    apply()
    with pytest.warns(moepatch.MoepatchWarning, match="adapter_names"):
        assert_same({"logits": model(**batch).logits}, stock)
    assert_left_to_peft("adapter_names")


def test_an_unknown_release_of_peft_on_dense_linears(monkeypatch):
    model = adapted()
    edit_pefts_source(monkeypatch, "    torch_result_dtype = result.dtype")
    moepatch.apply(backend=BACKEND)
    assert [patch["state"] for patch in patches() if patch["target"] == DENSE] == ["skipped"]
    attention = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    assert not hasattr(attention.forward, "_moepatch_wrappers")


@lists_only
def test_an_unknown_release_of_peft_on_listed_experts(monkeypatch, request):
    model = adapted()
    stock = results(model)
    listed_lora._recognise.cache_clear()
    request.addfinalizer(listed_lora._recognise.cache_clear)
    edit_pefts_source(monkeypatch, "    torch_result_dtype = result.dtype")
    apply()
    assert [patch["state"] for patch in patches() if patch["target"].endswith(f"layer.{LISTED}")] == ["skipped"]
    with pytest.warns(moepatch.MoepatchWarning, match="not one that moepatch knows"):
        assert_same(results(model), stock)
