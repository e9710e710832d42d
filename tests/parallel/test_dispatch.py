"""One layer, with routings that are hard on the exchanges."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import fully_shard

import moepatch
from moepatch.parallel import Plan, expert_parallelize
from tests.parallel.costs import Trace
from tests.parallel.harness import assert_layer_matches, assert_ran, call, gradients, layer_pair, mesh_of, random_ids
from tests.parallel.ranks import on_ranks


class Exchange(torch.autograd.Function):
    """An all-to-all of equal parts."""

    @staticmethod
    def forward(ctx, rows, group):
        ctx.group, out = group, torch.empty(rows.shape, dtype=rows.dtype)
        dist.all_to_all_single(out, rows.contiguous(), group=group)
        return out

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, ctx.group), None


def to_everyone(x, ids, scores, experts):
    """A user's dispatcher: every token goes to every rank."""
    group, longest = experts.group, torch.tensor(len(x))
    held = [e for rank in range(group.size()) for e in experts.held_by(rank)]
    assert sorted(set(held)) == list(range(experts.num_experts))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)

    def send(tensor):
        padded = torch.nn.functional.pad(tensor, (0, 0, 0, int(longest) - len(x)))
        return Exchange.apply(padded.repeat(group.size(), 1), group)

    terms = Exchange.apply(experts(send(x), send(ids), send(scores)), group)
    return terms.unflatten(0, (group.size(), -1)).sum(0)[: len(x)]


def routings(ranks, experts):
    """For each case, every rank's ids."""
    some = [random_ids(3 + 5 * rank, max(2, experts), seed=rank) % experts for rank in range(ranks)]
    dropped = [ids.clone() for ids in some]
    for ids in dropped:
        ids[::2, 0], ids[::3, 1] = experts, -1
    return {
        "unequal": some,
        "one rank has no tokens": [some[0][:0], *some[1:]],
        "one token in all": [ids[: int(rank == 1)] for rank, ids in enumerate(some)],
        "one expert, twice for each token": [torch.zeros_like(ids) for ids in some],
        "slots without an expert": dropped,
        "int32": [ids.int() for ids in some],
    }


@on_ranks()
@pytest.mark.parametrize("dispatcher", ["fused", "eager", to_everyone])
@pytest.mark.parametrize(
    ("ranks", "experts", "family"), [(2, 4, "gpt_oss"), (4, 4, "qwen3_moe"), (4, 2, "gpt_oss"), (3, 1, "qwen3_moe")]
)
def test_hard_routings(ranks, experts, family, dispatcher):
    stock, parallel = layer_pair(family, experts, dispatcher)
    for ids in routings(ranks, experts).values():
        assert_layer_matches(stock, parallel, ids)
    assert_ran(parallel, "reference")


@on_ranks()
@pytest.mark.parametrize(("ranks", "experts", "family", "stages"), [(2, 4, "qwen3_moe", 2), (4, 4, "gpt_oss", 1)])
def test_hard_routings_on_the_kernels(ranks, experts, family, stages):
    """Fresh memory holds NaN in the ranks, and most slots that a rank gets are for the others."""
    stock, parallel = layer_pair(family, experts, stages=stages)
    moepatch.apply(backend="triton", strict=True)
    stock.forward = type(stock).forward.__wrapped__.__get__(stock)
    cases = routings(ranks, experts)
    for case in ("one token in all", "slots without an expert"):
        assert_layer_matches(stock, parallel, cases[case])
    assert_ran(parallel, "triton")


@on_ranks(2)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_whose_memory_does_not_hold_their_values(create_graph):
    """The backward of `sgn` gives zeros that have no memory at all."""
    from moepatch.cuda import destinations

    stock, parallel = layer_pair()
    x, upstream = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(dist.get_rank()))
    inputs = x.requires_grad_(), random_ids(5, 8), torch.full((5, 2), 0.5)
    (of_stock,) = torch.autograd.grad(stock(*inputs), x, upstream)
    moepatch.apply(backend="triton", strict=not create_graph)
    out = parallel(*inputs)
    assert_ran(parallel, "triton")

    def gradient(of, given=None):
        return torch.autograd.grad(of, x, given, retain_graph=True, create_graph=create_graph)[0]

    with (
        pytest.warns(moepatch.MoepatchWarning, match="create_graph") if create_graph else contextlib.nullcontext(),
        mock.patch.object(destinations, "spread_tokens", wraps=destinations.spread_tokens) as copy_kernel,
    ):
        expected = gradient(out, upstream)
    copy_kernel.assert_called_once()
    assert (expected - of_stock).norm() < 1e-5 * of_stock.norm()
    assert expected.any() and not gradient(out.sgn().sum()).any()
    assert torch.equal(gradient(out, torch.complex(upstream, -upstream).conj().imag), expected)
    assert torch.equal(gradient(out, AsyncCollectiveTensor(upstream)), expected)


@on_ranks(2)
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
def test_no_tokens_anywhere(dispatcher):
    _, parallel = layer_pair(dispatcher=dispatcher)
    assert call(parallel, random_ids(0, 8), 0)["out"].shape == (0, 32)
    assert all(not grad.any() for grad in gradients(parallel).values())


@on_ranks(4)
@pytest.mark.parametrize("dispatcher", ["fused", "eager", to_everyone])
def test_the_output_may_be_added_to_in_place_under_fsdp(dispatcher):
    """As some blocks add their shared expert. On a view, that drops the hook by which FSDP2 gathers for backward."""
    stock, mesh = layer_pair()[0], mesh_of(fsdp=2, ep=2)
    parallel = expert_parallelize(copy.deepcopy(stock), mesh, Plan(dispatcher=dispatcher))
    fully_shard(parallel, mesh=mesh["fsdp"], reshard_after_forward=True)
    for layer in (stock, parallel):
        layer.register_forward_hook(lambda module, args, out: out.add_(1))
    assert_layer_matches(stock, parallel, routings(4, 8)["unequal"])


@on_ranks(2)
@pytest.mark.parametrize(("dispatcher", "rows"), [("fused", [5, 5]), ("eager", [15, 5])])
def test_rows_sent(dispatcher, rows):
    _, parallel = layer_pair(dispatcher=dispatcher)
    with Trace() as trace:
        call(parallel, torch.tensor([[0, 1, 2, 7]] * 5), 0)
    arrived = [shape[0] for name, shape in trace.events if name == "all_to_all_single" and shape[-1] == 32]
    assert arrived == [2 * rows[dist.get_rank()], sum(rows)] * 2, arrived


@on_ranks(4)
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
def test_one_host_sync(dispatcher):
    _, parallel = layer_pair(experts=4, dispatcher=dispatcher)
    call(parallel, random_ids(3, 4), 0)  # the first call reads the mesh, which is on the host
    moepatch.apply(backend="triton", strict=True)
    with Trace() as trace:
        call(parallel, random_ids(3, 4), 0)
    assert [event.name for event in trace.events].count("sync") == 1


@on_ranks(4)
@pytest.mark.parametrize("dispatcher", ["fused", "eager"])
def test_results_repeat_bitwise(dispatcher):
    _, parallel = layer_pair(dispatcher=dispatcher)
    runs = []
    for _ in range(2):
        parallel.zero_grad()
        runs.append({**call(parallel, random_ids(50, 8, 4, dist.get_rank()), 0), **gradients(parallel)})
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@on_ranks(2)
def test_wrong_calls_name_their_fault():
    _, parallel = layer_pair(dispatcher=lambda x, ids, scores, experts: x[1:])
    with pytest.raises(moepatch.OptionError, match=r"must return a tensor of \[3, 32\], not \[2, 32\]"):
        call(parallel, random_ids(3, 8), 0)
    with pytest.raises(moepatch.OptionError, match=r"not \[3, 32\], \[3, 2\], \[3, 8\]"):
        parallel(torch.zeros(3, 32), top_k_weights=torch.zeros(3, 8), top_k_index=random_ids(3, 8))
