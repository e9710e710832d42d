"""Two ranks whose batches go to different experts, against one unpatched process that has both batches."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import moepatch
from tests.models.zoo import only
from tests.trainers.harness import (
    BLOCK,
    GROUPS,
    HALF,
    STACKED,
    VOCABULARY,
    assert_fused,
    assert_same,
    gradients,
    need,
    polarised_model,
    step,
    tokens,
    unfused,
    warns_if,
    whole,
)
from tests.trainers.lora import adapted, assert_adapters_fused, assert_left_to_peft
from tests.trainers.ranks import on_two_ranks, saved
from tests.trainers.test_model_parallel import load

STEPS = {False: 5, True: 2}
"""Without and with LoRA. ZeRO-3 replays from the second."""
RATE = 0.02


def build(lora=False):
    model = polarised_model()
    if not lora:
        return model
    # At this rank the kernels take A unpadded, so backward reads a view of the parameter that was sharded meanwhile.
    return adapted(model, r=16).base_model.model


def apply(lora, kernels=True):
    """Adapters take the interpreter long, so only their block is patched, and the kernels run once per library."""
    backend = "triton" if kernels or not lora else "reference"
    moepatch.apply(backend=backend, disable=GROUPS - {"experts", "router"} if lora else ())
    return backend


def assert_all_fused(model, lora, backend, dense_adapters=None):
    """`dense_adapters` are words of the reason for which PEFT's code runs the adapters outside the experts."""
    if lora:
        assert_adapters_fused(STEPS[lora], backend)
        left = {name: reason for name, reason in unfused(model).items() if "turned off" not in reason}
        assert bool(left) == bool(dense_adapters), left
        assert all(name.endswith("_proj") and dense_adapters in reason for name, reason in left.items()), left
    else:
        assert_fused()
        assert not unfused(model)


def batch(index, rank):
    return tokens(index, (1, 5), *[(2, HALF), (HALF, VOCABULARY)][rank])


@functools.cache
def one_process(lora=False):
    model, chosen = build(lora), []
    model.get_submodule(BLOCK).gate.register_forward_hook(
        lambda gate, args, out: chosen.append(out[2] if STACKED else out.topk(2).indices)
    )
    optimizer, steps = torch.optim.SGD(model.parameters(), RATE), []
    for index in range(STEPS[lora]):
        step(model, torch.cat([batch(index, 0), batch(index, 1)]))
        steps.append(gradients(model))
        optimizer.step()
    by_rank = torch.stack(chosen).view(STEPS[lora], 2, -1).transpose(0, 1)
    assert [ids.unique().tolist() for ids in by_rank] == [[0, 1], [2, 3]]
    return steps


def train(wrapped, model, lora=False):
    optimizer, steps = torch.optim.SGD(model.parameters(), RATE), []
    for index in range(STEPS[lora]):
        step(wrapped, batch(index, dist.get_rank()))
        steps.append(gradients(model))
        optimizer.step()
    return steps


def assert_complete_and_same(steps, stock):
    assert not [name for grads in steps for name, grad in grads.items() if grad is None]
    assert_same(steps, stock)


@on_two_ranks
def test_ddp():
    stock, model = one_process(), polarised_model()
    moepatch.apply(backend="triton")
    assert_complete_and_same(train(DistributedDataParallel(model), model), stock)
    assert_fused()


@on_two_ranks
@pytest.mark.parametrize("variant", ["layers", "experts_apart_and_checkpointed", "lora", "experts_apart_lora"])
def test_fsdp2(variant):
    lora = variant.endswith("lora")
    stock, model = one_process(lora), build(lora)
    mesh = init_device_mesh("cpu", (2,))
    if variant == "experts_apart_and_checkpointed":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        fully_shard(model.get_submodule(f"{BLOCK}.experts" if STACKED else BLOCK), mesh=mesh)
    if variant == "experts_apart_lora":  # inside the adapters' wrappers, so the keyword must pass FSDP's hooks
        block = model.get_submodule(BLOCK)
        fully_shard(block.experts.get_base_layer() if STACKED else block, mesh=mesh)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    backend = apply(lora, kernels=variant == "experts_apart_lora")
    assert_complete_and_same(train(model, model, lora), stock)
    assert_all_fused(model, lora, backend)


@on_two_ranks
def test_fsdp1():
    """The weights are not parameters here, but views of a flat one, set as plain attributes for each call."""
    stock, model = one_process(), build()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    moepatch.apply(backend="triton")
    ids = batch(0, dist.get_rank())
    wrapped(input_ids=ids, labels=ids).loss.backward()
    for flat in wrapped.parameters():  # FSDP1 can unflatten weights, but not gradients
        flat.data.copy_(flat.grad)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_same({name: whole(p) for name, p in wrapped.named_parameters()}, stock[0])
    assert_fused()


@on_two_ranks
@only(">=5.23", "PEFT refuses the parallelism of earlier releases")
def test_lora_under_transformers_tensor_parallelism():
    stock = step(adapted(load("tensor", "norm_topk_prob"), target_modules=[]))
    backend = apply(lora=True, kernels=False)
    model = adapted(load("tensor", "norm_topk_prob"), target_modules=[])
    assert_same(step(model), stock)
    assert_adapters_fused(1, backend)


@on_two_ranks
@only(">=5.23", "PEFT refuses the parallelism of earlier releases")
def test_lora_under_transformers_expert_parallelism_is_left_to_peft():
    """PEFT cannot merge into a DTensor. Fusing would hide that, and apply every expert's adapter to a rank's few."""
    model = adapted(load("all_reduce", "norm_topk_prob"), target_modules=[])
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        step(model)
    apply(lora=True, kernels=False)
    with pytest.warns(moepatch.MoepatchWarning), pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        step(adapted(load("all_reduce", "norm_topk_prob"), target_modules=[]))
    assert_left_to_peft("parallel")


@on_two_ranks
@pytest.mark.parametrize(
    "variant", ["default", "lora", "no_leaves", "no_leaves_lora", "loaded_partitioned_and_checkpointed"]
)
def test_zero3(variant):
    """By default DeepSpeed gathers this family's MoE block as one leaf. Other families' modules go one by one."""
    deepspeed = need("deepspeed")
    # Collectives go through gloo. DeepSpeed would otherwise compile a shared-memory extension first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    lora, leaves = variant.endswith("lora"), not variant.startswith("no_leaves")
    stock, model = one_process(lora), build(lora)
    zero = {
        "stage": 3,
        # Release every parameter, however small, as soon as its module has run.
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
        "reduce_bucket_size": 100_000,
        **({} if leaves else {"leaf_module": {"classes": []}}),
    }
    config = {
        "train_batch_size": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    looped = not STACKED and not leaves
    backend = apply(lora, kernels=not STACKED or not leaves)
    if variant == "loaded_partitioned_and_checkpointed":
        model = load_partitioned(saved(model, "zero3"), config)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained.values(), RATE), config=config)
    steps = []
    with warns_if(looped, "ZeRO-3"):
        for index in range(STEPS[lora]):
            ids = batch(index, dist.get_rank())
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            steps.append({name: whole(deepspeed.utils.safe_get_full_grad(p)) for name, p in trained.items()})
            engine.step()
    assert all(p.numel() == 0 for p in model.get_submodule(BLOCK).parameters())
    assert_complete_and_same(steps, stock)
    if not looped:
        assert_all_fused(model, lora, backend, dense_adapters="ZeRO-3")
    elif lora:
        assert_fused({"router"}, experts="ZeRO-3", lora="ZeRO-3")
    else:
        assert_fused(GROUPS - {"experts"}, experts="ZeRO-3")


def load_partitioned(folder, config):
    """As the Trainer's users do: while this object lives, `from_pretrained` builds under `deepspeed.zero.Init`."""
    alive = transformers.integrations.HfDeepSpeedConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert alive.is_zero3() and all(p.numel() == 0 for p in model.parameters())
    return model.train()
