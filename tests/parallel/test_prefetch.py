"""When FSDP2 starts each gather under `set_fsdp_prefetch`, and that no gradient changes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moepatch
from moepatch.parallel import set_fsdp_prefetch
from tests.models import zoo
from tests.parallel.harness import backward, build, gathers, gradients, split
from tests.parallel.ranks import on_ranks

pytestmark = zoo.only(">=5", "stacked experts")


@on_ranks(4)
@pytest.mark.parametrize(
    ("family", "reentrant"), [("qwen3_moe", None), ("qwen3_moe", False), ("qwen3_moe", True), ("qwen3_vl_moe", False)]
)
def test_the_next_layer_is_on_its_way_before_the_host_waits(family, reentrant):
    runs = []
    for prefetch in (False, True):
        model = split(build(family, num_hidden_layers=3), ep=2, fsdp="all")
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if prefetch:
            set_fsdp_prefetch(model)
        backward(model, 0)
        with gathers() as events:
            backward(model, 1)
        runs.append((events, gradients(model)))
    (implicit, expected), (explicit, grads) = runs
    assert implicit[:9] == ["0", "0.experts", "sync", "1", "1.experts", "sync", "2", "2.experts", "sync"]
    assert explicit[:9] == ["0", "0.experts", "1", "1.experts", "sync", "2", "2.experts", "sync", "sync"]
    if reentrant is None:
        assert explicit[9:] == ["2", "2.experts", "1", "1.experts", "0", "0.experts"]
    elif not reentrant:
        assert explicit[9:] == ["2", "2.experts", "1", "1.experts", "sync", "0", "0.experts", "sync", "sync"]
    assert sorted(explicit) == sorted(implicit), "a gather is wasted"
    assert all(torch.equal(grads[name], expected[name]) for name in expected)


@on_ranks(4)
def test_a_reentrant_recomputation_around_fsdps_hooks_gathers_no_finished_layer():
    """As when `checkpoint` is given the sharded layer itself, which older transformers releases do."""
    runs = []
    for prefetch in (False, True):
        model = split(build(num_hidden_layers=3), ep=2, fsdp="all")
        if prefetch:
            set_fsdp_prefetch(model)
        model.model.layers = torch.nn.ModuleList(map(Recomputed, model.model.layers))
        with gathers() as events:
            backward(model)
        runs.append((sorted(events), gradients(model)))
    (implicit, expected), (explicit, grads) = runs
    assert explicit == implicit and explicit.count("2") == 2
    assert all(torch.equal(grads[name], expected[name]) for name in expected)


class Recomputed(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden, **kwargs):
        return checkpoint(lambda x: self.layer(x, **{**kwargs, "past_key_values": None}), hidden, use_reentrant=True)


@on_ranks(2)
def test_a_model_with_nothing_to_prefetch_is_refused():
    for model in (build(), split(build())):
        with pytest.raises(moepatch.OptionError, match="then fully_shard on each layer"):
            set_fsdp_prefetch(model)
    with pytest.raises(moepatch.OptionError, match="must be a Module"):
        set_fsdp_prefetch(None)
