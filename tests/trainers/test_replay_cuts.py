"""A part whose MoE block must run as ordinary code: what comes before the block is replayed, and so are its experts."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import moepatch
from moepatch import routing
from moepatch.cuda.replay.recording import Recording
from tests.trainers.harness import STACKED, assert_same, gradients, step, tokens, unreached
from tests.trainers.test_replay import (
    LAYER,
    PARTS,
    apply,
    assert_same_bits,
    counted,
    counts,
    model_of,
    one_by_one,
    seeded,
)

pytestmark = pytest.mark.elsewhere(not STACKED, reason="transformers 4 is not replayed")
CUT = PARTS + 1
"""Before the attention function, from there to the block, and the experts."""
IDS = tokens(shape=(1, 5))
BLOCK = f"{LAYER}.mlp"


def _sharpen(router, args, output):
    return output[0], output[1].square(), output[2]


def with_a_hook_on_the_router(**settings):
    model = model_of(**settings)
    model.get_submodule(f"{BLOCK}.gate").register_forward_hook(_sharpen)
    return model


def with_the_aux_loss(**settings):
    return model_of(output_router_logits=True, router_aux_loss_coef=1.0, **settings)


def assert_same_and_complete(ours, stock):
    assert [name for name in ours if ours[name] is None] == [name for name in stock if stock[name] is None]
    assert_same(ours, stock)


CASES = {
    "aux loss, adapters": (with_the_aux_loss, {}, CUT),
    "aux loss, all trained": (with_the_aux_loss, {"adapters": False}, CUT),
    # The forward that collects the logits has no gradients, and the one that has them collects nothing.
    "aux loss, reentrant": (with_the_aux_loss, {"adapters": False, "reentrant": True}, PARTS),
    "hook, reentrant": (with_a_hook_on_the_router, {"reentrant": True}, CUT),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bits_and_the_counts_of_the_statements_and_stocks_gradients(case):
    build, settings, replays = CASES[case]
    model = build(**settings)
    stock = seeded(model, ids=IDS)
    apply()
    with one_by_one():
        expected, expected_counts = seeded(model, ids=IDS), counts()
    moepatch.revert()
    apply()
    with counted("backward") as backward:
        ours = seeded(model, ids=IDS)
    assert (backward.call_count, counts(), unreached(model)) == (replays, expected_counts, {})
    assert_same_bits(ours, expected)
    assert_same(ours, stock)


# Without a gradient for the residual sum, the part before the block runs its statements again.
@pytest.mark.parametrize(("losses", "replays"), [("loss", CUT), ("aux_loss", 1), ("aux_loss logits", 1 + CUT)])
def test_router_logits_have_their_place_in_the_graph(losses, replays):
    """Each loss has its own backward. The aux loss does not reach the experts, so it runs no hook of theirs."""
    model = with_the_aux_loss(adapters=False)
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-1, 1))

    def results():
        model.zero_grad()
        output = model(input_ids=IDS, labels=IDS)
        output.router_logits[0].retain_grad()
        output.router_logits[0].register_hook(lambda grad: 3 * grad)
        for name in losses.split():
            output[name].square().sum().backward(retain_graph=True)
        return {"router": output.router_logits[0].grad, **gradients(model)}

    stock = results()
    apply()
    with counted("backward") as backward:
        assert_same_and_complete(results(), stock)
    assert (backward.call_count, unreached(model)) == (replays, {})


def test_the_routing_tools_keep_the_replays():
    model = model_of()
    config = routing.RoutingConfig(z_loss=0.1, balance_loss=0.1, weight_norm=2, expert_grad_scale=0.5)
    with routing.configure(model, config):
        stock = step(model, IDS)
        apply()
        with counted("backward") as backward:
            assert_same(step(model, IDS), stock)
    assert (backward.call_count, unreached(model)) == (CUT, {})


def test_another_hook_on_the_experts_steps_them_down():
    model = model_of(adapters=False)
    model.get_submodule(f"{BLOCK}.experts").register_forward_hook(lambda module, args, output: output.tanh())
    stock = step(model, IDS)
    apply()
    with counted("backward") as backward:
        assert_same(step(model, IDS), stock)
    assert backward.call_count == CUT - 1 and unreached(model)[LAYER].endswith("its experts have a hook")


def test_a_checkpoint_inside_the_block():
    model = model_of(adapters=False)
    block = model.get_submodule(BLOCK)
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    stock = step(model, IDS)
    apply()
    assert_same(step(model, IDS), stock)
    assert "its mlp has a hook or a forward of its own" in unreached(model)[LAYER]


def test_a_hook_that_tries_the_experts_in_the_forward_alone():
    model = model_of(adapters=False)
    block = model.get_submodule(BLOCK)

    @torch.no_grad()
    def hook(router, args, output):
        if torch._C._current_graph_task_id() == -1:
            block.experts(args[0], output[2], output[1])

    block.gate.register_forward_hook(hook)
    stock = step(model, IDS)
    apply()
    assert_same(step(model, IDS), stock)


class _Around(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, **kwargs):
        return self.layer(x, **kwargs)


class _Checkpointed(_Around):
    def forward(self, x, **kwargs):
        return checkpoint(functools.partial(self.layer, **kwargs), x, use_reentrant=True)


@pytest.mark.parametrize(("name", "replays"), [(BLOCK, CUT), (LAYER, PARTS), ("around", PARTS), ("around", 0)])
def test_hooks_that_swap_a_weight_for_the_call(name, replays, monkeypatch):
    """The checkpoint is the test's own, since some releases leave the layer's hooks outside theirs."""
    model = model_of(adapters=False, reentrant=None)
    layer = model.get_submodule(LAYER)
    around = _Around(layer)
    module = around if name == "around" else model.get_submodule(name)
    model.model.layers[0] = _Checkpointed(around)
    if not replays:  # the backward then runs the statements again
        monkeypatch.setattr(Recording, "has_moved", lambda *_: True)
    weight = layer.mlp.experts.down_proj
    stored = weight.data
    module.register_forward_pre_hook(lambda *_: setattr(weight, "data", 2 * stored))
    module.register_forward_hook(lambda *_: setattr(weight, "data", stored))
    stock = step(model, IDS)
    apply()
    with counted("backward") as backward:
        assert_same(step(model, IDS), stock)
    assert backward.call_count == replays


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
def test_a_backward_by_the_statements_after_the_experts_input_was_overwritten():
    model = model_of()  # whose router is frozen, so stock does not save that input
    model.config._attn_implementation = "eager"
    model.get_submodule(BLOCK).register_forward_hook(lambda block, args, output: args[0].add_(output))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def results():
        with set_checkpoint_early_stop(False):
            loss = model(input_ids=IDS, labels=IDS).loss
        return dict(zip(trained, torch.autograd.grad(loss, [*trained.values()], create_graph=True), strict=True))

    stock = results()
    moepatch.apply(backend="triton", disable="loss")
    with counted("forward") as forward:
        assert_same(results(), stock)
    assert forward.call_count == CUT


def test_experts_whose_backward_never_comes_keep_nothing_alive():
    model, seen = with_the_aux_loss(adapters=False), []
    model.get_submodule(f"{BLOCK}.gate").register_forward_pre_hook(lambda _, args: seen.append(weakref.ref(args[0])))
    apply()
    gc.disable()
    try:
        with counted("start") as start:
            model(input_ids=IDS, labels=IDS).aux_loss.backward()
        assert start.call_count == CUT
        start.reset_mock()
        assert [reference() for reference in seen] == [None, None]
    finally:
        gc.enable()
