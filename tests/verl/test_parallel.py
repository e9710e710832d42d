"""MOEPATCH_EXPERT_PARALLEL in real verl on CPU ranks, against the same engine without moepatch."""

import importlib
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
import transformers

import moepatch
from tests.machine import python
from tests.parallel.harness import assert_ran, assert_same, gathers, weights
from tests.parallel.ranks import on_ranks
from tests.verl.launch import write_models

needs_verl = pytest.mark.elsewhere(not importlib.util.find_spec("verl"), reason="run by .ci/verl")
ENGINE = "tests.verl.parallel_engine"
ON_EXPERTS = {
    "lora_rank": 3,
    "lora_alpha": 3,
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def in_verl(ranks=None):
    return lambda test: needs_verl(on_ranks(ranks, preload=ENGINE)(test))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_models(folder)
    for name, settings in {"two_experts": {"num_experts": 2}, "dense": {"mlp_only_layers": [0, 1]}}.items():
        config = transformers.AutoConfig.from_pretrained(folder / "moe", **settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(folder / "moe").save_pretrained(folder / name)
    return folder


def difference(after, before):
    return {name: after[name] - before[name] for name in before}


@in_verl()
@pytest.mark.parametrize(
    ("ranks", "degree", "model", "settings"),
    [
        pytest.param(2, 2, "sparse", {"param_offload": True, "optimizer_offload": True}, id="ep2"),
        pytest.param(4, 2, "two_experts", {}, id="ep2-fsdp2"),
        pytest.param(4, 2, "moe", {"fsdp_size": 2}, id="ep2-replicas2"),
    ],
)
def test_clipped_steps_and_weight_sync(models, ranks, degree, model, settings):
    verl, runs = importlib.import_module(ENGINE), []
    for hook in (False, True):
        worker = verl.worker(models / model, degree, hook=hook, **settings)
        before = verl.synced(worker)
        seen = {"log_probs": verl.log_probs(worker), "norms": torch.stack([verl.train(worker, i) for i in range(2)])}
        shards = [(name, shard, spec.placements) for name, shard, spec in worker.engine.get_per_tensor_param_shard()[0]]
        runs.append((before, {**seen, **difference(verl.synced(worker), before)}, shards))
    (stock_before, stock, stock_shards), (before, ours, shards) = runs
    assert list(before) == list(stock_before) and "model.layers.1.mlp.experts.1.down_proj.weight" in before
    assert all(torch.equal(before[name], stock_before[name]) for name in before)
    assert stock["norms"].min() > 0.1, "clipping is not active"
    assert_same(ours, stock)
    for (name, shard, placements), theirs in zip(shards, stock_shards, strict=True):
        assert (name, placements) == theirs[::2]
        torch.testing.assert_close(shard, theirs[1])
    assert_ran(worker.engine.module, "reference")
    assert {row["ranks"] for row in moepatch.status(worker.engine.module).to_dict()["parallel"]} == {degree}


@in_verl()
@pytest.mark.parametrize(
    ("ranks", "saved_at", "resumed_at", "lora"), [(2, 2, [2, 1], None), (4, 2, [4], None), (4, 2, [4, 1], ON_EXPERTS)]
)
def test_checkpoints_are_verl_s_own(models, tmp_path, ranks, saved_at, resumed_at, lora):
    """Degree 1 stands for verl without moepatch."""
    verl = importlib.import_module(ENGINE)
    worker = verl.worker(models / "moe", saved_at, "AdamW", lora, hook=saved_at > 1)
    verl.train(worker, 0)
    worker.save_checkpoint(str(tmp_path), global_step=1)
    saved = weights(worker.engine.module)
    verl.train(worker, 1)
    expected = difference(weights(worker.engine.module), saved)
    for degree in resumed_at:
        worker = verl.worker(models / "moe", degree, "AdamW", lora, hook=degree > 1)
        worker.load_checkpoint(str(tmp_path))
        assert all(torch.equal(weight, saved[name]) for name, weight in weights(worker.engine.module).items())
        verl.train(worker, 1)
        assert_same(difference(weights(worker.engine.module), saved), expected)
    if dist.get_rank() == 0:
        merged = verl.merged(tmp_path)
        for name, weight in saved.items():
            assert torch.equal(merged[name], weight.bfloat16()), name
    if dist.get_rank() == 0 and not lora:
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface", dtype=torch.float32)
        for name, weight in saved.items():
            assert torch.equal(exported.get_parameter(name), weight), name


@in_verl(2)
@pytest.mark.parametrize("forward_prefetch", [False, True])
def test_layers_prefetch_one_another(models, forward_prefetch):
    verl = importlib.import_module(ENGINE)
    worker = verl.worker(models / "sparse", 2, forward_prefetch=forward_prefetch)
    with gathers() as events:
        verl.train(worker, 0)
    forward, backward = ["0", "0.experts", "1", "1.experts"], ["1", "1.experts", "0", "0.experts"]
    assert events[:12] == [*forward, "sync", "sync", *backward, "sync", "sync"]


@in_verl(2)
def test_the_asynchronous_trainers_go_back_to_older_weights(models):
    verl, shards = importlib.import_module(ENGINE), importlib.import_module("verl.utils.fsdp_utils")
    worker = verl.worker(models / "moe", 2)
    before, saved = weights(worker.engine.module), shards.fsdp2_sharded_save_to_cpu(worker.engine.module)
    # On a CPU what verl saves is the parameters' own memory.
    state = {name: (shard.clone(), spec) for name, (shard, spec) in saved[0].items()}
    verl.train(worker, 0)
    shards.fsdp2_sharded_load_from_cpu(worker.engine.module, state, saved[1])
    assert all(torch.equal(weight, before[name]) for name, weight in weights(worker.engine.module).items())


@in_verl(2)
def test_adapters_on_attention(models):
    verl, runs = importlib.import_module(ENGINE), []
    for hook in (False, True):
        lora = {"lora_rank": 4, "target_modules": ["q_proj", "o_proj"], "lora": {"merge": True}}
        worker = verl.worker(models / "sparse", 2, model=lora, hook=hook)
        runs.append({"norms": torch.stack([verl.train(worker, i) for i in range(2)]), **weights(worker.engine.module)})
        assert len(verl.synced(worker)) > 10
    assert_same(runs[1], runs[0])
    assert_ran(worker.engine.module, "reference")


@in_verl()
@pytest.mark.parametrize(
    ("ranks", "lora"),
    [(2, {"lora_rank": 3, "lora_alpha": 3, "target_modules": "all-linear"}), (4, ON_EXPERTS)],
    ids=["all-linear", "ep2-fsdp2"],
)
def test_adapters_on_the_experts(models, ranks, lora):
    """B starts at zero, so A moves only in the second step."""
    verl, runs, merged = importlib.import_module(ENGINE), [], []
    for hook in (False, True):
        worker = verl.worker(models / "moe", 2, model=lora, hook=hook)
        before = verl.synced(worker, base_sync_done=True)
        norms = torch.stack([verl.train(worker, i) for i in range(2)])
        adapter = verl.synced(worker, base_sync_done=True, layered_summon=True)
        seen = {"norms": norms, **difference(adapter, before), **verl.synced(worker)}
        worker.engine.model_config.lora["merge"] = True
        merged.append(verl.synced(worker))
        with worker.engine.disable_adapter():
            seen["reference"] = verl.log_probs(worker)
        runs.append({**seen, "log_probs": verl.log_probs(worker)})
    assert sum("experts" in name and "lora_" in name for name in adapter) == 4
    assert_same(runs[1], runs[0])
    torch.testing.assert_close(merged[1], merged[0])
    assert_ran(worker.engine.module, "reference")


@in_verl(2)
def test_a_job_stops_where_the_setting_cannot_take_effect(models):
    verl = importlib.import_module(ENGINE)
    cases = {
        "needs strategy=fsdp2 for every model of the job, and one has strategy=fsdp$": {"strategy": "fsdp"},
        "must divide the 2 ranks": {"degree": 4},
        "has no experts modules": {"path": models / "dense"},
        "enable_activation_offload": {"model": {"enable_activation_offload": True}},
    }
    for cause, settings in cases.items():
        with pytest.raises(moepatch.OptionError, match=f"MOEPATCH_EXPERT_PARALLEL=. cannot take effect: .*{cause}"):
            verl.worker(**{"path": models / "sparse", "degree": 2, **settings})


@in_verl(2)
def test_critics(models):
    verl = importlib.import_module(ENGINE)
    for model, layers in (("moe", 1), ("dense", 0)):
        critic = verl.worker(models / model, 2, model_type="value_model").engine.module
        assert len(moepatch.status(critic).to_dict().get("parallel", ())) == layers


@in_verl(2)
def test_ray_workers_are_told():
    importlib.import_module(ENGINE)
    importlib.import_module("moepatch.integrations.verl.hook").turn_on()
    runtime_environment = importlib.import_module("verl.trainer.constants_ppo").get_ppo_ray_runtime_env
    os.environ["MOEPATCH_STRICT"] = "1"
    assert "MOEPATCH_STRICT" not in runtime_environment()["env_vars"]
    os.environ["MOEPATCH_EXPERT_PARALLEL"] = "8"
    assert runtime_environment()["env_vars"].items() >= {("MOEPATCH_STRICT", "1"), ("MOEPATCH_EXPERT_PARALLEL", "8")}


@pytest.mark.parametrize("value", ["two", "-2", "2.0"])
def test_a_bad_value_stops_the_hook(value):
    result = python("-c", "import moepatch.verl", MOEPATCH_EXPERT_PARALLEL=value)
    assert result.returncode == 1
    assert f"MOEPATCH_EXPERT_PARALLEL must be a number of ranks, such as 8, not {value!r}" in result.stderr
