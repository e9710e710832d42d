"""Under any checkpointer, a tool gives the result of a run without one, or raises."""

import functools
import gc

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from moepatch import MoepatchError
from moepatch.patching.gates import satisfies
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay, towers
from tests.machine import DEVICE
from tests.routing import checkpointers as ways
from tests.routing.checkpointers import Rerun, by_hooks, layers, non_reentrant, reentrant, whole
from tests.routing.harness import EVERY_FAMILY, assert_same, build, gradients, random_ids, traces, two_layers

LOSSES = RoutingConfig(balance_loss=0.3, z_loss=0.05)
EVERYTHING = RoutingConfig(balance_loss=0.3, z_loss=0.05, capacity_factor=0.8, jitter=0.3, weight_norm=2)
STEERING = {
    "replay": lambda model: replay(model, random_ids(2, 7, 2)),
    "losses": lambda model: configure(model, LOSSES),
    "capacity": lambda model: configure(model, RoutingConfig(capacity_factor=0.5)),
    "jitter": lambda model: configure(model, RoutingConfig(jitter=0.3)),
}
FOLLOWED = {
    "transformers_reentrant": ways.transformers(True),
    "transformers": ways.transformers(False),
    "layers_reentrant": layers(reentrant),
    "tower_reentrant": ways.tower(reentrant),
    "model_reentrant": whole(reentrant),
    "model": whole(non_reentrant),
    "wrapper_reentrant": ways.wrapped("mlp", True),
    "wrapper_on_experts": ways.wrapped("mlp.experts", False),
    "composable": ways.composed(""),
    "selective_products": layers(ways.products),
    "selective_sums": layers(ways.sums),
    "selective_sums_model": whole(ways.sums),
    "reentrant_twice": whole(ways.nest(reentrant, reentrant)),
    "reentrant_around_layers": ways.both(whole(reentrant), layers(non_reentrant)),
    "around_reentrant_layers": ways.both(whole(non_reentrant), layers(reentrant)),
    "offloaded": whole(ways.offloaded),
    "offloaded_layers": ways.both(whole(ways.offloaded), layers(non_reentrant)),
    "offloaded_reentrant_layers": ways.both(whole(ways.offloaded), layers(reentrant)),
}
REFUSED = {
    "function_layers": (layers(Rerun.apply), "Rerun"),
    "function_model": (whole(Rerun.apply), "Rerun"),
    "function_without_context": (whole(ways.RerunWithoutContext.apply), "RerunWithoutContext"),
    "function_renamed": (whole(ways.RerunRenamed.apply), "RerunRenamed"),
    "function_without_a_frame": (whole(ways.frameless(Rerun)), "Rerun"),
    "function_with_gradients": (layers(ways.RerunWithGradients.apply), "RerunWithGradients"),
    "function_around_torch": (whole(ways.nest(Rerun.apply, reentrant)), "Rerun"),
    "function_inside_torch": (ways.both(whole(reentrant), layers(Rerun.apply)), "Rerun"),
    "hooks_layers": (layers(by_hooks), "rerun_and_unpack"),
    "hooks_around_torch": (ways.both(whole(by_hooks), layers(non_reentrant)), "rerun_and_unpack"),
    "hooks_around_reentrant": (ways.both(whole(by_hooks), layers(reentrant)), "rerun_and_unpack"),
    "hooks_around_offloading": (ways.both(layers(by_hooks), ways.part("mlp", ways.copied)), "rerun_and_unpack"),
}


@pytest.fixture(autouse=True)
def graphs_are_freed(torch_is_left_as_found):
    """A traceback holds its graph in a cycle, and with it the hooks."""
    yield
    if towers._hooked:
        # A GPU's autograd thread reports an error before it lets go of the graph. It has by the end of its next task.
        torch.ones((), device=DEVICE, requires_grad=True).exp().backward()
        gc.collect()


def prepared(arrange=None):
    model, batch = two_layers()
    model.set_attn_implementation("eager")  # on a GPU, SDPA refuses a mask that `save_on_cpu` has made contiguous
    if arrange is not None:
        arrange(model)

    def forward(factor=1, x=None):
        x = model.model.embed_tokens(batch["input_ids"]) if x is None else x
        rest = {"attention_mask": batch["attention_mask"], "labels": batch["labels"], "use_cache": False}
        return model(inputs_embeds=factor * x, **rest)[0]

    torch.manual_seed(1)
    return model, forward


def leaf(model):
    return torch.randn(2, 7, model.config.hidden_size, device=model.device, requires_grad=True)


@functools.cache
def with_every_tool(name, chosen):
    """A free forward and two steered ones, and their backward after the tools are gone."""
    model, forward = prepared(FOLLOWED.get(name))
    loss = forward(2)
    with (
        configure(model, EVERYTHING) as controls,
        STEERING["replay"](model) as replaying,
        LoadMonitor(model) as monitor,
    ):
        steered = forward() + 2 * forward(-1)
        loss = loss + (controls.add_to(steered, 0.25) if chosen else steered)
    result = gradients(model, loss)
    result.update({key: torch.tensor(value) for key, value in controls.losses().items()})
    return {**result, "counts": monitor.read()["model"].counts.float(), "mismatch": replaying.mismatch_by_layer}


@pytest.mark.parametrize("chosen", [False, True], ids=["own_loss", "add_to"])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_followed_checkpointer_changes_nothing(name, chosen):
    assert_same(with_every_tool(name, chosen), with_every_tool(None, chosen))


@pytest.mark.parametrize(
    ("name", "tool", "removed"),
    [
        *((name, "replay", True) for name in REFUSED),
        *((name, tool, False) for name in ("function_model", "hooks_layers") for tool in STEERING),
    ],
)
def test_another_checkpointer_is_refused_by_name(name, tool, removed):
    arrange, cause = REFUSED[name]
    model, forward = prepared(arrange)
    with pytest.raises(MoepatchError, match=f"{cause}.*other than torch"), STEERING[tool](model) as handle:
        loss = forward()
        if removed:
            handle.remove()
        loss.backward()
    loss = None


def test_a_function_that_hides_whether_it_has_a_backward_is_refused():
    model, forward = prepared(whole(ways.RerunDetached.apply))
    with pytest.raises(MoepatchError, match=r"RerunDetached.*other than torch"), STEERING["replay"](model):
        forward()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", REFUSED)
def test_observers_and_forwards_without_gradients_work_under_any_checkpointer(name):
    if name.startswith("hooks") and satisfies(transformers.__version__, "<5"):
        pytest.skip("watching changes what this block saves")
    results = []
    for arrange in (None, REFUSED[name][0]):
        model, forward = prepared(arrange)
        with LoadMonitor(model) as monitor:
            with record(model) as recording:
                result = gradients(model, forward())
            with STEERING["replay"](model), torch.no_grad():
                result["replayed"] = forward(-1)
        counts = [monitor.read(evaluation=evaluation)["model"].counts for evaluation in (False, True)]
        results.append({**result, "ids": recording.ids.float(), "counts": torch.stack(counts).float()})
    assert_same(*results)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_monitor_under_hooks_that_rerun_is_exact_or_raises(family):
    model, batch = build(family)

    def run():
        torch.manual_seed(1)
        return model(**batch).loss

    expected = gradients(model, run())
    try:
        with LoadMonitor(model):
            loss = by_hooks(run)
        assert_same(gradients(model, loss), expected)
    except MoepatchError as error:
        assert "rerun_and_unpack" in str(error)


@pytest.mark.parametrize("checkpointer", [Rerun.apply, by_hooks])
def test_a_block_that_is_called_on_its_own_is_refused_too(checkpointer):
    model, _ = prepared()
    block, x = model.model.layers[0].mlp, leaf(model)
    if checkpointer is by_hooks:  # the routing weights then have no graph
        x = x.detach()
        block.gate.requires_grad_(False)
    with pytest.raises(MoepatchError, match="other than torch"):
        with STEERING["jitter"](model):
            out = checkpointer(lambda x: first(block(x)), x)
        out.sum().backward()
    out = None


def first(output):
    return output[0] if isinstance(output, tuple) else output


def test_the_hooks_that_outlast_a_tool_go_with_the_graph():
    model, forward = prepared(whole(ways.offloaded))
    free = forward().detach()
    before = traces(model)
    with STEERING["capacity"](model):
        loss = forward()
    assert torch.equal(forward(), free)
    loss.backward()
    del loss
    assert traces(model) == before


@pytest.mark.parametrize("checkpointer", [reentrant, non_reentrant])
def test_add_to_inside_a_checkpoint_claims_its_own_forward(checkpointer):
    results = []
    for run in (ways.plain, checkpointer):
        model, forward = prepared()
        x = leaf(model)
        with configure(model, LOSSES) as controls:
            inside = run(lambda x: controls.add_to(forward(1, x), 0.25), x)  # noqa: B023
            later = forward(-1)
            inside.backward()
            results.append(gradients(model, controls.add_to(later, 3)))
    assert_same(*results)


@pytest.mark.parametrize("checkpointer", [reentrant, non_reentrant, Rerun.apply])
@pytest.mark.parametrize("tool", ["replay", "capacity"])
def test_a_tool_that_is_attached_inside_a_checkpoint_is_refused(tool, checkpointer):
    model, forward = prepared()

    def function(x):
        with STEERING[tool](model):
            return forward(1, x)

    with pytest.raises(MoepatchError, match=r"outside the checkpoint|other than torch"):
        checkpointer(function, leaf(model)).backward()


@pytest.mark.parametrize("tool", ["replay", "losses"])
@pytest.mark.parametrize(("name", "checkpointer"), [("gate", reentrant), ("experts", non_reentrant)])
def test_a_checkpoint_between_router_and_experts_is_refused(name, checkpointer, tool):
    model, forward = prepared(ways.part(f"mlp.{name}", checkpointer))
    with pytest.raises(MoepatchError, match="separates the router"), STEERING[tool](model):
        forward().backward()


@pytest.mark.parametrize("name", ["mlp.gate", "mlp.experts"])
def test_a_composable_checkpoint_that_comes_after_the_tool(name):
    results = []
    for checkpointed in (False, True):
        model, forward = prepared()
        with configure(model, RoutingConfig(jitter=0.3, capacity_factor=0.5)):
            if checkpointed:
                ways.composed(name)(model)
            results.append(gradients(model, forward()))
    assert_same(*results)


def test_a_reentrant_checkpoint_under_no_grad_counts_as_evaluation():
    model, forward = prepared(whole(reentrant))
    with LoadMonitor(model) as monitor, torch.no_grad(), pytest.warns(match="requires_grad"):
        forward()
    assert monitor.read()["model"].tokens.tolist() == [0, 0]
    assert monitor.read(evaluation=True)["model"].tokens.tolist() == [12, 12]


def test_no_grad_inside_a_reentrant_checkpoint():
    results = []
    for run in (ways.plain, reentrant):
        model, forward = prepared()
        function = lambda x: forward(1, x) * torch.no_grad()(forward)(-1, x)  # noqa: B023, E731
        with STEERING["replay"](model):
            results.append(gradients(model, run(function, leaf(model))))
    assert_same(*results)
    with pytest.raises(MoepatchError, match="under no_grad inside"), LoadMonitor(model):
        reentrant(function, leaf(model)).backward()


def test_a_recomputation_outside_a_backward_is_not_counted():
    model, forward = prepared()
    with LoadMonitor(model) as monitor:
        loss = non_reentrant(lambda x: forward(1, x).exp(), leaf(model))
        assert loss.grad_fn._saved_result == loss
    assert monitor.read()["model"].tokens.tolist() == [12, 12]


def test_other_dispatch_modes_still_see_the_tools_under_selective_checkpointing():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket)
            return func(*args, **(kwargs or {}))

    seen, (model, forward) = set(), prepared(layers(ways.sums))
    with STEERING["capacity"](model), Seen():
        forward()
    assert torch.ops.aten.searchsorted in seen
