"""What holds for every op: no host sync, one path, no silent second derivative, and the vendor's operators in use."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moepatch
from moepatch import npu, ops
from moepatch.ops.modes import LetsKernelsRun
from tests.kernels.harness import randn
from tests.npu.harness import LAYOUTS, assert_same_bits, layer_of
from tests.npu.test_rms_norm import STYLES as NORM_STYLES
from tests.npu.test_rope import STYLES as ROPE_STYLES

MOE = {"npu_moe_token_permute", "npu_grouped_matmul", "_npu_moe_token_unpermute"}
MOE |= {"npu_moe_token_permute_grad_v2", "npu_moe_token_unpermute_grad_v2"}
SWIGLU = {"npu_swiglu", "npu_swiglu_backward"}
CASES = {
    **{f"experts-{layout}": MOE if layout == "gpt_oss" else MOE | SWIGLU for layout in LAYOUTS},
    **{f"rms_norm-{style}": {"npu_rms_norm", "npu_rms_norm_backward"} for style in NORM_STYLES},
    **{f"rope-{style}": {"npu_rotary_mul"} for style in ROPE_STYLES},
    "swiglu": SWIGLU,
    "route": set(),
}


def prepare(case, device="cpu"):
    """A call of the backend's own function, which takes meta tensors too, and the leaves to differentiate by."""
    op, _, variant = case.partition("-")
    leaves = []

    def leaf(tensor):
        leaves.append(tensor.to(device, torch.bfloat16).requires_grad_())
        return leaves[-1]

    if op == "experts":
        layer = layer_of(variant)
        x, scores, *weights = map(leaf, layer.inputs)
        if variant == "listed":
            op, args = "listed_experts", (x, layer.ids.to(device), scores, weights, ops.Adapters())
        else:
            args = x, layer.ids.to(device), scores, ops.ExpertWeights(*weights, **layer.form), ops.Adapters()
    elif op == "rms_norm":
        style = NORM_STYLES[variant]
        args = leaf(randn(2, 5, 48)), leaf(randn(48)), 1e-6, style, leaf(randn(2, 5, 48)) if style.gate else None
    elif op == "rope":
        style, width = ROPE_STYLES[variant]
        args = leaf(randn(2, 4, 5, 64)), None, *randn(2, 1, 5, width).to(device), style
    elif op == "swiglu":
        args = leaf(randn(5, 48)), leaf(randn(5, 48))
    else:
        args = leaf(randn(5, 8)), 2, True, torch.bfloat16

    def call():
        result = getattr(npu, op)("test.promises", *args)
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
        paths.append([operator for operator in operators.seen if not operator.is_view])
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
def test_second_derivatives_are_refused(case):
    call, leaves = prepare(case)
    # The weight of a grouped norm and the gate of a gated one are reached through plain PyTorch alone.
    for leaf in leaves[:1] if case.startswith("rms_norm") else leaves[:4]:
        with pytest.raises(moepatch.KernelError, match="second derivative"):
            torch.autograd.grad(call().sum(), leaf, create_graph=True)
