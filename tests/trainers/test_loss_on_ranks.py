"""The `loss` group on two ranks, against one unpatched process that has both batches."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moepatch
from tests.trainers.harness import (
    STACKED,
    assert_fused,
    assert_same,
    gradients,
    logits_computed,
    need,
    patches,
    tiny_model,
    tokens,
    unreached,
    whole,
)
from tests.trainers.ranks import on_two_ranks

pytestmark = pytest.mark.elsewhere(not STACKED, reason="the head is sharded alike on every release, so once is enough")
STEPS, RATE = 2, 0.05


def build(variant=""):
    """Dense, so that no rank has an idle expert while the experts are stock."""
    model = tiny_model(mlp_only_layers=[0, 1], tie_word_embeddings=variant == "tied")
    model.lm_head.requires_grad_(variant != "frozen")
    return model


def backward_of(wrapped, index, rows, backward=torch.Tensor.backward):
    """The first step only passes the logits along. The second has them in a second loss too."""
    ids = tokens(index)[rows]
    with logits_computed() as computed:
        output = wrapped(input_ids=ids, labels=ids)
        backward(output.loss + output.logits.float().square().mean() if index else output.loss)
    assert index or not computed
    return output


def logits_of(output):
    """From every rank."""
    logits = output.logits.detach().float()
    if len(logits) == 2:
        return logits
    both = logits.new_empty((2, *logits.shape[1:]))
    dist.all_gather_into_tensor(both, logits)
    return both


def train(wrapped, model, rows):
    """Each step's gradients, and its logits as they are read after all steps."""
    optimizer, steps = torch.optim.SGD(model.parameters(), RATE), []
    for index in range(STEPS):
        model.zero_grad()
        steps.append((backward_of(wrapped, index, rows), gradients(model)))
        optimizer.step()
    return [{"logits": logits_of(output), **grads} for output, grads in steps]


@functools.cache
def one_process(variant=""):
    model = build(variant)
    return train(model, model, slice(None))


def own_row():
    return slice(dist.get_rank(), dist.get_rank() + 1)


def loss_only(backend="triton"):
    moepatch.apply(disable="all", enable="loss", backend=backend, strict=True)


@on_two_ranks
@pytest.mark.parametrize("setting", ["find_unused_parameters", "static_graph"])
def test_ddp(setting):
    stock, model = one_process(), build()
    loss_only()
    assert_same(train(DistributedDataParallel(model, **{setting: True}), model, own_row()), stock)
    assert_fused({"loss"})


@on_two_ranks
@pytest.mark.parametrize("variant", ["apart", "frozen", "with_the_norm", "in_the_root", "tied"])
def test_fsdp2(variant):
    stock, model, mesh = one_process(variant), build(variant), init_device_mesh("cpu", (2,))
    heads = {"apart": [model.lm_head], "frozen": [model.lm_head], "with_the_norm": [[model.model.norm, model.lm_head]]}
    for module in [*model.model.layers, *heads.get(variant, ()), model]:
        fully_shard(module, mesh=mesh)
    loss_only()
    assert_same(train(model, model, own_row()), stock)
    assert_fused({"loss"})
    assert "" not in unreached(model)


@on_two_ranks
def test_fsdp2s_output_dtype_does_not_round_the_loss():
    """On `reference`, whose backward needs the weight gathered again."""
    stock, model, mesh = one_process(), build(), init_device_mesh("cpu", (2,))
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    fully_shard(model, mesh=mesh)
    loss_only("reference")
    output = backward_of(model, 0, own_row())
    assert output.logits.dtype == torch.bfloat16
    assert_same(
        {"logits": logits_of(output), **gradients(model)}, {**stock[0], "logits": stock[0]["logits"].bfloat16()}
    )
    assert [p["calls"] for p in patches() if p["calls"]] == [{"reference": 1}]


@on_two_ranks
def test_a_rank_without_labels_takes_part_in_the_heads_collectives():
    labels = tokens()
    labels[1] = -100

    def backward(model, rows, items):
        model(input_ids=tokens()[rows], labels=labels[rows], num_items_in_batch=items).loss.backward()
        return gradients(model)

    stock, model, mesh = backward(build(), slice(None), 6), build(), init_device_mesh("cpu", (2,))
    for module in (model.lm_head, model):
        fully_shard(module, mesh=mesh)
    loss_only()
    assert_same(backward(model, own_row(), 3), stock)  # FSDP takes the mean over the ranks
    assert_fused({"loss"})


@on_two_ranks
def test_fsdp1():
    stock, wrapped = one_process(), FullyShardedDataParallel(build(), device_id=torch.device("cpu"))
    loss_only()
    output = backward_of(wrapped, 0, own_row())
    for flat in wrapped.parameters():  # FSDP1 can unflatten weights, but not gradients
        flat.data.copy_(flat.grad)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        grads = {name: whole(p) for name, p in wrapped.named_parameters()}
    assert_same({"logits": logits_of(output), **grads}, stock[0])
    assert_fused({"loss"})


@on_two_ranks
@pytest.mark.parametrize(("backend", "variant"), [("triton", ""), ("reference", "tied")])
def test_zero3(backend, variant):
    """`reference` needs the weight gathered again for its backward, as Ascend and fp16 do."""
    deepspeed = need("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile an extension first
    stock, model = one_process(variant), build(variant)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 100_000}
    config = {"train_batch_size": 2, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "zero_optimization": zero})
    loss_only(backend)
    steps, outputs = [], []
    for index in range(STEPS):
        outputs.append(backward_of(engine, index, own_row(), engine.backward))
        steps.append({name: whole(deepspeed.utils.safe_get_full_grad(p)) for name, p in model.named_parameters()})
        engine.step()
    assert model.lm_head.weight.numel() == 0
    assert_same([{"logits": logits_of(output), **grads} for output, grads in zip(outputs, steps, strict=True)], stock)
    assert [(p["calls"], p["fallbacks"]) for p in patches() if p["calls"] or p["fallbacks"]] == [({backend: STEPS}, {})]
