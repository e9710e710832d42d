"""SGD updates on two and four ranks, against one process on the global batch."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import moepatch
from moepatch.parallel import Plan, clip_grad_norm_, expert_parallelize
from tests.parallel.harness import (
    FAMILIES,
    STACKED,
    assert_ran,
    assert_same,
    backward,
    batch,
    build,
    experts_of,
    gradients,
    layers_of,
    mesh_of,
    sgd_updates,
    split,
    whole,
    world,
)
from tests.parallel.ranks import on_ranks

FAMILY = "qwen3_moe" if STACKED else "gpt_oss"
LAYOUTS = [
    pytest.param(2, 8, {}, id="ep2"),
    pytest.param(4, 8, {}, id="ep4"),
    pytest.param(4, 8, {"ep": 2, "fsdp": "all"}, id="ep2-fsdp2"),
    pytest.param(4, 2, {}, id="width2"),
]
MORE_LAYOUTS = [
    pytest.param(4, 8, {"ep": 1, "fsdp": "all"}, id="ep1-fsdp4"),
    pytest.param(2, 8, {"fsdp": "all"}, id="ep2-dense_sharded"),
    pytest.param(4, 8, {"ep": 2, "fsdp": "axis"}, id="ep2-fsdp2-dense_on_that_axis"),
    pytest.param(4, 8, {"ep": 2}, id="ep2-replicas2"),
    pytest.param(4, 2, {"ep": 2, "fsdp": "all"}, id="ep2-fsdp2-empty_shards"),
    pytest.param(4, 2, {"fsdp": "all"}, id="width2-dense_sharded"),
]


@on_ranks()
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("ranks", "experts", "layout"), LAYOUTS)
def test_updates(ranks, experts, layout, family, dispatcher):
    model = split(build(family, experts), dispatcher=dispatcher, **layout)
    assert_same(sgd_updates(model), sgd_updates(build(family, experts), alone=True))
    assert_ran(model, "reference")
    for module in experts_of(model):
        for parameter in module.parameters():
            assert isinstance(parameter, DTensor) and parameter.to_local().numel() * ranks == parameter.numel()


@on_ranks()
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("ranks", "experts", "layout"), LAYOUTS + MORE_LAYOUTS)
def test_accumulation_with_checkpointing(ranks, experts, layout, reentrant):
    model = split(build(FAMILY, experts, norm_topk_prob=False), **layout)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = sgd_updates(build(FAMILY, experts, norm_topk_prob=False), alone=True, steps=1, accumulate=3)
    assert_same(sgd_updates(model, steps=1, accumulate=3), expected)


@on_ranks(4)
@pytest.mark.parametrize("fsdp", ["all", "axis"])
def test_accumulation_without_fsdp_sync(fsdp):
    model, alone = split(build(FAMILY), ep=2, fsdp=fsdp), build(FAMILY)
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        backward(model, step)
        backward(alone, step, alone=True)
    assert_same(gradients(model), gradients(alone))


@on_ranks(4)
def test_gradients_that_fsdp_reduces_are_not_sent_again():
    model = split(build(FAMILY), ep=2, fsdp="all")
    with torch.profiler.profile() as profile:
        backward(model)
    names = [event.name for event in profile.events()]
    assert "c10d::alltoall_base_" in names and "c10d::allreduce_" not in names


@on_ranks(4)
def test_fsdp_along_the_hidden_axis_with_a_split_width():
    mesh, model = mesh_of(fsdp=2, ep=2), build("gpt_oss", 1, num_experts_per_tok=1)
    expert_parallelize(model, mesh)
    for experts in experts_of(model):
        fully_shard(experts, mesh=mesh["fsdp"], shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
    fully_shard(model, mesh=mesh_of(all=4))
    assert_same(sgd_updates(model), sgd_updates(build("gpt_oss", 1, num_experts_per_tok=1), alone=True))


@on_ranks(4)
@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
@pytest.mark.parametrize(("ranks", "experts", "layout"), LAYOUTS[1:] + MORE_LAYOUTS[2:5])
def test_clipping(ranks, experts, layout, order):
    model, alone, limit = split(build(FAMILY, experts), **layout), build(FAMILY, experts), 0.1
    backward(model), backward(alone, alone=True)
    norm = clip_grad_norm_(model.parameters(), limit, order)
    expected = torch.nn.utils.clip_grad_norm_(alone.parameters(), limit, order)
    assert type(norm) is torch.Tensor and expected > limit
    assert_same({"norm": norm, **gradients(model)}, {"norm": expected, **gradients(alone)})


@on_ranks(2)
@pytest.mark.parametrize("order", [2.0, math.inf])
def test_every_rank_sees_one_rank_s_nan(order):
    model = split(build(FAMILY))
    assert clip_grad_norm_(model.parameters(), 1.0) == 0
    backward(model)
    if dist.get_rank() == 1:
        experts_of(model)[0].down_proj.grad.to_local()[0, 0, 0] = math.nan
    with pytest.raises(RuntimeError, match="nan"):
        clip_grad_norm_(model.parameters(), 1.0, order, error_if_nonfinite=True)
    assert clip_grad_norm_(model.parameters(), 1.0, order).isnan()


@on_ranks(2)
def test_a_plan_for_some_layers_with_overlapping_patterns():
    model = expert_parallelize(build(FAMILY), world(), Plan(modules=["*.1.mlp.experts", "model.layers.1.*"]))
    assert [isinstance(experts.down_proj, DTensor) for experts in experts_of(model)] == [False, True]
    moepatch.apply(backend="reference")  # so that an idle expert of the first layer has a gradient
    assert_same(sgd_updates(model), sgd_updates(build(FAMILY), alone=True))


@on_ranks(2)
@pytest.mark.parametrize("frozen", ["experts", "dense"])
def test_frozen_parameters_that_thaw_later(frozen):
    model, alone = build(FAMILY), build(FAMILY)
    for name, parameter in [*model.named_parameters(), *alone.named_parameters()]:
        parameter.requires_grad_((".experts." in name) != (frozen == "experts"))
    split(model)
    assert_same(sgd_updates(model, steps=1), sgd_updates(alone, alone=True, steps=1))
    assert_same(sgd_updates(model.requires_grad_()), sgd_updates(alone.requires_grad_(), alone=True))


@on_ranks(2)
def test_the_kernels_run_when_applied_and_the_model_outlives_revert():
    expected = sgd_updates(build(FAMILY), alone=True, steps=1)
    with moepatch.patched(backend="triton", disable="router,rms_norm,rope", strict=True):
        model = split(build(FAMILY))
        later = copy.deepcopy(model)
        assert_same(sgd_updates(model, steps=1), expected)
        assert_ran(model, "triton")
        assert not [row for row in moepatch.attach(model).to_dict()["unreached"] if "experts" in row["module"]]
    assert_same(sgd_updates(later, steps=1), expected)
    assert_ran(later, "triton", "reference")


@on_ranks(4)
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
@pytest.mark.parametrize("how", ["autocast", "fsdp"])
def test_bfloat16_is_as_close_to_fp32_as_stock(how, dispatcher):
    """Every token takes all four experts, so that rounding cannot change the routing."""
    exact, stock, model = (build(FAMILY, 4, num_experts_per_tok=4) for _ in range(3))
    backward(exact, alone=True)
    if how == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        split(model, 2, dispatcher, "all", mp_policy=policy)
        for parameter in stock.parameters():
            parameter.data = parameter.data.bfloat16()
    else:
        split(model, dispatcher=dispatcher)
    for one, ranks in ((model, [dist.get_rank()]), (stock, range(4))):
        with torch.autocast("cpu", enabled=how == "autocast"):
            loss = sum(one(**batch(one, rank)).loss for rank in ranks) / len(ranks)
        loss.backward()
    ours, theirs = gradients(model), gradients(stock)
    for name, truth in gradients(exact).items():
        assert (ours[name] - truth).norm() <= 1.5 * (theirs[name] - truth).norm(), name


@on_ranks(2)
def test_compiled_layers():
    model, alone = split(build(FAMILY)), build(FAMILY)
    for layer in layers_of(model):
        layer.mlp.compile(backend="eager")
    backward(model), backward(alone, alone=True)
    assert_same(gradients(model), gradients(alone))


@on_ranks(2)
def test_autograd_grad_is_averaged_too_and_leaves_grad_alone():
    model, alone = split(build(FAMILY)), build(FAMILY)
    backward(alone, alone=True)
    names, parameters = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(model(**batch(model, dist.get_rank())).loss, parameters)
    assert_same(dict(zip(names, map(whole, grads), strict=True)), gradients(alone))
    assert all(parameter.grad is None for parameter in parameters)
