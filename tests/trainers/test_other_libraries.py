"""Liger, and replaced MoE blocks: whoever owns a function, the numbers are right and `status` names the owner."""

import functools
import importlib
from types import MethodType

import pytest
import torch
import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe as modeling

import moepatch
from tests.machine import GPU
from tests.trainers.harness import (
    BLOCK,
    EXPERTS,
    GROUPS,
    STACKED,
    Recorder,
    assert_fused,
    assert_same,
    need,
    patches,
    step,
    tiny_model,
    tokens,
    training_arguments,
    unfused,
    unreached,
)

pytestmark = pytest.mark.elsewhere(not STACKED, reason="Liger and separate experts modules need transformers 5")

NAMES = {"rope": "apply_rotary_pos_emb", "rms_norm": "Qwen3MoeRMSNorm", "experts": "Qwen3MoeExperts"}
"""The global that Liger rebinds for each of our groups."""
LIGERS_HEAD = "liger_kernel.transformers.model.qwen3_moe has replaced its forward, and runs the head"
one_layer = functools.partial(tiny_model, num_hidden_layers=1, mlp_only_layers=[])


def bindings():
    return {name: getattr(modeling, name) for name in NAMES.values()}


def forwards():
    return [vars(kind)["forward"] for kind in (modeling.Qwen3MoeRMSNorm, modeling.Qwen3MoeExperts)]


class Liger:
    """Liger has no way back, so `undo` does what its users do: it puts the old names back."""

    def __init__(self, patch):
        self._patch, self._stock, self._forward = patch, bindings(), modeling.Qwen3MoeForCausalLM.forward

    def apply(self, groups, model=None):
        self._patch(rope="rope" in groups, rms_norm="rms_norm" in groups, swiglu="experts" in groups, model=model)

    def undo(self):
        vars(modeling).update(self._stock)
        modeling.Qwen3MoeForCausalLM.forward = self._forward


@pytest.fixture
def liger(monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    package = need("liger_kernel.transformers")
    if not GPU:
        # Liger's norm takes rsqrt from libdevice, which Triton's interpreter lacks.
        language = importlib.import_module("triton.language")
        monkeypatch.setattr(importlib.import_module("liger_kernel.ops.rms_norm"), "rsqrt", lambda x: language.rsqrt(x))
    liger = Liger(package.apply_liger_kernel_to_qwen3_moe)
    yield liger
    liger.undo()


def owned_by_liger(state):
    found = [patch for patch in patches() if "liger_kernel" in (patch["reason"] or "") and patch["group"] != "loss"]
    assert all(patch["state"] == state for patch in found), found
    return {patch["group"] for patch in found}


@pytest.mark.slow
@pytest.mark.parametrize("theirs", [{"experts"}, {"rms_norm", "rope"}], ids=["experts", "norm_and_rope"])
@pytest.mark.parametrize("level", ["class", "instance"])
@pytest.mark.parametrize("first", ["liger", "moepatch"])
def test_liger_shares_a_model(liger, first, level, theirs):
    model = one_layer()
    stock, weights = step(model), model.state_dict()
    if first == "moepatch":
        moepatch.apply(backend="triton")
    liger.apply(theirs, model if level == "instance" else None)
    if first == "liger":
        with pytest.warns(moepatch.MoepatchWarning, match="liger_kernel.* has already replaced it"):
            moepatch.apply(backend="triton")
    if level == "class":
        model = one_layer()
        model.load_state_dict(weights)
    assert_same(step(model), stock)
    assert_fused(GROUPS - {"mlp", "loss"} - theirs)
    assert owned_by_liger("skipped" if first == "liger" else "displaced") == theirs
    missed = unfused(model)
    assert missed.pop("") == LIGERS_HEAD
    ending = "experts" if "experts" in theirs else "norm"
    assert missed.keys() == {name for name, _ in model.named_modules() if name.endswith(ending)}
    assert all("liger_kernel" in reason for reason in missed.values()), missed

    names, methods = bindings(), {name: model.get_submodule(name).forward for name in missed}
    moepatch.revert()
    assert bindings() == names
    assert {name: model.get_submodule(name).forward for name in missed} == methods


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*liger_kernel:moepatch.MoepatchWarning")
@pytest.mark.parametrize("undone_first", ["liger", "moepatch"])
@pytest.mark.parametrize("first", ["liger", "moepatch"])
def test_undoing_both_leaves_stock_code(liger, first, undone_first):
    stock, names, methods = step(one_layer()), bindings(), forwards()
    apply = {"liger": lambda: liger.apply(NAMES), "moepatch": lambda: moepatch.apply(backend="triton")}
    undo = {"liger": liger.undo, "moepatch": moepatch.revert}
    apply.pop(first)()
    apply.popitem()[1]()
    undo.pop(undone_first)()
    if undone_first == "moepatch":
        assert all(thing.__module__.startswith("liger_kernel.") for thing in bindings().values())
    else:
        moepatch.apply()
        assert_same(step(one_layer()), stock)
        assert_fused(GROUPS - {"mlp"})
    undo.popitem()[1]()
    assert bindings() == names
    assert forwards() == methods
    ours = step(one_layer())
    assert all(torch.equal(ours[name], stock[name]) for name in stock if "embed" not in name)


@pytest.mark.slow
def test_trainers_use_liger_kernel(liger, tmp_path):
    """The Trainer applies Liger to the built model, after us. Its fused loss sits on top of our experts."""
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(shape=(2, 5)).cpu()]

    def train(**settings):
        recorder = Recorder()
        arguments = transformers.TrainingArguments(**training_arguments(tmp_path, max_steps=1, **settings))
        transformers.Trainer(one_layer(), arguments, train_dataset=data, callbacks=[recorder]).train()
        return recorder.steps

    stock = train()
    moepatch.apply(backend="triton")
    assert_same(train(use_liger_kernel=True, liger_kernel_config={"swiglu": False}), stock)
    assert_fused({"experts", "router"})
    assert owned_by_liger("displaced") == {"rms_norm", "rope"}


@pytest.mark.slow
def test_a_model_built_before_ligers_classes_stays_fused(liger):
    model = one_layer()
    stock = step(model)
    moepatch.apply(backend="triton")
    liger.apply({"experts", "rms_norm"})
    assert owned_by_liger("displaced") == {"experts", "rms_norm"}
    assert unreached(model) == {"": LIGERS_HEAD}
    assert_same(step(model), stock)
    assert_fused(GROUPS - {"mlp", "loss"})


@pytest.mark.slow
def test_ligers_forward_under_a_device_map_hook_is_credited_to_liger(liger):
    hooks = need("accelerate.hooks")
    model = one_layer()
    moepatch.apply(backend="triton")
    liger.apply({"rms_norm"}, model)
    hooks.add_hook_to_module(model.model.norm, hooks.AlignDevicesHook())
    theirs = model.model.norm._old_forward
    with pytest.warns(moepatch.MoepatchWarning, match="liger_kernel"):
        moepatch.attach(model)
    assert unreached(model)["model.norm"].startswith("liger_kernel")
    assert model.model.norm._old_forward is theirs


@pytest.mark.slow
@pytest.mark.parametrize("order", ["liger_first", "liger_last", "on_the_instance"])
def test_the_loss_group_leaves_the_head_to_liger(liger, order):
    model = one_layer()
    stock = step(model)
    if order == "liger_first":
        liger.apply(())
    moepatch.apply(disable="all", enable="loss", backend="triton", strict=True)
    if order != "liger_first":
        liger.apply((), model if order == "on_the_instance" else None)
    assert_same(step(model), stock)
    assert_fused(())
    assert unreached(model)[""] == LIGERS_HEAD
    assert not moepatch.status().to_dict()["problems"]
    moepatch.revert()
    assert model.forward.__func__.__module__.startswith("liger_kernel.")


def dense_block(block, hidden):
    """A block as a kernel library writes it: it reads the experts' weights and never calls their module."""
    x = hidden.flatten(0, 1)
    _, scores, ids = block.gate(x)
    gate, up = torch.einsum("th,tkih->tki", x, block.experts.gate_up_proj[ids]).chunk(2, -1)
    activated = torch.nn.functional.silu(gate) * up * scores[..., None]
    return torch.einsum("tki,tkhi->th", activated, block.experts.down_proj[ids]).view_as(hidden)


@pytest.mark.parametrize("level", ["class", "instance", "swapped_class"])
def test_status_flags_experts_under_a_replaced_block(monkeypatch, level):
    model = tiny_model()
    stock, block = step(model), model.get_submodule(BLOCK)
    moepatch.apply(backend="triton")
    assert not unreached(model)
    if level == "class":
        monkeypatch.setattr(type(block), "forward", dense_block)
    elif level == "instance":
        block.forward = MethodType(dense_block, block)
    else:
        block.__class__ = type("DenseBlock", (torch.nn.Module,), {"forward": dense_block})
    assert unreached(model) == {EXPERTS: f"{__name__} has replaced the forward of its block, and may bypass it"}
    assert_same(step(model), stock)
    assert_fused(GROUPS - {"experts"})


def test_wrappers_that_call_the_block_are_not_flagged():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = tiny_model()
    stock, block = step(model), model.get_submodule(BLOCK)
    inner = block.forward
    block.forward = lambda hidden: inner(hidden)
    block.experts = checkpoint_wrapper(block.experts)
    moepatch.apply(backend="triton")
    assert not unreached(model)
    assert_same({name.replace("._checkpoint_wrapped_module", ""): grad for name, grad in step(model).items()}, stock)
    assert_fused()
