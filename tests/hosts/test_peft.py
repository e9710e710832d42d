"""LoRA adapters are never bypassed, and packed weights are never read as floats."""

import pytest
import torch
import transformers

import moepatch
from tests.hosts.harness import (
    EXPERTS,
    GROUPS,
    STACKED,
    assert_fused,
    assert_same,
    need,
    step,
    tiny_model,
    tokens,
    unreached,
    whole,
)
from tests.machine import DEVICE

peft = need("peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
if STACKED:
    WITH_EXPERTS = {**ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
else:
    WITH_EXPERTS = {"target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]}


def with_lora(model, targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, **targets))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model.train()


def logits(model):
    with torch.no_grad():
        return {"logits": whole(model(input_ids=tokens()).logits)}


def assert_frozen_weights_have_no_gradient(model):
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    assert frozen
    assert all(parameter.grad is None for parameter in frozen)


def test_adapters_on_attention_leave_frozen_experts_fused():
    model = with_lora(tiny_model(), ATTENTION)
    stock = step(model)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    assert_fused()
    assert not unreached(model)
    assert_frozen_weights_have_no_gradient(model)


@pytest.mark.parametrize("built", ["before_apply", "after_apply"])
def test_adapters_on_the_experts(built):
    base, stock = logits(tiny_model()), step(with_lora(tiny_model(), WITH_EXPERTS))
    assert sum("experts" in name for name in stock) == (4 if STACKED else 24)
    if built == "after_apply":
        moepatch.apply(backend="triton")
    model = with_lora(tiny_model(), WITH_EXPERTS)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    assert_frozen_weights_have_no_gradient(model)
    with model.disable_adapter():
        assert_same(logits(model), base)
    assert_fused(GROUPS | {"lora"})
    assert not unreached(model)
    adapted = logits(model)
    moepatch.revert()
    assert_same(adapted, logits(model.merge_and_unload()))


def test_adapters_on_all_linears_with_checkpointing():
    """On transformers 5 this wraps the router too."""
    model = tiny_model(mlp_only_layers=[])
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = with_lora(model, {"target_modules": "all-linear"})
    stock = step(model)
    assert any(".gate." in name for name in stock)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    if STACKED:
        assert_fused(GROUPS - {"mlp"} | {"lora"}, lora="not a stack of expert matrices")
    else:
        assert_fused(GROUPS - {"mlp"} | {"lora"})


@pytest.mark.skipif(STACKED, reason="PEFT has no dropout for stacked experts")
@pytest.mark.filterwarnings("ignore:.*an adapter:moepatch.MoepatchWarning")
def test_dropout_in_the_experts_adapters_draws_stocks_masks():
    def run():
        model = with_lora(tiny_model(), {**WITH_EXPERTS, "lora_dropout": 0.5})
        torch.manual_seed(2)
        return step(model)

    stock = run()
    moepatch.apply(backend="triton")
    assert_same(run(), stock)
    assert_fused(GROUPS - {"experts"}, experts="dropout", lora="dropout")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantised:moepatch.MoepatchWarning")
def test_four_bit_weights_with_lora(tmp_path):
    """bitsandbytes converts Linears, so it reaches a list of experts and leaves stacked ones as they are."""
    bitsandbytes = need("bitsandbytes")
    tiny_model().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map={"": DEVICE}, torch_dtype=torch.float32
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    model = with_lora(model, WITH_EXPERTS)
    stock = step(model)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    if STACKED:
        assert_fused(GROUPS | {"lora"})
    else:
        assert_fused(GROUPS - {"experts"}, experts="Linear4bit")
        assert "quantised" in unreached(model)[f"base_model.model.{EXPERTS}"]
