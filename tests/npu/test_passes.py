"""With no remote slot, the experts touch their large tensors only through the operators that verl's patch calls too."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moepatch
from moepatch.ops.modes import LetsKernelsRun
from tests.kernels.harness import randn
from tests.npu import test_parallel
from tests.npu.harness import assert_same_bits, layer_of, new_site
from tests.parallel import harness
from tests.parallel.ranks import on_ranks

TOKENS, CHOICES = 128, 2
# The leanest of verl 0.9.1's three experts forwards, that of Qwen3-VL-MoE. The other two also copy rows or weights.
FORWARD = {"npu_moe_token_permute": 1, "npu_grouped_matmul": 2, "npu_swiglu": 1, "_npu_moe_token_unpermute": 1}
BACKWARD = {
    "npu_moe_token_unpermute_grad_v2": 1,
    "npu_grouped_matmul": 4,
    "npu_swiglu_backward": 1,
    "npu_moe_token_permute_grad_v2": 1,
}


class Passes(TorchDispatchMode, LetsKernelsRun):
    """Counts the operators, views apart, that write a tensor of more than `small` elements, or read all of one."""

    def __init__(self, small):
        super().__init__()
        self.small, self.seen = small, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        touched = tree_leaves(result if func._opname.startswith("new_") else (args, kwargs, result))
        if not func.is_view and any(torch.is_tensor(tensor) and tensor.numel() > self.small for tensor in touched):
            self.seen[func._opname] += 1
        return result


def passes(module):
    """Those of the forward, the backward and an eval pass. Ids and scores are too small to count."""
    x, upstream = randn(2, TOKENS, module.hidden_dim, dtype=torch.bfloat16)
    ids, scores = harness.random_ids(TOKENS, 8, CHOICES), torch.rand(TOKENS, CHOICES, dtype=torch.bfloat16)
    leaves = [x.clone().requires_grad_(), scores.requires_grad_(), *module.parameters()]
    with Passes(ids.numel()) as forward:
        out = module(leaves[0], ids, scores)
    with Passes(ids.numel()) as backward:
        torch.autograd.grad(out, leaves, upstream)
    with torch.no_grad(), Passes(ids.numel()) as evaluation:
        module(x, ids, scores)
    return forward.seen, backward.seen, evaluation.seen


def patched_experts(family):
    if not harness.STACKED:
        pytest.skip("needs transformers>=5: the experts take other arguments")
    moepatch.apply(backend="npu", strict=True)
    return harness.experts_of(harness.build(family))[0].bfloat16()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_no_pass_but_the_vendors_operators(family):
    assert passes(patched_experts(family)) == (FORWARD, BACKWARD, FORWARD)


def test_under_transformers_own_expert_parallelism_remote_rows_are_zeroed():
    module = patched_experts("qwen3_moe")
    module._is_expert_parallel = True
    assert [seen["masked_fill"] for seen in passes(module)] == [2, 2, 2]


@on_ranks(2, test_parallel.EMULATOR)
def test_the_fused_dispatcher_hands_over_only_local_slots():
    test_parallel.start()
    _, parallel = harness.layer_pair()
    ids = harness.random_ids(TOKENS, 8, CHOICES, dist.get_rank())
    with Passes(4 * ids.numel()) as step:
        harness.call(parallel, ids, 0)
    assert step.seen["npu_grouped_matmul"] == 6 and "masked_fill" not in step.seen


@pytest.mark.parametrize("permute_saves_tokens", [False, True], ids=["torch_npu 2.13", "as torch_npu 2.8"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:.*in a backward pass:moepatch.MoepatchWarning")
def test_the_input_may_be_overwritten_although_it_is_not_copied(
    create_graph, frozen, permute_saves_tokens, monkeypatch
):
    if permute_saves_tokens:
        permute = torch.ops.npu.npu_moe_token_permute
        monkeypatch.setattr(torch.ops.npu, "npu_moe_token_permute", lambda x, ids: permute(x.clamp(max=1e9), ids))
    layer = layer_of("plain")
    layer.all_local = True
    leaves = [tensor.requires_grad_() for tensor in layer.inputs[: 2 if frozen else None]]

    def gradients(overwrite):
        x, site = leaves[0].clone(), new_site()
        site.strict = False
        out = layer.op(site, x, *layer.inputs[1:])
        if overwrite:
            x.zero_()
        return torch.autograd.grad(out.sin().sum(), leaves, create_graph=create_graph)

    assert_same_bits(gradients(True), gradients(False))
