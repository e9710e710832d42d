"""Two ranks, each with a batch of its own."""

import json

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moepatch.parallel import Plan, expert_parallelize
from moepatch.routing import LoadCallback, LoadMonitor, RoutingConfig, configure, replay
from tests.models.zoo import EXPERTS, only, text_batch
from tests.routing.harness import Stock, assert_same, gradients, random_ids, two_layers
from tests.trainers import harness
from tests.trainers.ranks import on_two_ranks, saved

BATCHES = (5, 9)


def stock_counts(length):
    """From the router logits that stock returns."""
    batch = text_batch(length)
    logits = two_layers()[0](**batch, output_router_logits=True).router_logits
    real = batch["attention_mask"].flatten().bool()
    return torch.stack([layer[real].topk(2).indices.flatten().bincount(minlength=EXPERTS) for layer in logits])


@on_two_ranks
def test_reading_sums_over_a_group_or_a_mesh():
    rank, counts = dist.get_rank(), [stock_counts(length) for length in BATCHES]
    model = torch.nn.parallel.DistributedDataParallel(two_layers("non_reentrant")[0], find_unused_parameters=True)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("alone", "both"))
    with LoadMonitor(model) as monitor:
        model(**text_batch(BATCHES[rank])).loss.backward()
        if rank == 0:
            model.module.eval()(**text_batch(BATCHES[0]))
    for group in (None, dist.group.WORLD, mesh, mesh["both"]):
        assert torch.equal(monitor.read(group)["model"].counts, sum(counts))
    for report in (monitor.read(local=True), monitor.read(mesh["alone"])):
        assert torch.equal(report["model"].counts, counts[rank])
    assert torch.equal(monitor.read(evaluation=True)["model"].counts, counts[0])
    assert torch.equal(monitor.read(cumulative=False)["model"].counts, sum(counts))
    assert not monitor.read(cumulative=False)["model"].counts.any()


@on_two_ranks
def test_balancing_over_ranks_under_fsdp_is_balancing_one_batch():
    whole, ids = text_batch(8), random_ids(2, 8, 2)
    whole["attention_mask"].fill_(1)
    whole["labels"] = whole["input_ids"]
    plain, rank = two_layers()[0], dist.get_rank()
    with Stock(force=ids.flatten(0, 1)) as stock:
        loss = plain(**whole).loss
    balance, z = stock.losses(whole)
    expected = gradients(plain, loss + 0.3 * balance + 0.05 * z)
    expected = {name: 0.5 * grad if ".experts." in name else grad for name, grad in expected.items()}
    config = RoutingConfig(balance_loss=0.3, balance_scope="ranks", z_loss=0.05, expert_grad_scale=0.5)
    for checkpointing in ("reentrant", "non_reentrant"):
        model = two_layers(checkpointing)[0]
        with configure(model, config):
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
            with replay(model, ids[rank : rank + 1]):
                loss = model(**{key: value[rank : rank + 1] for key, value in whole.items()}).loss
            loss.backward()
        assert_same(harness.gradients(model), expected)


@on_two_ranks
@only(">=5", "a list of experts is not sharded")
def test_every_tool_under_expert_parallelism():
    rank = dist.get_rank()
    batch, ids = text_batch(BATCHES[rank]), random_ids(2, BATCHES[rank], 2, seed=rank)
    config = RoutingConfig(balance_loss=0.3, z_loss=0.05, capacity_factor=0.7, weight_norm=2, expert_grad_scale=0.5)

    def run(model):
        with configure(model, config), LoadMonitor(model) as monitor:
            with replay(model, ids):
                loss = model(**batch).loss
            loss.backward()
        return harness.gradients(model), monitor.read()["model"]

    expected, load = run(two_layers()[0])
    for gradient in expected.values():
        dist.all_reduce(gradient.div_(2))
    assert load.dropped.all()
    for dispatcher in ("fused", "eager"):
        model = two_layers("non_reentrant")[0]
        expert_parallelize(model, init_device_mesh("cpu", (2,)), Plan(dispatcher=dispatcher))
        found, sharded = run(model)
        assert_same(found, expected)
        assert torch.equal(sharded.counts, load.counts) and torch.equal(sharded.dropped, load.dropped)


@on_two_ranks
def test_the_callback_logs_both_ranks_tokens_from_the_first():
    model, batch = two_layers()
    folder = saved(model, "callback")
    rows = [{key: value[row] for key, value in batch.items()} for row in (0, 1)]
    settings = harness.training_arguments(folder, per_device_train_batch_size=1, max_steps=1, ddp_backend="gloo")
    arguments = transformers.TrainingArguments(**settings, ddp_find_unused_parameters=True)
    callback = LoadCallback(1, folder=folder / f"rank-{dist.get_rank()}")
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    dist.barrier()
    logged = json.loads((folder / "rank-0" / "routing-00000001.json").read_text())
    assert logged["towers"]["model"]["counts"] == stock_counts(7).tolist()
    assert not (folder / "rank-1").exists()
