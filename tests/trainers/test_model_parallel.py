"""transformers' own tensor and expert parallelism, and the tensor subclasses that collectives bring."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_module

import moepatch
from tests.trainers.harness import (
    BLOCK,
    EXPERTS,
    GROUPS,
    HALF,
    RELEASE,
    STACKED,
    assert_fused,
    assert_same,
    polarised_model,
    step,
    tiny_model,
    tokens,
    unfused,
    warns_if,
)
from tests.trainers.ranks import on_two_ranks, saved

MODELS = {
    "norm_topk_prob": tiny_model,
    "raw_scores": functools.partial(tiny_model, norm_topk_prob=False),
    "gpt_oss": functools.partial(tiny_model, "gpt_oss"),
    "idle_rank": polarised_model,
}


@functools.cache
def checkpoint(name):
    return saved(MODELS[name](), name)


def load(form, name, **settings):
    if form == "tensor" and RELEASE < (5, 16):
        options = {"tp_plan": "auto"}
    elif form == "tensor":
        options = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)}
    elif RELEASE >= (5, 23):
        sizes = {"tp_size": 2, "ep_size": 2, "ep_implementation": form}
        options = {"distributed_config": transformers.distributed.DistributedConfig(**sizes)}
    elif form == "all_reduce" and (5, 7) <= RELEASE < (5, 19):
        sizes = {"enable_expert_parallel": True, **({"tp_size": 2} if RELEASE >= (5, 16) else {})}
        options = {"distributed_config": transformers.distributed.DistributedConfig(**sizes)}
    else:
        pytest.skip("this release cannot be asked for this form of expert parallelism")
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), **options, **settings).train()


@on_two_ranks
@pytest.mark.parametrize(
    ("name", "order"),
    [("norm_topk_prob", "before"), ("raw_scores", "after"), ("gpt_oss", "before"), ("idle_rank", "after")],
)
@pytest.mark.parametrize("form", ["tensor", "all_reduce", "all_to_all"])
def test_parallel_model(form, name, order):
    """`order` says when `apply()` comes, relative to loading. With "idle_rank" all tokens go to rank 0's experts."""
    if name == "gpt_oss" and not STACKED:
        pytest.skip("transformers 4 cannot train gpt-oss in parallel")
    ids = tokens(high=HALF)
    # On 5.9 stock's default backend reads unwritten rows for the other rank's experts, and those are NaN here.
    reference = {"experts_implementation": "batched_mm"} if form != "tensor" and RELEASE < (5, 16) else {}
    stock, alone = step(load(form, name, **reference), ids), step(MODELS[name](), ids)
    if order == "before":
        moepatch.apply(backend="triton")
    model = load(form, name)
    moepatch.apply(backend="triton")
    experts = model.get_submodule(EXPERTS)
    if form != "tensor":
        assert 2 * experts.num_experts == len(alone[f"{EXPERTS}.down_proj"])
    with warns_if(not STACKED, "sharded"):
        ours = step(model, ids)
    assert_same(ours, stock)
    if STACKED:
        assert_fused(GROUPS - ({"loss", "mlp"} if name == "gpt_oss" else {"loss"}), loss="lm_head")  # it is sharded
    else:
        assert_fused(GROUPS - {"experts"}, experts="sharded")
    assert set(unfused(model)) == ({""} if STACKED else {BLOCK}), unfused(model)
    if RELEASE >= (5, 16):  # before that, stock leaves some gradients as shards or partial sums
        assert_same(ours, alone)


def pending(x):
    """`x`, if both ranks hold the same, as the result of a collective: a subclass without memory of its own."""
    result = collectives.all_reduce(x.contiguous() / 2, "sum", dist.group.WORLD)
    assert isinstance(result, collectives.AsyncCollectiveTensor)
    return result


class Pending(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: pending(x))
    backward = staticmethod(lambda ctx, grad: grad)


@on_two_ranks
def test_inputs_from_pending_collectives_stay_fused():
    def run():
        model = tiny_model()
        for name in ("model.norm", "model.layers.0.mlp", BLOCK):
            model.get_submodule(name).register_forward_pre_hook(lambda module, args: (Pending.apply(args[0]),))
        return step(model)

    stock = run()
    moepatch.apply(backend="triton")
    assert_same(run(), stock)
    assert_fused()


@on_two_ranks
def test_dtensor_weights_fall_back():
    stock, model = step(tiny_model()), tiny_model()
    distribute_module(
        model.model.norm,
        init_device_mesh("cpu", (2,)),
        input_fn=lambda module, args, mesh: DTensor.from_local(args[0], mesh, [Replicate()]),
        output_fn=lambda module, out, mesh: out.to_local(),
    )
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="DTensor"):
        ours = step(model)
    assert_same(ours, stock)
    assert_fused(rms_norm="DTensor")
    assert isinstance(model.model.norm.weight.grad, DTensor)
