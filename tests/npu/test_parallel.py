"""Expert parallelism on the npu backend: `mc2` on eight ranks, the fewest that it takes, and `fused` on two."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist

import moepatch
from moepatch.npu import mc2
from moepatch.parallel import Plan, expert_parallelize
from tests.parallel import harness
from tests.parallel.harness import assert_layer_matches, assert_ran, call, gradients, layer_pair, random_ids, world
from tests.parallel.ranks import on_ranks

EMULATOR = "tests.npu.parallel_emulator"
EXPERTS, HIDDEN = 16, 1024


def start():
    """Returns the list to which the fused operators add their names."""
    calls = importlib.import_module(EMULATOR).CALLS
    calls.clear()
    moepatch.apply(backend="npu")
    return calls


def unpatched(layer):
    layer.forward = type(layer).forward.__wrapped__.__get__(layer)
    return layer


def wide_layer(family):
    """Wide, so that few tokens make up the bytes that the operators need."""
    if not harness.STACKED:
        pytest.skip("needs transformers>=5: the experts take other arguments")
    narrow = harness.experts_of(harness.build(family, EXPERTS))[0]
    config = copy.deepcopy(narrow.config)
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = HIDDEN, 8, 8
    layer = type(narrow)(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
        parameter.data = parameter.data.bfloat16().float()
    return layer


def routing(rank):
    """Unequal counts, slots without an expert, and an expert that nobody chooses."""
    ids = random_ids(330 + 5 * rank, EXPERTS - 1, 8, rank)
    ids[::9, 0], ids[::11, 1] = EXPERTS, -1
    return ids


def alone(layer, ids_of_rank):
    """One process's results for this rank. Each rank computes its own share of the weights' gradients."""
    for parameter in layer.parameters():  # stock makes none for no tokens
        parameter.grad = torch.zeros_like(parameter)
    results = call(layer, ids_of_rank(dist.get_rank()), dist.get_rank(), 1 / dist.get_world_size(), stock=True)
    grads = {name: grad.float() for name, grad in gradients(layer).items()}
    for grad in grads.values():
        dist.all_reduce(grad)
    return {**results, **grads}


@on_ranks(8, EMULATOR)
@pytest.mark.parametrize(
    ("family", "dtype", "case"),
    [
        ("qwen3_moe", torch.bfloat16, "all"),
        ("gpt_oss", torch.float16, "all"),
        ("qwen3_moe", torch.bfloat16, "frozen"),
        ("qwen3_moe", torch.bfloat16, "one rank has no tokens"),
        ("qwen3_moe", torch.bfloat16, "one peer gets too little"),
        ("qwen3_moe", torch.bfloat16, "one peer gets too much"),
    ],
)
def test_mc2_is_as_close_to_fp32_as_stock(family, dtype, case):
    calls, exact, rank = start(), wide_layer(family).requires_grad_(case != "frozen"), dist.get_rank()
    stock = copy.deepcopy(exact).to(dtype)
    parallel = expert_parallelize(copy.deepcopy(stock), world(), Plan(dispatcher="mc2"))

    def ids_of_rank(rank):
        ids = routing(rank)
        if case == "one rank has no tokens":
            return ids[: 0 if rank == 3 else 40]
        if rank == 3 and case == "one peer gets too little":
            return ids.masked_fill(ids < 2, -1)
        if rank == 3 and case == "one peer gets too much":
            return torch.cat([ids, torch.tensor([0, 1, *[-1] * 6]).repeat(1600, 1)])
        return ids

    ours = {**call(parallel, ids_of_rank(rank), rank), **gradients(parallel)}
    theirs, truths = alone(unpatched(stock), ids_of_rank), alone(unpatched(exact), ids_of_rank)
    assert ours.keys() == truths.keys()
    for name, truth in truths.items():
        assert ours[name].dtype == dtype
        for part in range(EXPERTS) if "proj" in name else [slice(None)]:
            error, stock_error = ((result[name][part] - truth[part]).norm() for result in (ours, theirs))
            assert error <= 1.5 * stock_error, (name, part, error, stock_error)
    (row,) = moepatch.status(parallel).to_dict()["parallel"]
    if case.startswith("one"):
        assert not calls and ["less than 2 MiB or more than 100" in reason for reason in row["fallbacks"]] == [True]
    else:
        assert calls == ["npu_alltoallv_gmm", "npu_gmm_alltoallv"] * 2
        assert_ran(parallel, "mc2")


@on_ranks(8, EMULATOR)
def test_mc2_hands_other_calls_to_fused():
    calls = start()
    stock, parallel = layer_pair(dispatcher="mc2")
    with pytest.warns(moepatch.MoepatchWarning, match="mc2 takes bfloat16 or float16, not torch.float32"):
        assert_layer_matches(unpatched(stock), parallel, [random_ids(5, 8, seed=rank) for rank in range(8)])
    moepatch.apply(strict=True)
    with pytest.raises(moepatch.FallbackError, match="mc2 takes 2 to 8 experts per token"):
        call(parallel.bfloat16(), random_ids(5, 8, 1), 0)
    assert not calls and moepatch.status(parallel).to_dict()["parallel"][0]["calls"] == {"npu": 1}


@on_ranks(2, EMULATOR)
@pytest.mark.parametrize(("family", "experts"), [("qwen3_moe", 8), ("gpt_oss", 8), ("qwen3_moe", 1)])
def test_fused(family, experts):
    start()
    stock, parallel = layer_pair(family, experts)
    some = [random_ids(5 + rank, experts, min(2, experts), rank) for rank in range(2)]
    for ids in (some, [some[0][:0], some[1]], [torch.zeros_like(ids) for ids in some]):
        assert_layer_matches(unpatched(stock), parallel, ids)
    assert_ran(parallel, "npu")
    with pytest.raises(moepatch.OptionError, match="the operators take 8, 16, 32, 64, 128 ranks, not 2"):
        layer_pair(family, experts, "mc2")


@pytest.mark.parametrize(
    ("chip", "ranks", "experts", "side", "cause"),
    [
        ("Ascend910_9392", 8, 256, 65535, None),
        ("Ascend910_9392", 64, 64, 16, None),
        ("Ascend910B3", 8, 128, 16, "need an Atlas A3, and this is an Ascend910B3"),
        ("Ascend910_9392", 128, 128, 16, None),
        ("Ascend910_9392", 256, 256, 16, "not 256"),
        ("Ascend910_9392", 16, 8, 16, "cannot split an expert's width"),
        ("Ascend910_9392", 16, 512, 16, "at most 256 experts"),
        ("Ascend910_9392", 8, 128, 65536, "longer than 65535"),
    ],
)
def test_the_documented_limits(monkeypatch, chip, ranks, experts, side, cause):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device=None: chip)
    problem = mc2.layout_problem("npu", ranks, experts, side)
    assert problem is None if cause is None else cause in problem
