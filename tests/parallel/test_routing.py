"""The routing tools, which see each rank's tokens with the layer's own ids, on expert-parallel models."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moepatch import routing
from moepatch.parallel import exchange
from tests.parallel.harness import assert_ran, assert_same, backward, batch, build, gradients, split
from tests.parallel.ranks import on_ranks

CASES = [
    pytest.param("qwen3_moe", 8, {"ep": 2, "fsdp": "all"}, "after", id="ep2-fsdp2"),
    pytest.param("gpt_oss", 8, {}, "before", id="ep4"),
]


def steered(family, experts, layout, order, attach):
    """The parallel model and its handle, then one process's. The tool comes before or after the split."""
    model, alone = build(family, experts), build(family, experts)
    handle = attach(model) if order == "before" else None
    split(model, **layout).gradient_checkpointing_enable({"use_reentrant": False})
    return model, handle or attach(model), alone, attach(alone)


@on_ranks(4)
@pytest.mark.parametrize(("family", "experts", "layout", "order"), CASES)
def test_load_statistics_capacity_and_router_losses(family, experts, layout, order):
    config = routing.RoutingConfig(capacity_factor=0.75, balance_loss=0.1, z_loss=0.01, expert_grad_scale=0.5)

    def attach(model):
        return routing.LoadMonitor(model), routing.configure(model, config)

    model, (monitor, _), alone, (expected_monitor, _) = steered(family, experts, layout, order, attach)
    backward(model), backward(alone, alone=True)
    assert_same(gradients(model), gradients(alone))
    (load,), (expected,) = monitor.read().values(), expected_monitor.read(local=True).values()
    assert load.counts.shape == (2, experts) and load.dropped.all()
    assert torch.equal(load.counts, expected.counts) and torch.equal(load.dropped, expected.dropped)
    assert_ran(model, "reference")


@on_ranks(4)
@pytest.mark.parametrize(("family", "experts", "layout", "order"), CASES)
def test_replay(family, experts, layout, order):
    model, _, alone, _ = steered(family, experts, layout, order, lambda model: None)

    def recorded(one, rank):
        with torch.no_grad(), routing.record(one) as recording:
            one(**batch(one, rank))
        return recording.ids

    assert torch.equal(recorded(model, dist.get_rank()), recorded(alone, dist.get_rank()))
    for one, ranks in ((model, [dist.get_rank()]), (alone, range(4))):
        for rank in ranks:
            with routing.replay(one, (recorded(one, rank) + 3) % experts):  # mostly another rank's experts
                loss = one(**batch(one, rank)).loss
            (loss / len(ranks)).backward()
    assert_same(gradients(model), gradients(alone))
    free = build(family, experts)
    backward(free, alone=True)
    with pytest.raises(AssertionError):
        assert_same(gradients(model), gradients(free))


@on_ranks(2)
def test_dropped_slots_do_not_travel():
    model = split(build("gpt_oss"), dispatcher="eager")
    monitor, _ = routing.LoadMonitor(model), routing.configure(model, routing.RoutingConfig(capacity_factor=0.5))
    ids = batch(model, dist.get_rank())["input_ids"]
    with mock.patch.object(exchange, "all_to_all", wraps=exchange.all_to_all) as all_to_all:
        model(input_ids=ids)
    (load,) = monitor.read(local=True).values()
    sent = [len(call.args[0]) for call in all_to_all.call_args_list[1::3]]  # between the counts and the way back
    assert load.dropped.all() and sent == (load.counts.sum(1) - load.dropped).tolist()
