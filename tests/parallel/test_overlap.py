"""What `fused` costs, in counts and bytes, and what runs while its rows travel."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moepatch
from moepatch.measure import speed
from moepatch.parallel import Plan, expert_parallelize
from tests.models import architectures, zoo
from tests.parallel.costs import Trace, costs_of
from tests.parallel.harness import (
    assert_layer_matches,
    assert_ran,
    assert_same,
    backward,
    build,
    experts_of,
    gradients,
    layer_pair,
    mesh_of,
    random_ids,
    split,
    whole,
    world,
)
from tests.parallel.ranks import on_ranks

pytestmark = zoo.only(">=5", "stacked experts")
SHAPE, TOKENS = speed.Shape(hidden=256, experts=16, choices=8), 512
"""With a width of 96, Qwen3-30B's proportions."""


def costs(mesh=None, repeats=2, own_code=False, **plan):
    layer = experts_of(build(experts=16, hidden_size=256, moe_intermediate_size=96, num_hidden_layers=1))[0]
    if own_code:
        layer.act_fn = torch.nn.Softsign()
    if mesh is not None:
        expert_parallelize(layer, mesh, Plan(**plan))
    work = speed.layer_workload(layer, SHAPE, TOKENS, None, True)
    x, scores = work.inputs[:2]
    work = work._replace(forward=functools.partial(layer, x, random_ids(TOKENS, 16, 8), scores))
    with moepatch.patched(backend="triton", strict=True):
        return min((costs_of(*work) for _ in range(repeats)), key=lambda one: one.saved)


def story(events, hidden=SHAPE.hidden):
    """The exchanges of rows, and the launches that can hide them."""
    moves = {"all_to_all_single": "send", "wait_tensor": "wait"}
    work = {"_up_kernel": "up", "_backward_kernel": "back", "_matrix_kernel": "weights", "shared": "shared"}
    words = [moves.get(e.name) if e.shape[1:] == (hidden,) else work.get(e.name) for e in events]
    return " ".join(filter(None, words))


@on_ranks(2)
def test_costs_at_one_rank():
    alone = mesh_of(replicas=2, ep=1)["ep"]
    plain, single, staged = costs(repeats=1), costs(alone), costs(alone, stages=2)
    assert single.saved <= 1.02 * plain.saved and staged.saved <= 1.3 * plain.saved
    assert (plain.passes(), single.passes(), staged.passes()) == (3, 11, 24)
    assert single.launches() <= plain.launches() + 17 and staged.launches() <= plain.launches() + 47
    for one in (single, staged):
        assert [event.name for event in one.forward + one.backward].count("sync") == 1


@on_ranks(2)
def test_little_stands_between_the_sync_and_the_first_product():
    """The device idles for as long as the host spends there."""
    names = [event.name for event in costs(world(), 1).forward if "empty" not in event.name]
    sending = ["all_to_all_single"] * 2
    arriving = ["wait_tensor", "_split_labels_kernel", "wait_tensor"]
    sync = max(at for at, name in enumerate(names) if name == "sync")  # a first call also reads the mesh
    between = [name for name in names[sync + 1 : names.index("_up_kernel")] if name != "zeros"]
    assert between == [*sending, *arriving, "_count_kernel", "_place_kernel"], between


@on_ranks(2)
@pytest.mark.parametrize("own_code", [False, True])
def test_stages_on_the_kernels(own_code):
    stock, parallel = layer_pair(experts=4, stages=2)
    if own_code:
        stock.act_fn = parallel.act_fn = torch.nn.Softsign()
    moepatch.apply(backend="triton", strict=True)
    stock.forward = type(stock).forward.__wrapped__.__get__(stock)
    ids = [random_ids(5, 4, seed=rank) for rank in range(2)]
    ids[0][::2, 0] = -1
    for of_rank in (ids, [ids[0][:0], ids[1][:1]]):
        assert_layer_matches(stock, parallel, of_rank)
    assert_ran(parallel, "triton")


@on_ranks(4)
def test_many_ranks_keep_and_copy_each_token_once():
    """A token comes to a rank with eight slots, of which two are for its experts."""
    plain, parallel = costs(repeats=1), costs(world())
    arrived = next(e.shape[0] for e in parallel.forward if e.name == "wait_tensor" and e.shape[1:] == (SHAPE.hidden,))
    assert parallel.saved <= 1.1 * (plain.saved + (arrived - TOKENS) * SHAPE.hidden * 4)
    assert parallel.passes() == 11
    assert story(parallel.forward) == "send wait up send wait"
    assert story(parallel.backward) == "send wait back weights send weights wait"


@on_ranks(4)
def test_a_models_own_gate_costs_no_more():
    plain, parallel = costs(repeats=1, own_code=True), costs(world(), own_code=True)
    arrived = next(e.shape[0] for e in parallel.forward if e.name == "wait_tensor" and e.shape[1:] == (SHAPE.hidden,))
    assert parallel.saved <= 1.1 * (plain.saved + (arrived - TOKENS) * SHAPE.hidden * 4)
    assert parallel.passes() == plain.passes() + 8
    assert story(parallel.backward) == "send wait back weights send weights wait"


@on_ranks(2)
def test_one_stage_travels_while_the_other_is_multiplied():
    staged = costs(world(), 1, stages=2)
    assert story(staged.forward) == "send send wait up send wait up send wait wait"
    assert story(staged.backward) == "send send" + " wait back weights send weights" * 2 + " wait wait"


def unwaited():
    return torch._C._distributed_c10d._get_work_registry_size()


@on_ranks(2)
def test_partial_repeated_and_second_derivatives():
    """The input's gradient leaves from inside the kernels' backward. Here one rank is not on the kernels at all."""
    stock, parallel = layer_pair(experts=4, stages=2)
    stock.config._experts_implementation_internal = "eager"
    ids = random_ids(5, 4)

    def derivatives(layer):
        generator = torch.Generator().manual_seed(0)  # the same on both ranks, so their mean is one rank's
        x, scores = (torch.randn(5, n, generator=generator).requires_grad_() for n in (32, 2))
        loss = layer(x, ids, scores).square().sum()
        results = {}
        for scale, inputs in enumerate([[layer.gate_up_proj], [x], [scores], [x, scores, layer.down_proj]], 1):
            grads = torch.autograd.grad(loss * scale, inputs, retain_graph=True)
            results |= {f"{scale}.{index}": whole(grad) for index, grad in enumerate(grads)}
            assert not unwaited()
        with mock.patch.object(warnings, "warn"):  # that the definition serves
            (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        dx.square().sum().backward()
        return {**results, "x": x.grad, "scores": scores.grad, **gradients(layer)}

    expected = derivatives(stock)
    moepatch.apply(backend=["triton", "reference"][dist.get_rank()])
    assert_same(derivatives(parallel), expected)


@on_ranks(2)
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
def test_ranks_that_want_different_gradients(dispatcher):
    """One wants that of its input, and the other that of its scores."""
    stock, parallel = layer_pair(experts=4, dispatcher=dispatcher)

    def derivative(layer, rank):
        generator = torch.Generator().manual_seed(rank)
        x, scores = inputs = [torch.randn(5, n, generator=generator) for n in (32, 2)]
        inputs[rank].requires_grad_()
        layer(x, random_ids(5, 4, seed=rank), scores).square().sum().backward()
        return {"input": inputs[rank].grad}

    expected = [derivative(stock, rank) for rank in range(2)]
    assert_same(derivative(parallel, dist.get_rank()), expected[dist.get_rank()])
    assert_same(gradients(parallel), {name: grad / 2 for name, grad in gradients(stock).items()})


@on_ranks(2)
def test_ids_of_a_type_that_cannot_hold_the_number_of_experts():
    layer = experts_of(build(experts=128, num_hidden_layers=1))[0]
    x, ids, scores = torch.randn(5, 32), random_ids(5, 128), torch.rand(5, 2)
    expected = layer(x, ids, scores)
    expert_parallelize(layer, mesh_of(replicas=2, ep=1)["ep"])
    assert_same({"out": layer(x, ids.to(torch.int8), scores)}, {"out": expected})


def blocks_of(model):
    return [module for module in model.modules() if hasattr(module, "experts")]


def with_shared_expert(name):
    alone = architectures.build(name).train()
    model = copy.deepcopy(alone)
    backward(alone, alone=True)
    return model, gradients_of(alone)


def gradients_of(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters() if parameter.grad is not None}


@on_ranks(2)
@pytest.mark.parametrize("name", architectures.cases(["deepseek_v3", "qwen2_moe"]))
def test_the_shared_expert_runs_while_rows_travel(name):
    block = copy.deepcopy(blocks_of(split(architectures.build(name)))[0])
    shared, hidden, trace = (
        getattr(block, "shared_experts", None) or block.shared_expert,
        block.gate.hidden_dim,
        Trace(),
    )
    shared.register_forward_hook(lambda *_: trace.note("shared"))
    shared.register_full_backward_hook(lambda *_: trace.note("shared"))
    with trace:
        block(torch.randn(1, 5, hidden, requires_grad=True)).sum().backward()
    assert story(trace.events, hidden) == "send wait send shared wait" + " send shared wait send wait"


@on_ranks(2)
@pytest.mark.parametrize(
    ("name", "around", "reentrant", "layout"),
    [
        ("deepseek_v3", "block", False, {"fsdp": "all", "stages": 2}),
        ("qwen2_moe", "block", True, {}),
        ("qwen2_moe", "experts", False, {"fsdp": "all"}),
        ("deepseek_v3", "experts", True, {}),
        ("deepseek_v3", "compiled", None, {}),
    ],
)
def test_gradients_with_a_shared_expert(name, around, reentrant, layout):
    model, expected = with_shared_expert(name)
    for block in blocks_of(split(model, **layout)):
        module = block.experts if around == "experts" else block
        if around == "compiled":
            block.compile(backend="eager")
        else:
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=reentrant)
    moepatch.apply(backend="reference", strict=True)
    backward(model)
    assert_same(gradients_of(model), expected)
    assert_ran(model, "reference")
    assert not unwaited()
