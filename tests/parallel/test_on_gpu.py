"""One rank over NCCL: the real collectives and the real kernels."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moepatch
from moepatch.measure import speed
from moepatch.measure.presets import PRESETS
from moepatch.parallel import Plan, clip_grad_norm_, expert_parallelize
from moepatch.patching import site
from tests.machine import DEVICE, HALF
from tests.models import zoo
from tests.parallel.harness import (
    assert_layer_matches,
    assert_ran,
    assert_same,
    build,
    call,
    experts_of,
    gradients,
    layers_of,
    random_ids,
)

pytestmark = [pytest.mark.gpu, zoo.only(">=5", "stacked experts")]
PRESET = PRESETS["small"]
DISPATCHERS = [("fused", "triton"), ("stages", "triton"), ("own_gate", "triton"), ("eager", "reference")]


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1, 1), mesh_dim_names=("fsdp", "ep"))
        dist.destroy_process_group()


@pytest.fixture
def pair(mesh):
    """The names "stages" and "own_gate" stand for `fused`."""

    def make(dispatcher, dtype):
        for counted in site._sites.values():
            counted.forget()
        stock = speed.build_layer(PRESET, dtype, DEVICE)
        stock.config._experts_implementation_internal = "eager"
        if dispatcher == "own_gate":
            stock.act_fn = torch.nn.Mish()
        plan = Plan(dispatcher="eager") if dispatcher == "eager" else Plan(stages=1 + (dispatcher == "stages"))
        return stock, expert_parallelize(copy.deepcopy(stock), mesh, plan)

    return make


def ids_for(tokens):
    return random_ids(tokens, PRESET.experts, PRESET.choices).to(DEVICE)


@pytest.mark.parametrize(("dispatcher", "backend"), DISPATCHERS)
def test_parity(pair, dispatcher, backend):
    stock, parallel = pair(dispatcher, torch.float32)
    ids = ids_for(300)
    ids[::2, 0], ids[::7] = PRESET.experts, -1
    assert_layer_matches(stock, parallel, [ids])
    for nothing in (ids[:0], ids[::7]):
        parallel.zero_grad()
        assert not any(t.any() for t in {**call(parallel, nothing, 0), **gradients(parallel)}.values())
    assert_ran(parallel, backend)


@pytest.mark.parametrize(
    ("dispatcher", "backend", "dtype"), [*[(*case, HALF) for case in DISPATCHERS], ("fused", "triton", torch.float16)]
)
def test_half_precision_is_close_and_repeats(pair, dispatcher, backend, dtype):
    stock, parallel = pair(dispatcher, dtype)
    exact, ids = copy.deepcopy(stock).float(), ids_for(4096)

    def run(layer):
        layer.zero_grad()
        return {**call(layer, ids, 0), **gradients(layer)}

    ours, theirs = run(parallel), run(stock)
    for name, truth in run(exact).items():
        assert (ours[name] - truth).norm() <= 1.5 * (theirs[name] - truth).norm(), name
    for _ in range(10):
        assert all(torch.equal(ours[name], again) for name, again in run(parallel).items())
    assert_ran(parallel, backend)


@pytest.mark.parametrize(("dispatcher", "backend"), DISPATCHERS)
def test_one_host_sync(pair, dispatcher, backend, monkeypatch):
    """`fused` waits for an event, which torch does not count as a sync."""
    _, parallel = pair(dispatcher, HALF)
    work = speed.layer_workload(parallel, PRESET, 4096, 0.5, True)
    torch.autograd.grad(work.forward(), work.inputs, work.upstream)
    waits = mock.Mock(wraps=torch.cuda.Event.synchronize)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits(event))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            out = work.forward()
        torch.cuda.set_sync_debug_mode("error")
        torch.autograd.grad(out, work.inputs, work.upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len([sync for sync in syncs if "cuda/streams.py" not in sync]) + waits.call_count == 1, syncs
    assert_ran(parallel, backend)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_step_under_fsdp_with_checkpointing(mesh, family):
    for counted in site._sites.values():
        counted.forget()
    alone, model = build(family), expert_parallelize(build(family), mesh)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in [*experts_of(model), *layers_of(model), model]:
        fully_shard(module, mesh=mesh["fsdp"])
    for one in (alone, model):
        one(**zoo.text_batch(33)).loss.backward()
    norm, expected = clip_grad_norm_(model.parameters(), 0.1), torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    assert_same({"norm": norm, **gradients(model)}, {"norm": expected, **gradients(alone)})
    torch.optim.AdamW(model.parameters()).step()
    assert_ran(model, "triton")
    assert not moepatch.status().to_dict()["environment"]["applied"]
