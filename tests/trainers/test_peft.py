"""With every group on the kernels, LoRA adapters are never bypassed, and packed weights are never read as floats."""

import pytest
import torch
import transformers

import moepatch
from tests.machine import DEVICE
from tests.trainers.harness import (
    GROUPS,
    STACKED,
    assert_fused,
    assert_same,
    need,
    step,
    tiny_model,
    unreached,
)
from tests.trainers.lora import adapted, logits, one_layer


def assert_frozen_weights_have_no_gradient(model):
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    assert frozen
    assert all(parameter.grad is None for parameter in frozen)


def test_adapters_on_attention_leave_frozen_experts_fused():
    model = adapted(tiny_model(), parts=())
    stock = step(model)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    assert_fused(GROUPS | {"lora"})
    assert not unreached(model)
    assert_frozen_weights_have_no_gradient(model)


def test_adapters_on_the_experts():
    base, model = logits(tiny_model()), adapted(tiny_model())
    stock = step(model)
    assert sum("experts" in name for name in stock) == (4 if STACKED else 24)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    assert_frozen_weights_have_no_gradient(model)
    with model.disable_adapter():
        assert_same(logits(model), base)
    assert_fused(GROUPS | {"lora"})
    assert not unreached(model)
    unmerged = logits(model)
    moepatch.revert()
    assert_same(unmerged, logits(model.merge_and_unload()))


def test_adapters_on_all_linears_with_checkpointing():
    """On transformers 5 this wraps the router too."""
    model = one_layer()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = adapted(model, target_modules="all-linear", target_parameters=None)
    stock = step(model)
    assert any(".gate." in name for name in stock)
    moepatch.apply(backend="triton")
    assert_same(step(model), stock)
    if STACKED:
        assert_fused(GROUPS - {"mlp"} | {"lora"}, lora="not a stack of expert matrices")
    else:
        assert_fused(GROUPS - {"mlp"} | {"lora"})


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_four_bit_weights_with_lora(nested, tmp_path):
    """bitsandbytes converts Linears, so it reaches a list of experts and leaves stacked ones as they are."""
    bitsandbytes = need("bitsandbytes")
    tiny_model().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map={"": DEVICE}, torch_dtype=torch.float32
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    model = adapted(model)
    stock = step(model)
    moepatch.apply(backend="triton", strict=True)
    assert_same(step(model), stock)
    assert_fused(GROUPS | {"lora"})
    assert not unreached(model)
