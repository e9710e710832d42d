"""Every family on the Triton kernels against unpatched eager transformers: the loss, the logits and every gradient."""

import pytest
import torch

import moepatch
from moepatch.measure.parity import compare_step
from tests.machine import DEVICE
from tests.models.checks import assert_fused, assert_parity, assert_same, calls, train_step
from tests.models.zoo import SPECIMENS, ZOO, cases, only, text_batch
from tests.tiny import GROUPS

UNUSED = {"OlmoeMLP", "Qwen3OmniMoeTextTopKRouter"}
"""Classes that no model builds, or on transformers 4 only as the experts of a list."""


@pytest.mark.parametrize("name", cases(family.name for family in ZOO))
def test_family(name):
    family = next(family for family in ZOO if family.name == name)
    called = set()
    for specimen in (specimen for specimen in SPECIMENS.values() if specimen.family == name):
        model = specimen.build()
        step = compare_step(model, specimen.batch(model), backend="triton")
        assert_fused(step.status, specimen.calls)
        assert_parity(step)
        assert step.flips == 0
        # Neither the choice of tokens by an indexer nor the audio tower, without audio, has a gradient.
        trained = {n for n, _ in model.named_parameters() if ".indexer." not in n and "audio_tower." not in n}
        trained = {n for n in trained if ".experts." not in n}  # some are idle; `assert_parity` has compared them
        assert trained - {n for n, gradient in step.gradients.items() if gradient.any()} == set()
        called |= {patch["target"] for patch in step.status["patches"] if patch["calls"]}
    active = [
        p for p in step.status["patches"] if p["target"].startswith(f"{family.module}.") and p["state"] == "active"
    ]
    idle = [patch for patch in active if patch["target"] not in called and patch["group"] != "loss"]
    # Most attention classes have a step only with adapters.
    assert {p["target"].split(".")[4] for p in idle if not p["target"].endswith("Attention.forward")} <= UNUSED


@pytest.mark.parametrize("name", cases(family.name for family in ZOO))
def test_generation_with_a_cache(name):
    """Decoding takes other branches than training does, with other shapes."""
    model = SPECIMENS[name].build().eval()
    prompt = text_batch(3)["input_ids"][:1]
    options = {"max_new_tokens": 2, "eos_token_id": None, "use_cache": True, "do_sample": False}

    def logits():
        mask = torch.ones_like(prompt)
        output = model.generate(
            prompt, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
        )
        return dict(enumerate(output.logits))

    stock = logits()
    moepatch.apply(backend="triton", strict=True)
    assert_same(logits(), stock)
    assert {group for group in GROUPS - {"layer"} if calls(group)} == set(SPECIMENS[name].calls) - {"loss"}


@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen3_vl_moe", "qwen2_5_vl"]))
def test_packed_sequences(name):
    """Positions start again inside the row, and differ between the three axes of the vision-language models."""
    specimen = SPECIMENS[name]
    model = specimen.build()
    batch = specimen.batch(model)
    del batch["attention_mask"]
    length = batch["input_ids"].shape[1]
    positions = torch.stack([torch.arange(length) % 5, torch.arange(length) % 3]).to(DEVICE)
    batch["position_ids"] = torch.stack([positions, 2 * positions, positions + 3]) if specimen.images else positions
    step = compare_step(model, batch, backend="triton")
    assert_fused(step.status, specimen.calls)
    assert_parity(step)


def test_mixtrals_jitter_draws_stocks_noise():
    model, batch = SPECIMENS["mixtral"].build(router_jitter_noise=0.3), text_batch()
    torch.manual_seed(1)
    stock = train_step(model, batch)
    assert not torch.equal(train_step(model, batch)["logits"], stock["logits"])
    moepatch.apply(backend="reference", strict=True)
    torch.manual_seed(1)
    assert_same(train_step(model, batch), stock)
    assert calls("experts") == 2


@only(">=5.19", "earlier releases have constants")
def test_gpt_oss_takes_its_activation_from_the_config():
    specimen = SPECIMENS["gpt_oss"]
    step = compare_step(specimen.build(swiglu_alpha=0.9, swiglu_limit=2.0), text_batch(), backend="triton")
    assert_fused(step.status, specimen.calls)
    assert_parity(step)
