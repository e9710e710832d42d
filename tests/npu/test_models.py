"""Every family on the npu backend against unpatched eager transformers: the loss, the logits and every gradient."""

from collections import defaultdict

import pytest
import torch

import moepatch
from moepatch.measure.parity import compare_step
from tests.models.checks import assert_fused, assert_parity, assert_same, calls, train_step
from tests.models.test_dtypes import MODES, assert_stock_dtypes
from tests.models.zoo import IMAGE, SPECIMENS, cases, text_batch

FIRST = ["qwen3_vl_moe", "qwen3_vl"]


def fused_step(name, model, batch):
    step = compare_step(model, batch, backend="npu")
    assert_fused(step.status, SPECIMENS[name].calls, "npu")
    return step


def random_batch(name, model):
    """Sixteen rows like the specimen's two, with other words and pixels."""
    batch = {key: torch.cat([value] * 8) for key, value in SPECIMENS[name].batch(model).items()}
    words = batch["labels"] >= 0
    batch["input_ids"][words] = batch["labels"][words] = torch.randint(3, IMAGE, (int(words.sum()),))
    return {key: torch.randn_like(value) if value.is_floating_point() else value for key, value in batch.items()}


@pytest.mark.parametrize("name", cases(dict.fromkeys([*FIRST, *SPECIMENS])))
def test_family(name):
    model = SPECIMENS[name].build()
    step = fused_step(name, model, SPECIMENS[name].batch(model))
    assert_parity(step)
    assert step.flips == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", cases([*FIRST, "qwen3_moe", "mixtral"]))
def test_16_bits(name, dtype):
    """Pooled over batches: in a single one, luck decides whether a tensor of 16 numbers beats stock's rounding."""
    model = SPECIMENS[name].build(dtype)
    squares = defaultdict(lambda: torch.zeros(2))
    for _ in range(8):
        for check in fused_step(name, model, random_batch(name, model)).checks:
            squares[check.name] += torch.tensor([check.error, check.limit]).square()
    assert [name for name, (error, limit) in squares.items() if not error <= limit] == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", cases([*FIRST, "qwen3_next", "gpt_oss", "mixtral", "deepseek_v3"]))
def test_every_module_returns_stocks_dtypes(name, mode):
    assert_stock_dtypes(name, *MODES[mode], "npu")


@pytest.mark.parametrize("name", cases([*FIRST, "gpt_oss"]))
def test_evaluation_and_checkpointing_give_the_bits_of_training(name):
    model = SPECIMENS[name].build(torch.bfloat16)
    batch = SPECIMENS[name].batch(model)
    moepatch.apply(backend="npu", strict=True)
    plain = train_step(model, batch)
    model.gradient_checkpointing_enable()
    recomputed = train_step(model, batch)
    assert [key for key in plain if not torch.equal(plain[key], recomputed[key])] == []
    with torch.no_grad():
        assert torch.equal(model.eval()(**batch).logits, plain["logits"])


@pytest.mark.parametrize("name", cases([*FIRST, "qwen3_next"]))
def test_generation_with_a_cache(name):
    model, prompt = SPECIMENS[name].build().eval(), text_batch(3)["input_ids"][:1]
    options = {"max_new_tokens": 3, "eos_token_id": None, "use_cache": True, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    stock = dict(enumerate(model.generate(prompt, **options).logits))
    moepatch.apply(backend="npu", strict=True)
    assert_same(dict(enumerate(model.generate(prompt, **options).logits)), stock)
    assert all(calls(group) for group in SPECIMENS[name].calls if group != "loss")
