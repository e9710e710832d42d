"""The counts on a real model. It downloads 2.7 GB, so it runs only with GRANITE=1."""

import os

import pytest
import torch
import transformers

import moepatch
from moepatch.routing import LoadMonitor
from tests.machine import DEVICE, ROOT
from tests.models.zoo import only

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def offline():
    """Overrides the folder's fixture, since this test downloads its model."""


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("GRANITE"), reason="set GRANITE=1")
@only(">=5.13", "earlier releases' Granite is not patched")
def test_the_counts_are_those_of_stocks_router_logits():
    text, tokenizer = (ROOT / "LICENSE").read_text(), transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer([text[:900], text[5000:5400]], padding=True, return_tensors="pt").to(DEVICE)
    model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    real, logits = batch["attention_mask"].flatten().bool(), []
    for layer in model.layers:
        router = layer.block_sparse_moe.router
        router.register_forward_hook(lambda router, args, out: logits.append(args[0] @ router.weight.T))

    @torch.no_grad()
    def independent_count():
        logits.clear()
        model(**batch)
        return torch.stack([layer[real].topk(8).indices.flatten().bincount(minlength=32) for layer in logits]).cpu()

    expected = independent_count()
    assert expected.shape == (24, 32) and not real.all()
    with LoadMonitor(model) as monitor:
        independent_count()
        load = monitor.read(cumulative=False, evaluation=True)["model"]
        assert torch.equal(load.counts, expected) and (load.tokens == int(real.sum())).all()
        moepatch.apply(backend="reference" if DEVICE.type == "cpu" else "auto", strict=True)
        expected = independent_count()
        assert torch.equal(monitor.read(cumulative=False, evaluation=True)["model"].counts, expected)
