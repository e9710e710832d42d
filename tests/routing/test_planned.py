"""With the `layer` group, the tools' work is part of a layer's replay."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import moepatch
from moepatch.hf.layer.blueprint import Blueprint
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay
from moepatch.routing.tools import Forward
from tests.machine import DEVICE, GPU
from tests.models.zoo import only
from tests.routing import counts
from tests.routing.harness import assert_same, build, gradients, random_ids
from tests.trainers.harness import unreached
from tests.trainers.test_replay import PARTS, apply, assert_same_bits, counted, model_of, one_by_one

pytestmark = only(">=5", "transformers 4 is not replayed")
CONFIG = RoutingConfig(balance_loss=0.3, z_loss=0.05, capacity_factor=0.8)


def with_tools(model, batch, config=CONFIG, weight=3):
    """The backward comes after the tools are gone, and after a forward without them."""
    with torch.no_grad(), record(model) as free:
        model(**batch)
    ids = free.ids.roll(1, 1)
    ids[0, 1], ids[0, 2] = -1, free.ids[0, 2].flip(-1)
    with (
        configure(model, config) as controls,
        replay(model, ids) as replaying,
        LoadMonitor(model) as monitor,
        record(model) as recording,
    ):
        loss = model(**batch).loss
    load = next(iter(monitor.read().values()))
    assert 0 < replaying.mismatch < 1 and (config.capacity_factor is None or load.dropped.all())
    found = {"counts": load.counts, "dropped": load.dropped, "ids": recording.ids.sort().values}
    found |= {"mismatch": replaying.mismatch_by_layer, "loss": loss.detach()}
    found |= {name: torch.tensor(value) for name, value in controls.losses().items()}
    grads = {name: grad for name, grad in gradients(model, weight * loss).items() if grad is not None}
    return {**{name: value.float() for name, value in found.items()}, **grads}


def padded():
    ids = torch.arange(3, 13, device=DEVICE).view(2, 5)
    return {"input_ids": ids, "labels": ids, "attention_mask": (ids < 11).long()}


@pytest.mark.parametrize(
    "settings", [{"layers": 2}, {"adapters": False, "reentrant": True, "norm_topk_prob": False}], ids=["job", "trained"]
)
def test_the_layer_is_replayed_whole_with_the_results_of_unpatched_code(settings):
    model, batch = model_of(**settings), padded()
    stock = with_tools(model, batch)
    apply()
    with counted("backward") as backward:
        ours = with_tools(model, batch)
    assert (backward.call_count, unreached(model)) == (PARTS * settings.get("layers", 1), {})
    assert_same(ours, stock)
    if "layers" not in settings:
        with one_by_one():
            assert_same_bits(with_tools(model, batch), ours)


def test_a_replayed_layer_gives_its_ids_only_to_an_observer():
    model, batch, ids = model_of(), padded(), torch.arange(20).view(2, 5, 1, 2) % 3

    def step(observer):
        with configure(model, CONFIG) as controls, replay(model, ids) as replaying, counts.TOOLS[observer](model, None):
            loss = model(**batch).loss
        found = {name: torch.tensor(value) for name, value in controls.losses().items()}
        grads = {name: grad for name, grad in gradients(model, loss).items() if grad is not None}
        return {**found, **grads, "mismatch": replaying.mismatch_by_layer}

    stock = step("none")
    apply()
    for observer in ("none", "monitor", "none"):
        with mock.patch.object(Forward, "report", autospec=True, side_effect=Forward.report) as report:
            assert_same(step(observer), stock)
        assert [call.args[2].ids is None for call in report.call_args_list] == [observer == "none"]
    assert not unreached(model)


def test_without_their_kernels_the_tools_cut_the_layer(monkeypatch):
    monkeypatch.setattr("moepatch.routing.weighing.Weighing.fused_site", lambda *args: None)
    model, batch = model_of(), padded()
    stock = with_tools(model, batch)
    apply()
    with counted("backward") as backward:
        assert_same(with_tools(model, batch), stock)
    assert backward.call_count == PARTS + 1


def test_a_router_with_a_bias_groups_and_sigmoid_scores():
    model, batch = build("deepseek_v3")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock = with_tools(model, batch)
    apply()
    with counted("backward") as backward:
        assert_same(with_tools(model, batch), stock)
    recordings = [call.args[0] for call in backward.call_args_list]
    assert any(len(recording.has_grad) == 6 for recording in recordings)  # the layer's output, and the whole outcome


def test_another_hook_on_the_router_has_the_tools_hooks_run():
    model, batch = model_of(adapters=False), padded()
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, args, out: (out[0], out[1].square(), out[2]))
    stock = with_tools(model, batch)
    apply()
    with counted("backward") as backward:
        assert_same(with_tools(model, batch), stock)
    assert backward.call_count == PARTS + 1


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
def test_a_backward_that_cannot_be_replayed():
    model, batch = model_of(adapters=False), padded()
    model.config._attn_implementation = "eager"
    trained = dict(model.named_parameters())

    def results():
        with configure(model, CONFIG), replay(model, random_ids(2, 5, 1) % model.config.num_experts):
            loss = model(**batch).loss
        return dict(zip(trained, torch.autograd.grad(loss, [*trained.values()], create_graph=True), strict=True))

    stock = results()
    moepatch.apply(backend="triton", disable="loss")
    with counted("forward") as forward:
        assert_same(results(), stock)
    assert forward.call_count == PARTS


def test_a_loss_from_outside_is_still_refused():
    model = model_of(adapters=False)
    apply()
    with configure(model, CONFIG), pytest.raises(moepatch.MoepatchError, match=r"controls\.add_to"):
        model(padded()["input_ids"]).logits.sum().backward()


def test_only_the_first_layer_is_compared_twice_when_a_tool_comes_or_goes():
    model = model_of(layers=3, adapters=False)
    apply()

    def comparisons(tool):
        spy = mock.patch.object(Blueprint, "modules_of", autospec=True, side_effect=Blueprint.modules_of)
        with counts.TOOLS[tool](model, None), torch.no_grad(), spy as compared:
            model(torch.ones(1, 1, dtype=torch.int64, device=DEVICE))
        return compared.call_count

    found = [comparisons(tool) for tool in ("none", "record", "none", "none", "record")]
    assert found[2:] == [3 * PARTS + 1, 3 * PARTS, 3 * PARTS + 1]


@only(">=5.6", "older routers do not return their logits, so those are computed again")
@pytest.mark.elsewhere(GPU, reason="the launches are counted in the interpreter")
def test_what_each_tool_adds_to_a_layer_of_the_job():
    """Forward, recomputation and backward together. The bounds on Python calls leave a tenth for other releases."""
    most = {"monitor": (43, 0, 0), "replay": (83, 1, 3), "losses": (77, 1, 5), "capacity": (52, 1, 2)}
    found = counts.per_layer(["none", *most], few=1, many=2)
    added = {name: [ours - none for ours, none in zip(found[name], found["none"], strict=True)] for name in most}
    assert all(0 <= n <= bound for name in most for n, bound in zip(added[name], most[name], strict=True)), added


@pytest.mark.parametrize("tool", ["monitor", "record", "replay", "losses", "capacity"])
def test_a_tool_that_stays_on_does_not_keep_a_finished_forward(tool):
    """A forward holds the hooks that wait for its recomputation, and its key-value cache."""
    model, batch, forwards = model_of(), padded(), []
    ids, ask = torch.arange(20).view(2, 5, 1, 2) % 3, Forward.steering

    def steering(forward, *args):
        forwards.append(weakref.ref(forward))
        return ask(forward, *args)

    with counts.TOOLS[tool](model, ids), mock.patch.object(Forward, "steering", steering):
        model(**batch).loss.backward()
        gc.collect()
        assert forwards and all(forward() is None for forward in forwards)


def test_a_finished_recording_and_replay_do_not_keep_their_model_in_memory():
    model = model_of()
    with torch.no_grad(), record(model) as recording:
        model(**padded())
    replaying = replay(model, recording)
    with torch.no_grad():
        model(**padded())
    replaying.remove()
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    assert recording.ids.any() and replaying.mismatch == 0 and all(weight() is None for weight in weights)
