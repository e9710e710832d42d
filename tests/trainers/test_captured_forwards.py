"""Hosts that keep a module's `forward` on the instance, from before `apply()` or after."""

import pytest
import torch
import transformers

import moepatch
from tests.machine import DEVICE, GPU
from tests.trainers.harness import (
    BLOCK,
    GROUPS,
    RELEASE,
    STACKED,
    assert_fused,
    assert_same,
    calls,
    need,
    step,
    tiny_model,
    unreached,
)

hooks = need("accelerate.hooks")

MAIN = 0 if GPU else "cpu"
OFFLOADS = ["disk", pytest.param("cpu", marks=pytest.mark.gpu)]
# On transformers 4 the offloaded experts fall back, and each test asserts the reason.
pytestmark = pytest.mark.filterwarnings("ignore:.*offloaded:moepatch.MoepatchWarning")


def load(folder, offloaded, place):
    if not (folder / "config.json").exists():
        tiny_model().save_pretrained(folder)
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    device_map = {name: place if name == offloaded else MAIN for name in names}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=device_map, offload_folder=folder / "offload"
    )
    assert all(parameter.is_meta for parameter in model.get_submodule(offloaded).parameters())
    return model.train()


def wrappers(model):
    state = {name: vars(module) for name, module in model.named_modules() if "_hf_hook" in vars(module)}
    return {name: (attributes["_hf_hook"], attributes["forward"]) for name, attributes in state.items()}


def inner_forwards(model):
    return {name: model.get_submodule(name)._old_forward for name in wrappers(model)}


def assert_fused_with_offloaded_experts(**fallbacks):
    fallbacks |= {} if STACKED else {"experts": "offloaded"}
    assert_fused(GROUPS - set(fallbacks), layer="offloaded", **fallbacks)


@pytest.mark.parametrize("place", OFFLOADS)
@pytest.mark.parametrize("attach", [False, True])
def test_a_model_offloaded_before_apply(tmp_path, place, attach):
    model = load(tmp_path, "model.layers.1", place)
    stock, outer, inner = step(model), wrappers(model), inner_forwards(model)
    moepatch.apply(backend="triton")
    if attach:
        moepatch.attach(model)
        assert inner_forwards(model) != inner
    with moepatch.patched(disable="all"):  # which takes the attachments off, but only for the block
        assert inner_forwards(model) == inner
    assert set(unreached(model)) == (set() if STACKED else {BLOCK})
    assert_same(step(model), stock)
    assert_fused_with_offloaded_experts()
    assert calls()["rms_norm"] == 9
    assert wrappers(model) == outer
    assert all(parameter.is_meta for parameter in model.model.layers[1].parameters())
    moepatch.revert()
    assert wrappers(model) == outer
    assert inner_forwards(model) == inner


@pytest.mark.parametrize("place", OFFLOADS)
def test_a_model_offloaded_after_apply(tmp_path, place):
    stock = step(load(tmp_path, "model.layers.1", place))
    moepatch.apply(backend="triton")
    model = load(tmp_path, "model.layers.1", place)
    assert_same(step(model), stock)
    assert_fused_with_offloaded_experts()
    assert calls()["rms_norm"] == 9
    moepatch.apply(disable="all")
    before = calls()
    assert_same(step(model), stock)
    assert calls() == before


def test_cpu_offload_of_the_whole_model():
    from accelerate import cpu_offload

    def run(model):
        embedded = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()
        logits = model(inputs_embeds=embedded).logits
        logits.square().sum().backward()
        return {"logits": logits.detach(), "input gradient": embedded.grad}

    stock, model = run(tiny_model()), cpu_offload(tiny_model().cpu(), DEVICE)
    moepatch.apply(backend="triton")
    assert_same(run(model), stock)
    assert_fused_with_offloaded_experts(loss="without labels")


@pytest.mark.parametrize("removed", [False, True], ids=["hooked", "hooks_removed"])
def test_experts_that_stay_on_their_device_run_fused(tmp_path, removed):
    """`device_map` hooks every module of a layer, offloaded or not; so does a split over several GPUs."""
    model = load(tmp_path, "model.layers.0", "disk")
    if not hasattr(model.get_submodule(BLOCK), "_hf_hook"):
        hooks.attach_execution_device_hook(model.model.layers[1], MAIN)
    if removed:
        hooks.remove_hook_from_module(model.model.layers[1], recurse=True)
    stock = step(model)
    moepatch.apply(backend="triton")
    assert not unreached(model)
    assert_same(step(model), stock)
    assert_fused(layer="offloaded")  # the first layer is


def test_a_model_that_recorded_router_logits_before_apply():
    model = tiny_model(router_aux_loss_coef=0.1)
    stock = step(model, output_router_logits=True)
    left = {name: vars(module)["forward"] for name, module in model.named_modules() if "forward" in vars(module)}
    assert bool(left) == ((4, 54) <= RELEASE < (5, 2))
    moepatch.apply(backend="triton")
    assert not unreached(model)
    assert_same(step(model, output_router_logits=True), stock)
    assert_fused()
    assert not unreached(model)
    moepatch.revert()
    assert {name: model.get_submodule(name).forward for name in left} == left


def test_a_model_that_recorded_router_logits_follows_revert_and_a_second_apply():
    stock = step(tiny_model(), output_router_logits=True)
    model = tiny_model()
    with moepatch.patched(backend="triton"):
        model(input_ids=torch.tensor([[2]], device=DEVICE), output_router_logits=True)
    assert_same(step(model, output_router_logits=True), stock)
    moepatch.apply(backend="triton")
    assert not calls()
    assert not unreached(model)
    assert_same(step(model, output_router_logits=True), stock)
    assert_fused()
