"""Each tool on every family, against stock code. These also run on older releases of transformers."""

import contextlib

import pytest
import torch

import moepatch
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay
from tests.models.checks import calls
from tests.models.zoo import CHOICES, EXPERTS, moe_block, only
from tests.routing.harness import (
    ONE_OF_EACH_STYLE,
    Stock,
    assert_identical,
    assert_same,
    build,
    every_family,
    gradients,
    random_ids,
    step,
    traces,
    two_layers,
)

SIGMOID = ("deepseek_v3", "glm4_moe")


def backends():
    return [contextlib.nullcontext(), moepatch.patched(backend="reference")]


@every_family
def test_watching_counts_what_stock_chooses_and_changes_nothing(family):
    model, batch = build(family)
    with Stock() as stock:
        model(**batch)
    before, keys = traces(model), list(model.state_dict())
    for backend in backends():
        with backend:
            expected = step(model, batch)
            with LoadMonitor(model) as monitor, record(model) as recording:
                assert_identical(step(model, batch), expected)
                assert list(model.state_dict()) == keys
        (load,) = monitor.read().values()
        assert torch.equal(load.counts, stock.counts(batch))
        assert recording.ids.shape == (*batch["input_ids"].shape, len(stock.ids), CHOICES)
        assert torch.equal(recording.ids.flatten(0, 1).sort().values, torch.stack(stock.ids, 1).sort().values.short())
        assert traces(model) == before


@every_family
def test_replay_and_the_router_losses_give_stocks_gradients(family):
    model, batch = build(family)
    layers = sum(hasattr(module, "experts") or hasattr(module, "input_linear") for module in model.modules())
    ids = random_ids(*batch["input_ids"].shape, layers)
    ids[0, 2] = -1
    with Stock(force=ids.flatten(0, 1)) as stock:
        loss = model(**batch).loss
    balance, z = stock.losses(batch, sigmoid=family in SIGMOID)
    expected = {"loss": loss.detach(), **gradients(model, loss + 0.3 * balance + 0.05 * z)}
    for backend in backends():
        with backend, configure(model, RoutingConfig(balance_loss=0.3, z_loss=0.05)) as controls, replay(model, ids):
            assert_same(step(model, batch), expected)
        assert controls.losses() == pytest.approx(
            {"balance_loss": balance.item() / layers, "z_loss": z.item() / layers}
        )


@pytest.mark.parametrize("family", ONE_OF_EACH_STYLE)
def test_the_gradient_scale_reaches_the_routed_experts_only(family):
    model, batch = build(family)
    routed = (".experts.", ".input_linear.", ".output_linear.")
    expected = {
        name: g * (0.3 if any(part in name for part in routed) else 1) for name, g in step(model, batch).items()
    }
    for backend in backends():
        with backend, configure(model, RoutingConfig(expert_grad_scale=0.3)):
            assert_same(step(model, batch), expected)


@pytest.mark.parametrize("family", ONE_OF_EACH_STYLE)
def test_capacity_and_the_norm_set_each_experts_weight(family):
    """The block's output is linear in the weights, so replaying fixed experts shows them through it."""
    model, _ = build(family)
    block = next(module for module in model.modules() if hasattr(module, "experts") or hasattr(module, "input_linear"))
    x = torch.randn(1, 1, 32).to(next(block.parameters())).expand(1, 6, 32).contiguous()

    def run(**controls):
        with configure(block, RoutingConfig(**controls)), torch.no_grad():
            out = block(x)
        return (out[0] if isinstance(out, tuple) else out)[0]

    # Six equal tokens choose the same two experts, and each keeps ceil(1.0 * 2 * 6 / 6) = 2 of them.
    free, dropped = run(), run(capacity_factor=1.0)
    shared_only = dropped[-1]
    assert_same({"kept": dropped[:2], "rest": dropped[2:]}, {"kept": free[:2], "rest": shared_only.expand(4, -1)})
    assert not torch.allclose(shared_only, free[0])
    with Stock() as stock:
        run()
    scores = stock.logits[0][0].sigmoid() if family in SIGMOID else stock.logits[0][0].softmax(0)
    chosen = scores[stock.ids[0][0]]
    stock_sum = chosen.sum() if family == "qwen2_moe" else 1  # which does not renormalise
    factor = chosen.sum() / stock_sum / chosen.pow(3).sum().pow(1 / 3)
    assert_same({"out": run(weight_norm=3) - shared_only}, {"out": (free - shared_only) * factor})


def test_all_the_tools_at_once_on_the_kernels():
    model, batch = two_layers("non_reentrant")
    ids = random_ids(2, 7, 2)
    config = RoutingConfig(balance_loss=0.1, z_loss=0.1, capacity_factor=1, weight_norm=2, expert_grad_scale=0.5)
    with configure(model, config), replay(model, ids), LoadMonitor(model) as monitor:
        expected = step(model, batch)
        stock = monitor.read(cumulative=False)["model"]
        moepatch.apply(backend="triton", disable="rms_norm,rope")
        assert_same(step(model, batch), expected)
        fused = monitor.read(cumulative=False)["model"]
    assert calls("experts") == calls("router") == 4
    assert torch.equal(fused.counts, stock.counts) and torch.equal(fused.dropped, stock.dropped) and stock.dropped.all()


@only(">=4.55", "gpt-oss is newer")
def test_as_many_choices_as_experts():
    model, batch = build("gpt_oss", num_experts_per_tok=EXPERTS)
    expected = step(model, batch)
    with configure(model, RoutingConfig(weight_norm=1)), LoadMonitor(model) as monitor:
        assert_same(step(model, batch), expected)
    assert (monitor.read()["model"].table == 1).all()


@only(">=4.55", "gpt-oss is newer")
def test_a_block_that_bypasses_its_experts_is_reported():
    model, batch = build("gpt_oss", num_hidden_layers=1)
    moe_block(model).forward = lambda hidden: (hidden, None)
    with LoadMonitor(model), pytest.raises(moepatch.MoepatchError, match="replaced the MoE blocks"):
        model(**batch)
