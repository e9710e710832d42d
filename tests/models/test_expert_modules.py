"""What else may be true of a model's experts: idle, hooked, adapted, quantised, or on a backend the user named."""

import copy
import importlib
import io
import os
import pickle

import pytest
import torch
import transformers
from torch import nn

import moepatch
from tests.machine import DEVICE, succeed
from tests.models.checks import assert_same, calls, train_step
from tests.models.zoo import CHOICES, EXPERTS, HIDDEN, SPECIMENS, cases, having, moe_block, only, release, text_batch

MOE = having("experts")
LISTED = [name for name in MOE if name not in ("qwen3_vl_moe", "gpt_oss")]
lists = only("<5", "later releases have no lists of experts")


def reasons(model, inside):
    return [row["reason"] for row in moepatch.status(model).to_dict()["unreached"] if inside in row["module"]]


@pytest.mark.parametrize("name", cases(MOE))
def test_an_idle_expert_gets_a_zero_gradient_in_a_distributed_job(name, monkeypatch):
    """One token leaves most experts idle. DDP would wait for ever for a gradient that stayed `None`."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    block = moe_block(SPECIMENS[name].build())
    moepatch.apply(backend="triton", strict=True)
    out = block(torch.randn(1, 1, HIDDEN, device=DEVICE))
    (out[0] if isinstance(out, tuple) else out).square().sum().backward()
    assert calls("experts") == 1
    if isinstance(block.experts, nn.ModuleList):
        gradients = [[p.grad for p in expert.parameters()] for expert in block.experts]
    else:
        gradients = list(zip(*[p.grad for p in block.experts.parameters()], strict=True))
    busy = [sorted({bool(gradient.any()) for gradient in expert}) for expert in gradients]
    assert sorted(busy) == [[False]] * (EXPERTS - CHOICES) + [[True]] * CHOICES


@lists
@pytest.mark.parametrize("change", ["hook", "adapter"])
@pytest.mark.parametrize("name", cases(LISTED))
def test_a_change_to_one_linear_of_one_expert_is_never_bypassed(name, change):
    specimen = SPECIMENS[name]
    # Without groups: transformers 4 gives all masked experts the same score, and three choices would reach that tie.
    model = specimen.build(num_experts_per_tok=3, n_group=1)
    batch = specimen.batch(model)
    unchanged = train_step(model, batch)
    expert = moe_block(model).experts[1]
    key, linear = next(expert.named_children())
    if change == "hook":
        linear.register_forward_hook(lambda module, args, output: 2 * output)
    else:
        setattr(expert, key, nn.Sequential(linear, nn.Linear(linear.out_features, linear.out_features).to(DEVICE)))
    stock = train_step(model, batch)
    assert not torch.equal(stock["logits"], unchanged["logits"])
    moepatch.apply(backend="reference")
    with pytest.warns(moepatch.MoepatchWarning, match=change):
        assert_same(train_step(model, batch), stock)
    assert any(change in reason for reason in reasons(model, ""))


@only(">=5", "earlier releases have no experts backends")
@pytest.mark.parametrize("name", cases(["qwen3_vl_moe", "gpt_oss", "deepseek_v3"]))
def test_a_named_backend_is_respected(name, monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    monkeypatch.setitem(ExpertsInterface._global_mapping, "mine", lambda module, x, ids, scores: x * scores[:, :1])
    specimen = SPECIMENS[name]
    model = specimen.build()
    moe_block(model).experts.config._experts_implementation_internal = "mine"
    batch = specimen.batch(model)
    stock = train_step(model, batch)
    moepatch.apply(backend="reference", strict=True)
    assert_same(train_step(model, batch), stock)
    assert calls("experts") == 0
    assert set(reasons(model, ".experts")) == {"the model's config asks for experts_implementation=mine"}


@only(">=5", "earlier releases have no experts backends")
@pytest.mark.parametrize("backend", ["default", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", cases(["qwen3_moe", "gpt_oss"]))
def test_transformers_own_backends_are_replaced(name, backend):
    eager = SPECIMENS[name].build()
    stock = train_step(eager, text_batch())
    model = SPECIMENS[name].make({}).to(DEVICE).train()
    model.load_state_dict(eager.state_dict())
    if backend != "default":
        model.config._experts_implementation_internal = backend
    moepatch.apply(backend="reference", strict=True)
    assert_same(train_step(model, text_batch()), stock)
    assert calls("experts") == SPECIMENS[name].calls["experts"]


@only(">=4.55", "the first release with gpt-oss")
def test_mxfp4_experts_are_left_alone_and_reported_with_their_dtype():
    quantised = importlib.import_module("transformers.integrations.mxfp4").Mxfp4GptOssExperts
    model = SPECIMENS["gpt_oss"].build(intermediate_size=32)
    model.model.layers[0].mlp.experts = quantised(model.config)
    moepatch.apply(backend="triton", strict=True)
    with pytest.raises(moepatch.FallbackError, match="quantised"):
        moe_block(model).experts(torch.zeros(1, HIDDEN, device=DEVICE))
    (reason,) = reasons(model, "")
    assert "Mxfp4GptOssExperts is quantised" in reason and "torch.uint8" in reason
    with pytest.raises(moepatch.PatchError, match="quantised"):
        moepatch.attach(model)
    assert "torch.uint8" in succeed("-m", "moepatch", "doctor", "--pid", os.getpid())
    moepatch.apply(disable="experts")
    moepatch.attach(model)  # nobody asked for the experts, so strict has no complaint


def test_a_norm_of_flash_linear_attention_is_no_problem():
    """The package needs a GPU, so this is a class of its name."""
    model = SPECIMENS["qwen3_moe"].build()
    model.model.norm = type("FusedRMSNormGated", (nn.Module,), {"__module__": "fla.modules.fused_norm_gate"})()
    moepatch.apply(backend="triton", strict=True)
    (module,) = moepatch.attach(model).to_dict()["unreached"]
    assert module["reason"] == "flash-linear-attention fuses this norm itself"


def test_fp8_experts_are_left_alone_and_reported_with_their_dtype():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = SPECIMENS["qwen3_moe"].build(moe_intermediate_size=32)
    model.config.num_local_experts = EXPERTS  # the only name that 5.0's FP8 experts look for
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 16))
    already = {"pre_quantized": True} if release(">=5") else {}
    replace_with_fp8_linear(model, ["lm_head", "gate"], config, **already)
    assert torch.float8_e4m3fn in {parameter.dtype for parameter in moe_block(model).experts.parameters()}
    moepatch.apply(backend="triton")
    (reason,) = reasons(model, "layers.1.mlp")
    assert "quantised" in reason and "float8_e4m3fn" in reason
    if release(">=5.4"):
        moepatch.apply(strict=True)
        with pytest.raises(moepatch.FallbackError, match="quantised"):
            moe_block(model)(torch.randn(1, 3, HIDDEN, device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_packed_bytes_in_a_stock_class_are_never_read_as_floats(dtype):
    model = SPECIMENS["qwen3_moe"].build().requires_grad_(False)
    for parameter in moe_block(model).experts.parameters():
        parameter.data = parameter.data.to(dtype)
    moepatch.apply(backend="triton", strict=True)
    with pytest.raises(moepatch.FallbackError, match=str(dtype)):
        moe_block(model)(torch.randn(1, 3, HIDDEN, device=DEVICE))
    (reason,) = reasons(model, "layers.1.mlp")
    assert str(dtype) in reason


@pytest.mark.parametrize("name", cases(name for name in SPECIMENS if name != "qwen3_omni_moe-speech"))
def test_copies_and_checkpoints_show_no_trace(name, tmp_path):
    specimen = SPECIMENS[name]
    model = specimen.build()
    batch = specimen.batch(model)

    def saved(folder):
        results = train_step(model, batch)
        model.save_pretrained(tmp_path / folder)
        return results, {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    stock, files = saved("stock")
    attributes = [set(vars(module)) for module in model.modules()]
    moepatch.apply(backend="reference", strict=True)
    assert saved("patched")[1] == files
    assert [set(vars(module)) for module in model.modules()] == attributes
    twin = copy.deepcopy(model)
    before = calls("rms_norm")
    assert_same(train_step(twin, batch), stock)
    assert calls("rms_norm") == 2 * before > 0
    moepatch.revert()
    try:
        torch.save(model, io.BytesIO())
    except (pickle.PicklingError, AttributeError):
        pytest.skip("on this release the stock model does not pickle either")
    with moepatch.patched(backend="reference"):
        pickled = pickle.dumps(model)
    assert b"moepatch" not in pickled
    assert_same(train_step(pickle.loads(pickled), batch), stock)
