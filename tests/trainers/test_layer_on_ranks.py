"""The `layer` group and adapters on dense Linears on two ranks, against one unpatched process that has both batches."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from tests.trainers.harness import STACKED, assert_same, gradients, need, step, tokens, unreached, whole
from tests.trainers.ranks import on_two_ranks
from tests.trainers.test_layer import ALL_STEPS, ATTENTION, LAYER, adapted, apply, dense_layer, steps
from tests.trainers.test_loss_on_ranks import own_row
from tests.trainers.test_replay import PARTS, counted, model_of
from tests.trainers.test_replay import apply as apply_all
from tests.trainers.test_replay_cuts import BLOCK, CUT

pytestmark = pytest.mark.elsewhere(not STACKED, reason="a layer is sharded alike on every release, so once is enough")
STEPS, RATE = 2, 0.05


def build(checkpointed=False):
    model = dense_layer(num_hidden_layers=2, mlp_only_layers=[0, 1])
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return adapted(model)


def train(model, rows):
    optimizer, results = torch.optim.SGD(model.parameters(), RATE), []
    for index in range(STEPS):
        step(model, tokens(index)[rows])
        results.append(gradients(model))
        optimizer.step()
    return results


@functools.cache
def one_process():
    return train(build(), slice(None))


def fsdp1_gradients(wrapped):
    """FSDP1 can unflatten weights, but not gradients. So this overwrites the weights."""
    for flat in wrapped.parameters():
        flat.data.copy_(flat.grad)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        return {name: whole(p) for name, p in wrapped.named_parameters()}


def every_step(times):
    return {name: count * 2 * times for name, count in ALL_STEPS.items()}


@on_two_ranks
@pytest.mark.parametrize("checkpointed", [False, True])
def test_fsdp2_keeps_every_step(checkpointed):
    stock, model, mesh = one_process(), build(checkpointed), init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    apply()
    assert_same(train(model, own_row()), stock)
    assert (steps(), steps("fallbacks")) == (every_step(STEPS * (1 + checkpointed)), {})


@on_two_ranks
def test_fsdp2_around_a_child_steps_down():
    stock, model, mesh = one_process(), build(), init_device_mesh("cpu", (2,))
    children = ["input_layernorm", "self_attn.q_norm", "self_attn.v_proj.lora_A.default", "self_attn.o_proj.base_layer"]
    for module in [*(model.get_submodule(f"{LAYER}.{child}") for child in children), *model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    apply()
    assert_same(train(model, own_row()), stock)
    assert "sharded" in unreached(model)[LAYER] and "sharded" in unreached(model)[ATTENTION]


@on_two_ranks
def test_fsdp1_keeps_every_step():
    stock, model = one_process(), build()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    apply()
    step(wrapped, tokens(0)[own_row()])
    assert_same(fsdp1_gradients(wrapped), stock[0])
    assert (steps(), steps("fallbacks")) == (every_step(1), {})


@on_two_ranks
@pytest.mark.parametrize("aux_loss", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("trainer", ["ddp", "fsdp1", "fsdp2", "fsdp2 around the block"])
def test_the_replays_stay(trainer, aux_loss):
    wrapped = model = model_of(adapters=False, output_router_logits=aux_loss, router_aux_loss_coef=1.0)
    first, second = (step(model, row[None]) for row in tokens())  # the aux loss is each rank's own
    stock = {name: (first[name] + second[name]) / 2 for name in gradients(model)}
    model.zero_grad()
    layer, blocks = model.get_submodule(LAYER), [model.get_submodule(BLOCK)] * trainer.endswith("block")
    if trainer == "ddp":
        wrapped = DistributedDataParallel(model)
    elif trainer == "fsdp1":
        policy = ModuleWrapPolicy([type(layer)])
        wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    else:
        mesh = init_device_mesh("cpu", (2,))
        for module in [*blocks, layer, model]:
            fully_shard(module, mesh=mesh)
    apply_all()
    with counted("backward") as backward:
        step(wrapped, tokens()[own_row()])
    assert (backward.call_count, steps("fallbacks")) == (CUT if aux_loss or blocks else PARTS, {})
    assert_same(fsdp1_gradients(wrapped) if trainer == "fsdp1" else gradients(model), stock)


@on_two_ranks
def test_zero3_steps_down():
    deepspeed = need("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile an extension first
    stock, model = one_process(), build()
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 100_000}
    config = {"train_batch_size": 2, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "zero_optimization": zero})
    apply()
    results = []
    for index in range(STEPS):
        ids = tokens(index)[own_row()]
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        results.append({name: whole(deepspeed.utils.safe_get_full_grad(p)) for name, p in model.named_parameters()})
        engine.step()
    assert_same(results, stock)
    assert steps() == {} and "ZeRO-3" in unreached(model)[LAYER]
