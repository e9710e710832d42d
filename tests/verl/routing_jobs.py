"""Routing replay and load statistics in real verl, on two ranks. Each check that passes leaves a file.

The truth is a plain transformers model in the same process, steered by `tests.routing.harness.Stock`.
"""

import json
import os
from unittest import mock

import hydra
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from verl.utils.metric import reduce_metrics
from verl.workers.config import FSDPEngineConfig
from verl.workers.config.engine import EngineRouterReplayConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.losses import sft_loss
from verl.workers.utils.padding import no_padding_2_padding

import moepatch
from moepatch.integrations.verl import ahead, masks, routing_engine, transfers
from tests.routing.harness import Stock
from tests.trainers.harness import assert_same
from tests.verl import jobs
from tests.verl.flash import flash_attention
from tests.verl.jobs import ANSWER, FOLDER, MODELS, RANK, batch, jagged, sequences
from tests.verl.launch import HOOK

EXPERTS, TEMPERATURE = 4, 0.8
seen_gradients = []


def note_gradients(optimizer, args, kwargs):
    seen_gradients.append([p.grad.full_tensor().clone() for group in optimizer.param_groups for p in group["params"]])


def worker(mode, engine=None, model="sparse", **model_settings):
    config = jobs.worker_config(HOOK, model, **model_settings)
    settings = {
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "max_token_len_per_gpu": 16,  # two or three micro-batches, which verl reorders
        "infer_max_token_len_per_gpu": 24,
        "mixed_precision": {"param_dtype": "fp32"},
        "router_replay": EngineRouterReplayConfig(mode=mode),
    }
    config = type(config)(**{**vars(config), "engine_config": FSDPEngineConfig(**{**settings, **(engine or {})})})
    object.__setattr__(config.optimizer_config, "clip_grad", 1e9)
    made = TrainingWorker(config)
    made.set_loss_fn(lambda model_output, **rest: sft_loss(None, model_output, **rest))
    made.reset()
    return made


def plain(model="sparse"):
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS / model, attn_implementation="sdpa")


def from_a_rollout(rows):
    """Random experts. The last token of each sequence has no record, which verl fills with zeros."""
    generator = torch.Generator().manual_seed(len(rows[0]))
    ids = [torch.rand(len(row), 2, EXPERTS, generator=generator).argsort(-1)[..., :2].short() for row in rows]
    for row in ids:
        row[-1] = 0
    return ids


def truth(model, rows, ids=None):
    """Each sequence's log-probs of its next tokens, and what the routers did on it."""
    log_probs, stocks = [], []
    for row, forced in zip(rows, ids or [None] * len(rows), strict=True):
        free = None if forced is None else forced.masked_fill(forced.sum((1, 2), keepdim=True) == 0, -1)
        with moepatch.patched(disable="experts,router"), Stock(free, EXPERTS) as stock:
            logits = model(row[None]).logits[0, :-1] / TEMPERATURE
        log_probs.append(logits.log_softmax(-1).gather(1, row[1:, None])[:, 0])
        stocks.append(stock)
    return log_probs, stocks


def assert_log_probs(out, expected):
    assert_same({"": torch.cat([row[:-1] for row in out["log_probs"].unbind()])}, {"": torch.cat(expected).detach()})


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def r3(engine=None, **model_settings):
    trainer, model, rows = worker("R3", engine, **model_settings), plain(), sequences()
    ids = from_a_rollout(rows)
    log_probs, stocks = truth(model, rows, ids)

    def data(**settings):
        made = batch(**settings)
        made["routed_experts"] = jagged(ids)
        made["loss_mask"] = jagged([(torch.arange(len(row)) > 0).long() for row in rows])
        return made

    assert_log_probs(trainer.infer_batch(data(compute_loss=False)), log_probs)
    metrics = trainer.train_batch(data())["metrics"]
    (-torch.cat(log_probs).sum() / summed(torch.tensor(len(torch.cat(log_probs))))).backward()
    expected = {name: summed(parameter.grad) for name, parameter in model.named_parameters()}
    assert_same(dict(zip(expected, seen_gradients[-1], strict=True)), expected)

    used, free = (torch.cat([torch.stack(getattr(s, key), 1) for s in stocks]) for key in ("ids", "free"))
    counts = summed(torch.stack([layer.flatten().bincount(minlength=EXPERTS) for layer in used.unbind(1)]))
    tokens = summed(torch.tensor(len(used))).item()
    differed = summed((used.sort().values != free.sort().values).any(-1).sum()).item()
    assert metrics["routing/tokens"] == tokens
    assert metrics["routing/peak_to_mean_max"] == pytest.approx(counts.max().item() * EXPERTS / (2 * tokens))
    assert metrics["routing/replay_mismatch"] == pytest.approx(differed / (2 * (tokens - 2 * len(rows))))


def r3_packed_and_padded_to_a_bucket():
    r3({"pad_to_length": True, "pad_to_length_bucket": 32})


def r3_in_padded_rows():
    r3(use_remove_padding=False)


def r3_with_dense_ids_and_one_expert_for_each_token():
    """A zero is then expert 0, unless the position has one in every layer."""
    rows = [row[:5] for row in sequences()]
    ids = torch.tensor([[0, 1], [0, 0], [2, 0], [0, 0], [3, 1]], dtype=torch.uint8)[..., None].repeat(
        len(rows), 1, 1, 1
    )
    columns = {"input_ids": jagged(rows), "position_ids": jagged([torch.arange(5)] * len(rows)), "routed_experts": ids}
    columns["loss_mask"] = jagged([torch.ones_like(row) for row in rows])
    data = jobs.tensordict_utils.get_tensordict(columns, {"temperature": TEMPERATURE, "compute_loss": False})
    assert_log_probs(worker("R3", model="top_1").infer_batch(data), truth(plain("top_1"), rows, [*ids.short()])[0])


def r2_records_in_the_order_of_the_batch():
    for packed in (True, False):
        out = worker("R2", use_remove_padding=packed).infer_batch(batch(compute_loss=False))
        for recorded, stock in zip(out["routed_experts"].unbind(), truth(plain(), sequences())[1], strict=True):
            assert torch.equal(recorded.sort().values, torch.stack(stock.ids, 1).sort().values.short())


def r2_in_a_ppo_actor():
    settings = {
        "model.path": MODELS / "sparse",
        "model.external_lib": HOOK,
        "+model.override_config.attn_implementation": "sdpa",
        "actor.strategy": "fsdp2",
        "actor.use_dynamic_bsz": True,
        "actor.optim.optimizer": "SGD",
        "actor.optim.lr": 0.5,
        "actor.fsdp_config.use_torch_compile": False,
        "+actor.fsdp_config.mixed_precision.param_dtype": "fp32",
        "+actor.fsdp_config.router_replay.mode": "R2",
        "rollout.name": "vllm",
    }
    overrides = [f"{'+' * (key[0] == '+')}actor_rollout_ref.{key.lstrip('+')}={v}" for key, v in settings.items()]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        actor = ActorRolloutRefWorker(hydra.compose("ppo_trainer", overrides).actor_rollout_ref, "actor")
    actor.init_model()
    rows, out = sequences(), actor.compute_log_prob(batch(compute_loss=False))
    data = batch(global_batch_size=2 * len(rows), mini_batch_size=2 * len(rows), epochs=3)
    data["prompts"], data["responses"] = jagged([r[:-ANSWER] for r in rows]), jagged([r[-ANSWER:] for r in rows])
    data["response_mask"] = torch.ones(len(rows), ANSWER)
    data["advantages"] = torch.linspace(-1, 2, len(rows) * ANSWER).view(-1, ANSWER)
    data["old_log_probs"] = no_padding_2_padding(out["log_probs"], data)
    data["routed_experts"] = out["routed_experts"]
    metrics = actor.update_actor(data)["metrics"]
    # The routers drift as the policy learns, and the experts that run do not.
    first, _, last = metrics["routing/replay_mismatch"]
    assert first == 0 < last
    assert len(set(metrics["routing/entropy"])) == 1
    assert 0 < reduce_metrics(metrics)["routing/replay_mismatch"] < last


def r2_leaves_a_lora_reference_alone():
    trainer = worker("R2", lora_rank=2, target_modules=["q_proj"])
    assert "routed_experts" in trainer.infer_batch(batch(compute_loss=False))
    assert "routed_experts" not in trainer.infer_batch(batch(compute_loss=False, no_lora_adapter=True))


def ulysses():
    """Attention needs flash-attn to cross ranks, so these are not the model's real log-probs; the layout is real."""
    rows = [torch.arange(4, 4 + length) for length in (5, 8, 6)]  # the same on both ranks, and an odd total
    columns = {"input_ids": rows, "position_ids": [torch.arange(len(row)) for row in rows]}
    columns["loss_mask"] = [torch.ones_like(row) for row in rows]

    def data(**settings):
        tensors = {key: jagged(value) for key, value in columns.items()}
        return jobs.tensordict_utils.get_tensordict(tensors, {"temperature": TEMPERATURE, **settings})

    trainer = worker("R2", {"ulysses_sequence_parallel_size": 2})
    recorded = trainer.infer_batch(data(compute_loss=False))
    shared = [None if recorded is None else [row.clone() for row in recorded["routed_experts"].unbind()]]
    dist.broadcast_object_list(shared, 0)
    columns["routed_experts"] = shared[0]
    out = trainer.train_batch(data())
    if RANK == 0:
        assert out["metrics"]["routing/tokens"] == 19 and out["metrics"]["routing/replay_mismatch"] == 0


def bad_settings_are_named():
    trainer = worker("R3")
    with pytest.raises(moepatch.OptionError, match="enable_rollout_routing_replay=True"):
        trainer.infer_batch(batch(compute_loss=False))
    data = batch(compute_loss=False)
    data["routed_experts"] = jagged([row[1:] for row in from_a_rollout(sequences())])
    with pytest.raises(moepatch.OptionError, match="with the lengths"):
        trainer.infer_batch(data)
    with pytest.raises(moepatch.OptionError, match="must be R2, R3 or disabled, not 'R4'"):
        worker("disabled", {"router_replay": {"mode": "R4"}}).infer_batch(data)


def bad_ids_stop_the_step_before_its_backward():
    trainer, ids = worker("R3"), from_a_rollout(sequences())
    for row in ids:  # so that both ranks stop in the same micro-batch
        row[0, 1, 1] = EXPERTS
    for run in (trainer.infer_batch, trainer.train_batch):
        with (
            mock.patch.object(torch.Tensor, "backward", side_effect=AssertionError),
            pytest.raises(moepatch.OptionError, match=r"at \[0\], layer 1, name an expert outside 0 to 3"),
        ):
            run(batch().set("routed_experts", jagged(ids)))


def flash_attention_is_told_the_bounds():
    """Against the same engine where the hook does not know verl's code, and so leaves the steps to verl."""
    trainer = worker("R2", {"max_token_len_per_gpu": 24})
    trainer.engine.optimizer.param_groups[0]["lr"] = 0.0
    marked = []
    trainer.engine.module.model.register_forward_pre_hook(
        lambda _, args, kwargs: marked.append(hasattr(kwargs["position_ids"], masks.COUNTS_FROM_ZERO)), with_kwargs=True
    )

    def run():
        with flash_attention(trainer.engine.module) as calls:
            out = trainer.infer_batch(batch(compute_loss=False, calculate_entropy=True))
            loss = trainer.train_batch(batch().set("routed_experts", out["routed_experts"]))["metrics"]["loss"]
        columns = [out[key].values() for key in ("log_probs", "entropy", "routed_experts")]
        return calls, [*columns, torch.tensor([out["metrics"]["loss"], loss]), *seen_gradients[-1]]

    told, results = run()
    with mock.patch.dict(ahead._KNOWN, dict.fromkeys(ahead._KNOWN, "another")):
        found, expected = run()
    assert len(found) == 12 and told == [(bounds, longest, True) for bounds, longest, _ in found]
    assert not any(is_number for *_, is_number in found) and marked == [True] * 4 + [False] * 4
    assert all(map(torch.equal, results, expected))


def uploaded_columns_keep_their_shapes():
    data = batch()
    data["twin"], data["dense"] = data["input_ids"] + 1, torch.ones(len(data), 2)
    sent = transfers.upload_columns(data, torch.device("meta"))
    assert sent["temperature"] == TEMPERATURE and sent["dense"].is_meta and sent["twin"].offsets().is_meta
    assert sent["twin"].shape == sent["input_ids"].shape
    assert sent["input_ids"]._maybe_max_seqlen == max(map(len, sequences()))


def ids_may_have_holes_between_their_rows():
    padded, starts, lengths = torch.arange(40).view(2, 5, 2, 2), torch.tensor([0, 1]), torch.tensor([2, 3])
    ids = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert routing_engine._lengths_of(ids) == [2, 3]
    assert torch.equal(routing_engine._packed(ids, padded.device), torch.cat([padded[0, :2], padded[1, 1:4]]))


def nothing_is_added_unless_asked():
    del os.environ["MOEPATCH_VERL_LOAD"]
    trainer = worker("disabled")
    assert "routed_experts" not in trainer.infer_batch(batch(compute_loss=False))
    assert not [key for key in trainer.train_batch(batch())["metrics"] if "routing" in key]
    assert not hasattr(trainer.engine, "_moepatch_routing")


if __name__ == "__main__":
    register_optimizer_step_pre_hook(note_gradients)
    for name in json.loads(os.environ["JOB_CHECKS"]):
        globals()[name]()
        (FOLDER / f"{name}-passed-{RANK}").touch()
