"""What holds for every op: no host sync, one path, every kind of backward, and the vendor's operators in use."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moepatch.npu import backend as npu
from moepatch.ops.activation import Activation
from moepatch.ops.experts import spec_of
from moepatch.ops.modes import LetsKernelsRun
from moepatch.ops.router import RouterSpec
from tests.kernels.harness import randn
from tests.npu.harness import LAYOUTS, assert_same_bits, layer_of
from tests.npu.test_rms_norm import STYLES as NORM_STYLES
from tests.npu.test_rope import STYLES as ROPE_STYLES

MOE = {"npu_moe_token_permute", "npu_grouped_matmul", "_npu_moe_token_unpermute"}
MOE |= {"npu_moe_token_permute_grad_v2", "npu_moe_token_unpermute_grad_v2"}
SWIGLU = {"npu_swiglu", "npu_swiglu_backward"}
CASES = {
    **{f"experts-{layout}": MOE if layout == "gpt_oss" else MOE | SWIGLU for layout in LAYOUTS},
    **{f"experts-{layout}-local": MOE if layout == "gpt_oss" else MOE | SWIGLU for layout in LAYOUTS},
    **{f"rms_norm-{style}": {"npu_rms_norm", "npu_rms_norm_backward"} for style in NORM_STYLES},
    **{f"rope-{style}": {"npu_rotary_mul"} for style in ROPE_STYLES},
    "gated_activation": SWIGLU,
    "route": set(),
}
DEFINITIONS = {
    "experts": import_module("moepatch.ops.experts").reference,
    **{op: import_module(f"moepatch.ops.{op}").reference for op in ("rms_norm", "rope", "gated_activation")},
}


def prepare(case, device="cpu", dtype=torch.bfloat16, backend=npu):
    """A call of the backend's own function, which takes meta tensors too, and the leaves to differentiate by."""
    op, _, variant = case.partition("-")
    leaves = []

    def leaf(tensor):
        leaves.append(tensor.to(device, dtype).requires_grad_())
        return leaves[-1]

    if op == "experts":
        layer = layer_of(variant.removesuffix("-local"))
        layer.all_local = variant.endswith("-local")
        x, ids, scores, experts = layer.arguments(*map(leaf, layer.inputs))
        args = x, ids.to(device), scores, experts, spec_of(experts, dtype)
    elif op == "rms_norm":
        style = NORM_STYLES[variant]
        args = leaf(randn(2, 5, 48)), leaf(randn(48)), 1e-6, style, leaf(randn(2, 5, 48)) if style.gate else None
    elif op == "rope":
        style, width = ROPE_STYLES[variant]
        args = leaf(randn(2, 4, 5, 64)), None, *randn(2, 1, 5, width).to(device), style
    elif op == "gated_activation":
        args = leaf(randn(5, 48)), leaf(randn(5, 48)), Activation()
    else:
        args = leaf(randn(5, 8)), RouterSpec(2, renormalize=True), torch.bfloat16, None, None

    def call():
        result = getattr(npu, op)("test.promises", *args) if backend else DEFINITIONS[op](*args)
        return result[0] if isinstance(result, tuple) else result

    return call, leaves


class Operators(TorchDispatchMode, LetsKernelsRun):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_read_back_to_the_host(case):
    """Meta tensors have no values, so `item`, `tolist`, `nonzero`, `bincount` and mask indexing all raise on them."""
    call, leaves = prepare(case, "meta")
    with Operators() as operators:
        grads = torch.autograd.grad(call().sum(), leaves)
    assert [(grad.shape, grad.dtype) for grad in grads] == [(leaf.shape, leaf.dtype) for leaf in leaves]
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert [operator for operator in operators.seen if waiting & set(operator.tags)] == []
    # A tensor built from Python numbers would be a blocking copy in the other direction.
    assert torch.ops.aten.lift_fresh.default not in operators.seen


@pytest.mark.parametrize("case", CASES)
def test_the_vendors_operators_and_derivatives_run(case):
    call, leaves = prepare(case)
    with Operators() as operators:
        torch.autograd.grad(call().sum(), leaves)
    assert {operator._opname for operator in operators.seen if operator.namespace == "npu"} == CASES[case]


@pytest.mark.parametrize("case", CASES)
def test_training_and_evaluation_take_one_path(case):
    call, _ = prepare(case)
    results, paths = [], []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), Operators() as operators:
            results.append(call())
        for_backward = torch.ops.aten.clone.default, torch.ops.aten.new_zeros.default  # copies, or a stand-in for one
        paths.append([op for op in operators.seen if not op.is_view and op not in for_backward])
    with torch.inference_mode():
        results.append(call())
    assert paths[0] == paths[1]
    assert_same_bits(results[1:], results[:-1])


@pytest.mark.parametrize("case", CASES)
def test_a_result_may_be_changed_in_place(case):
    call, leaves = prepare(case)
    expected = torch.autograd.grad((call() * 2).float().square().sum(), leaves)
    assert_same_bits(torch.autograd.grad(call().mul_(2).float().square().sum(), leaves), expected)


@pytest.mark.parametrize("case", [case for case, operators in CASES.items() if operators])
@pytest.mark.filterwarnings("ignore:.*in a backward pass:moepatch.MoepatchWarning")
@pytest.mark.parametrize("kind", ["second", "batched", "overwritten"])
def test_other_kinds_of_backward_match_the_definition(kind, case):
    def run(backend):
        torch.manual_seed(0)
        call, leaves = prepare(case, dtype=torch.float32, backend=backend)
        out = call()
        if kind == "batched":
            return torch.autograd.grad(out, leaves, randn(2, *out.shape), is_grads_batched=True)
        if kind == "overwritten":
            leaves[0].data = torch.zeros_like(leaves[0]) if backend else leaves[0].data
            return torch.autograd.grad(out.sin().sum(), leaves)
        grads = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.sin().sum() for grad in grads), leaves)

    for ours, exact in zip(run(npu), run(None), strict=True):
        assert (ours - exact).norm() <= 1e-4 * exact.norm()
