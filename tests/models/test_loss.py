"""The `loss` group on every family's head, against the release's own loss. The layers stay stock, which is quicker."""

import copy
import importlib
import inspect

import pytest
import torch

import moepatch
from moepatch.hf.head.lazy import is_unread
from tests.machine import DEVICE
from tests.models.checks import assert_same, take_gradients
from tests.models.zoo import SPECIMENS, ZOO, cases, only, randomise, release, text_batch

FAMILY = {family.name: family for family in ZOO}
IDS = text_batch()["input_ids"]


def run(model, batch):
    output = model(**batch)
    output[0].backward()
    return output, {"loss": output[0].detach(), **take_gradients(model)}


def assert_fused_like_stock(model, batch):
    """Returns stock's output and ours."""
    stock, expected = run(model, batch)
    with moepatch.patched(disable="all", enable="loss", backend="triton", strict=True):
        ours, results = run(model, batch)
        report = moepatch.status(model).to_dict()
    moepatch.revert()
    ran = {p["target"]: (p["calls"], p["fallbacks"]) for p in report["patches"] if p["calls"] or p["fallbacks"]}
    assert ran == {f"{type(model).__module__}.{type(model).__name__}.forward": ({"triton": 1}, {})}
    assert "" not in [module["module"] for module in report["unreached"]]
    assert_same(results, expected)
    return stock, ours


@pytest.mark.parametrize("name", cases(FAMILY))
def test_every_head(name):
    family, specimen = FAMILY[name], SPECIMENS[name]
    model = specimen.build(**({"logits_scaling": 3.0} if name == "granitemoe" else {}))
    heads = {
        part.attribute.partition(".")[0] for part in family.parts if part.group == "loss" and release(f">={part.since}")
    }
    count = {"num_items_in_batch": 5} if takes_count(model) else {}
    stock, output = assert_fused_like_stock(model, {**specimen.batch(model), **count})
    assert is_unread(output.logits)
    assert_same({"logits": output.logits}, {"logits": stock.logits})
    for other in heads - {type(model).__name__}:  # the text-only head of a vision-language family
        text_model = getattr(importlib.import_module(family.module), other)(model.config.text_config)
        randomise(text_model)
        assert_fused_like_stock(text_model.to(DEVICE).train(), text_batch())


def takes_count(model):
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())


ARGUMENTS = {
    "ignore_index": {"labels": IDS.index_fill(1, torch.tensor([2, 3], device=DEVICE), 7), "ignore_index": 7},
    "shift_labels": {"shift_labels": IDS.flip(1).contiguous()},
    "a_tensor_of_items": {"num_items_in_batch": torch.tensor(23)},
    "last_logits": {"logits_to_keep": 3, "labels": IDS[:, -3:]},
    "chosen_logits": {"logits_to_keep": torch.tensor([0, 4, 5], device=DEVICE), "labels": IDS[:, :3]},
    "aux_loss": {"output_router_logits": True},
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_the_arguments_of_the_loss(case):
    model = SPECIMENS["qwen3_moe"].build(mlp_only_layers=[])  # the aux loss of 4.51 fails on a dense layer
    plain = model(**text_batch()).loss
    stock, _ = assert_fused_like_stock(model, {**text_batch(), **ARGUMENTS[case]})
    assert not torch.isclose(stock.loss, plain)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "olmoe", "qwen2_5_vl", "qwen3_vl_moe"]))
@pytest.mark.parametrize("return_dict", [True, False], ids=["output", "tuple"])
def test_all_outputs_come_back_in_their_places(name, return_dict):
    specimen = SPECIMENS[name]
    model = specimen.build()
    batch = {**specimen.batch(model), "output_hidden_states": True, "return_dict": return_dict}
    stock, ours = assert_fused_like_stock(model, batch)
    assert type(ours) is type(stock)
    stock, ours = (output.to_tuple() if return_dict else output for output in (stock, ours))
    others = [(type(a), type(b)) for a, b in zip(ours, stock, strict=True) if type(a) is not type(b)]
    assert [(a.__name__, b) for a, b in others] == [("LazyTensor", torch.Tensor)]


@pytest.mark.parametrize("head", ["tied", "frozen"])
def test_tied_and_frozen_heads(head):
    model = SPECIMENS["qwen3_moe"].build(tie_word_embeddings=head == "tied")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head == "tied")
    model.lm_head.requires_grad_(head == "tied")
    assert_fused_like_stock(model, text_batch())
    assert model.lm_head.weight.grad is None


@pytest.mark.parametrize(
    "name", ["qwen3_moe", pytest.param("qwen3_vl_moe", marks=only(">=5.17", "earlier ones drop num_items_in_batch"))]
)
def test_micro_batches_add_up_to_the_batch(name):
    """One of them has no label at all."""
    model, ids = SPECIMENS[name].build(), torch.randint(3, 60, (4, 41), device=DEVICE)
    counts = torch.tensor([3, 17, 0, 40], device=DEVICE)
    labels = ids.masked_fill(torch.arange(41, device=DEVICE) > counts[:, None], -100)
    _, expected = run(model, {"input_ids": ids, "labels": labels})
    moepatch.apply(disable="all", enable="loss", backend="triton", strict=True)
    parts = [
        model(input_ids=i[None], labels=row[None], num_items_in_batch=60) for i, row in zip(ids, labels, strict=True)
    ]
    assert all(is_unread(part.logits) for part in parts)
    loss = sum(part.loss for part in parts)
    loss.backward()
    assert_same({"loss": loss.detach(), **take_gradients(model)}, expected)


@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": torch.tensor(0)}], ids=["mean", "no_items"])
def test_a_batch_without_labels_has_stocks_nan_and_stocks_zero_gradients(count):
    model, batch = SPECIMENS["qwen3"].build(), {"input_ids": IDS, "labels": torch.full_like(IDS, -100), **count}
    for options in ({"disable": "all"}, {"disable": "all", "enable": "loss"}):
        with moepatch.patched(**options, backend="triton", strict=True):
            output, results = run(model, batch)
        assert is_unread(output.logits) == ("enable" in options)
        assert results.pop("loss").isnan()
        assert not any(gradient.any() for gradient in results.values())


@pytest.mark.parametrize("name", cases(["qwen2_5_vl", "qwen3_omni_moe"]))
def test_what_the_forward_stores_on_the_model_stays_there(name):
    specimen = SPECIMENS[name]
    stock = specimen.build()
    model, batch = copy.deepcopy(stock), specimen.batch(stock)
    stock(**batch)
    moepatch.apply(disable="all", enable="loss", backend="reference", strict=True)
    assert is_unread(model(**batch).logits)
    ours, theirs = (
        next(m.rope_deltas for m in whole.modules() if hasattr(m, "rope_deltas")) for whole in (model, stock)
    )
    assert torch.equal(ours, theirs) and vars(model).keys() == vars(stock).keys()
