"""Router logits and the balancing loss are stock's, in whichever way the release collects them."""

import warnings

import pytest
import torch

import moepatch
from tests.machine import DEVICE
from tests.models.checks import assert_same, calls, take_gradients
from tests.models.zoo import EXPERTS, HIDDEN, SPECIMENS, cases, having, moe_block, release, text_batch

BALANCED = [name for name in having("router") if name not in ("qwen3_omni_moe-speech", "deepseek_v3", "glm4_moe")]
"""Those three have no balancing loss."""
# Where stock itself cannot train with `output_router_logits`.
BROKEN_IN_STOCK = {"qwen3_omni_moe": "<5.1", "qwen3_next": "==5.0.*", "granitemoe": "==5.17.*"}
# 4.51's aux loss fails on a dense layer.
SPARSE = {"mlp_only_layers": []} if release("<4.52") else {}


def balanced_step(name, reentrant):
    """On a new model: some releases leave the recorded modules bound to the `forward` that they had at the time."""
    specimen = SPECIMENS[name]
    model = specimen.build(output_router_logits=True, **(SPARSE if name == "qwen3_moe" else {}))
    if reentrant is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the newest releases rename it
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = specimen.batch(model)
    output = model(**batch, output_router_logits=True)
    output.loss.backward()
    assert output.aux_loss > 0
    logits = getattr(output, "router_logits", None) or ()
    found = {f"router logits {i}": tensor.detach() for i, tensor in enumerate(logits) if tensor is not None}
    return {**found, "loss": output.loss.detach(), "aux": output.aux_loss.detach(), **take_gradients(model)}


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
@pytest.mark.parametrize("name", cases(BALANCED))
def test_with_padding(name, reentrant):
    if name in BROKEN_IN_STOCK and release(BROKEN_IN_STOCK[name]):
        with pytest.raises((AttributeError, RuntimeError, TypeError, AssertionError)):
            balanced_step(name, reentrant)
        pytest.skip("on this release the stock model fails with output_router_logits")
    stock = balanced_step(name, reentrant)
    backend = "triton" if reentrant is None or name in ("qwen3_moe", "gpt_oss") else "reference"
    moepatch.apply(disable="all", enable="experts,router", backend=backend, strict=True)
    assert_same(balanced_step(name, reentrant), stock)
    expected = SPECIMENS[name].calls["router"] + (name == "qwen3_moe" and bool(SPARSE))
    expected *= 1 if reentrant is None else 2
    assert calls("router") == expected


@pytest.mark.parametrize("name", cases(having("router")))
def test_the_router_hands_out_the_same_bits(name):
    block = moe_block(SPECIMENS[name].build())
    router = block.router if hasattr(block, "router") else block.gate
    seen = []
    router.register_forward_hook(lambda module, args, output: seen.append(output))
    x = torch.randn(1, 5, HIDDEN, device=DEVICE)
    block(x)
    moepatch.apply(disable="all", enable="experts,router", backend="triton", strict=True)
    block(x)
    assert calls("router") == 1
    stock, ours = ([output] if torch.is_tensor(output) else output for output in seen)
    for want, got in zip(stock, ours, strict=True):
        # gpt-oss on transformers 4 has no logits to give, only scores spread over all experts.
        exact = want.shape[1] == EXPERTS and not (name == "gpt_oss" and release("<5"))
        torch.testing.assert_close(got, want, **({"rtol": 0, "atol": 0} if exact else {}))


@pytest.mark.parametrize("steps", [1, 2, 8])
def test_accumulation_scales_it_as_stock_does(steps):
    batch = text_batch()
    labelled = steps * (batch["labels"][:, 1:] != -100).sum()

    def accumulate():
        model = SPECIMENS["qwen3_moe"].build(output_router_logits=True, **SPARSE)
        for _ in range(steps):
            model(**batch, num_items_in_batch=labelled).loss.backward()
        return take_gradients(model)

    stock = accumulate()
    moepatch.apply(backend="reference", strict=True)
    assert_same(accumulate(), stock)
    assert calls("router") == steps * (2 if SPARSE else 1)
