"""NVIDIA's ModelOpt trains through its quantisers by swapping functions while the experts run."""

import pytest
import torch

import moepatch
from tests.trainers.harness import (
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
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:modelopt")]


@pytest.mark.parametrize("backend", ["eager", "grouped_mm"] if STACKED else [None])
@pytest.mark.parametrize("first", ["modelopt", "apply"])
def test_quantisation_aware_training(first, backend):
    quantization = need("modelopt.torch.quantization")

    def quantised():
        model = tiny_model()
        if backend:
            model.set_experts_implementation(backend)
        config = quantization.INT4_BLOCKWISE_WEIGHT_ONLY_CFG
        return quantization.quantize(model, config, lambda model: model(tokens())).train()

    plain, model = step(tiny_model()), quantised()
    stock = step(model)
    assert not torch.allclose(stock["loss"], plain["loss"], rtol=1e-3)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning):
        ours = step(quantised() if first == "apply" else model)
    assert_same(ours, stock)
    assert_fused(GROUPS - {"experts", "loss"}, experts="modelopt", loss="QuantLinear")
    if first == "modelopt":
        assert "modelopt" in unreached(model)[EXPERTS]
