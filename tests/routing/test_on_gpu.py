"""No tool makes the host wait for the device."""

import contextlib

import pytest
import torch

import moepatch
from moepatch.routing import LoadMonitor, RoutingConfig, configure, record, replay
from tests.models.zoo import only
from tests.routing.harness import random_ids, two_layers

pytestmark = [pytest.mark.gpu, only(">=5", "the blocks of transformers 4 are not what is timed")]

CONTROLS = {
    "balance_loss": 0.01,
    "z_loss": 0.01,
    "capacity_factor": 0.8,
    "jitter": 0.01,
    "weight_norm": 2,
    "expert_grad_scale": 0.5,
}


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def prepared(checkpointing):
    """transformers waits for the device to build a causal mask, so syncs are allowed during just that."""
    moepatch.apply(strict=True, disable="loss")  # which waits once, for the number of labels
    model, batch = two_layers(checkpointing)
    batch["num_items_in_batch"] = (batch["labels"] != -100).sum()
    model.to(torch.bfloat16)(**batch).loss.backward()

    def step():
        mode = torch.cuda.set_sync_debug_mode
        hooks = [
            model.model.embed_tokens.register_forward_hook(lambda *_: mode("default")),
            model.model.rotary_emb.register_forward_hook(lambda *_: mode("error")),
        ]
        try:
            model(**batch).loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        assert torch.cuda.get_sync_debug_mode() == 2

    return model, step


@pytest.mark.parametrize("checkpointing", ["none", "reentrant", "non_reentrant"])
def test_monitor_record_and_replay(checkpointing):
    model, step = prepared(checkpointing)
    from_a_rollout = random_ids(2, 7, 2).cpu()
    with no_sync(), LoadMonitor(model) as monitor:
        with record(model) as recording:
            step()
        with replay(model, recording) as own:
            step()
        with replay(model, from_a_rollout) as other:
            step()
    assert monitor.read()["model"].tokens.tolist() == [36, 36]
    assert own.mismatch == 0 < other.mismatch


@pytest.mark.parametrize("name", CONTROLS)
def test_each_control(name):
    model, step = prepared("non_reentrant")
    with no_sync(), configure(model, RoutingConfig(**{name: CONTROLS[name]})), LoadMonitor(model) as monitor:
        step()
    assert bool(monitor.read()["model"].dropped.all()) == (name == "capacity_factor")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
