"""From the meta device, through `torch.distributed.checkpoint` at another degree, to plain transformers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from tests.parallel.harness import (
    FAMILIES,
    assert_same,
    backward,
    batch,
    build,
    experts_of,
    sgd_updates,
    split,
    weights,
)
from tests.parallel.ranks import on_ranks

EP4, EP2_FSDP2 = {}, {"ep": 2, "fsdp": "all"}


def on_meta(family, experts, layout):
    """Split while it has no memory, and then given memory that holds NaN."""
    whole = build(family, experts)
    buffers = dict(whole.named_buffers())
    with torch.device("meta"):
        model = type(whole)(whole.config)
    split(model, **layout)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device="cpu")
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    return model


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-2)  # a small eps would magnify rounding


def step(model, optimizer, number, alone=False):
    backward(model, number, alone)
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(4)
@pytest.mark.parametrize(
    ("family", "experts", "saved", "resumed"),
    [
        ("qwen3_moe", 8, EP4, EP2_FSDP2),
        ("qwen3_moe", 2, EP4, EP2_FSDP2),
        ("gpt_oss", 2, EP2_FSDP2, EP4),
    ],
    ids=["ep4-ep2", "width2-ep2", "ep2-width2"],
)
def test_resuming_at_another_degree(tmp_path, family, experts, saved, resumed):
    alone, model = build(family, experts), split(build(family, experts), **saved)
    expected_optimizer, optimizer = adam(alone), adam(model)
    step(alone, expected_optimizer, 0, alone=True), step(model, optimizer, 0)
    dcp.save(
        dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path
    )
    before, expected_before = weights(model), weights(alone)

    model = on_meta(family, experts, resumed)
    optimizer = adam(model)
    model_state, optimizer_state = states.get_state_dict(model, optimizer)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)
    states.set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    assert all(torch.equal(weight, before[name]) for name, weight in weights(model).items())
    step(alone, expected_optimizer, 1, alone=True), step(model, optimizer, 1)
    assert_same(
        {name: weight - before[name] for name, weight in weights(model).items()},
        {name: weight - expected_before[name] for name, weight in weights(alone).items()},
    )


@on_ranks(4)
@pytest.mark.parametrize(
    ("family", "experts", "layout"), [(FAMILIES[0], 2, EP4), (FAMILIES[1], 8, EP4), (FAMILIES[2], 8, EP2_FSDP2)]
)
def test_loading_from_one_rank_and_exporting(tmp_path, family, experts, layout):
    alone, model = build(family, experts), on_meta(family, experts, layout)
    assert all(p.to_local().numel() * 4 == p.numel() for module in experts_of(model) for p in module.parameters())
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, alone.state_dict() if dist.get_rank() == 0 else {}, options=options)
    assert_same(sgd_updates(model, steps=1), sgd_updates(alone, alone=True, steps=1))

    trained = weights(model)
    full = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(tmp_path, state_dict=full, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    plain = type(alone).from_pretrained(tmp_path)
    assert all(torch.equal(weight, trained[name]) for name, weight in weights(plain).items())
    with torch.no_grad():
        inputs = batch(plain, dist.get_rank())
        assert_same({"logits": model.eval()(**inputs).logits}, {"logits": plain(**inputs).logits})
    assert "moepatch" not in (tmp_path / "config.json").read_text()
