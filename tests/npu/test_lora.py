"""Adapters as low-rank grouped products: the op against its definition, and PEFT models against stock PEFT."""

import pytest
import torch

from moepatch import ops
from moepatch.npu import products
from moepatch.ops.experts import reference
from tests.kernels.harness import differentiate, randn
from tests.npu.harness import DTYPES, LAYOUTS, assert_matches, layer_of, new_site
from tests.trainers import lora
from tests.trainers.harness import assert_same, step

pytestmark = pytest.mark.usefixtures("either_scatter")


class Adapted:
    """A layer with frozen weights, whose inputs are x, the scores, and a and b for each non-zero rank."""

    def __init__(self, layout, tokens=37, sizes=(64, 48, 8, 2), dtype=torch.float32, ranks=(3, 5)):
        self.layer, self.ranks = layer_of(layout, tokens, sizes, dtype), ranks
        self.inputs = self.layer.inputs[:2]
        hidden, width, count, _ = sizes
        for rank, inputs, outputs in zip(ranks, (hidden, width), (2 * width, hidden), strict=True):
            if rank:  # b is strided as PEFT's is
                b = randn(outputs, rank, count, scale=rank**-0.5).permute(2, 1, 0)
                self.inputs += [randn(count, rank, inputs, scale=inputs**-0.5), b]

    def arguments(self, x, scores, *factors):
        pairs, weights = iter(factors), [weight.to(x.dtype) for weight in self.layer.inputs[2:]]
        up, down = [ops.LowRank(next(pairs), next(pairs), 0.7) if rank else None for rank in self.ranks]
        *call, experts = self.layer.arguments(x, scores, *weights)
        return *call, experts._replace(up=experts.up._replace(lora=up), down=experts.down._replace(lora=down))

    def op(self, site, *inputs):
        return ops.experts(site, *self.arguments(*inputs))

    def reference(self, *inputs):
        return reference(*self.arguments(*inputs))

    def check(self, **options):
        return assert_matches(self.op, self.reference, self.inputs, per_expert=range(2, len(self.inputs)), **options)


@pytest.mark.parametrize(
    ("layout", "dtype"), [*zip(LAYOUTS, 2 * DTYPES, strict=True), ("plain", torch.bfloat16)], ids=str
)
def test_fp32_adapters_on_every_layout(layout, dtype):
    Adapted(layout, 600, (128, 96, 8, 3), dtype, (8, 12)).check()


@pytest.mark.parametrize("ranks", [(1, 1), (3, 0), (0, 3), (16, 17)], ids=str)
@pytest.mark.parametrize("layout", ["plain", "gpt_oss", "listed"])
def test_ranks(layout, ranks):
    Adapted(layout, ranks=ranks).check()


@pytest.mark.parametrize("tokens", [0, 1])
def test_few_tokens(tokens):
    Adapted("plain", tokens).check()


def test_autocast():
    Adapted("plain", 600, (128, 96, 8, 3), ranks=(8, 12)).check(autocast=torch.bfloat16)


def test_idle_experts_and_remote_slots_give_the_factors_exactly_zero():
    adapted = Adapted("plain")
    adapted.layer.ids[:, 0], adapted.layer.ids[:, 1] = 3, 8
    for grad in adapted.check()[3:]:
        assert [bool(part.any()) for part in grad] == [expert == 3 for expert in range(8)]


def test_only_the_factors_get_weight_gradients(monkeypatch):
    adapted, results, multiply = Adapted("plain"), [], products._multiply
    monkeypatch.setattr(products, "_multiply", lambda *args: results.append(multiply(*args)) or results[-1])
    differentiate(lambda *inputs: adapted.op(new_site(), *inputs), adapted.inputs)
    assert [result.shape[1] for result in results if result.ndim == 3] == [16] * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_peft_models(family):
    model = lora.adapted(lora.one_layer(family))
    stock = lora.by_expert(model, step(model))
    lora.apply("npu", strict=True)
    assert_same(lora.by_expert(model, step(model)), stock)
    lora.assert_adapters_fused(1, "npu")
