"""CPU kernels behind torch_npu's real operators.

The schemas, the meta kernels and the derivative formulas are the wheel's. The arithmetic is ours, written from the
operators' docstrings: fp32 or wider inside, rounded once. A call outside the documented limits fails an assertion, and
whatever the documentation does not promise to write is NaN. The exception is the weight gradient of an empty group,
which CANN's published kernel fills with zeros (`EmptyTensorCompute` in grouped_matmul_vector.h).
"""

import itertools

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
DIFFERENTIATED = [
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "_npu_moe_token_unpermute",
]
KERNELS = {}


def install():
    """The registrations last as long as the returned library."""
    library = torch.library.Library("npu", "IMPL")
    for name, function in KERNELS.items():
        library.impl(name, held_to_the_meta_kernel(getattr(torch.ops.npu, name).default, function), "CPU")
    for name in DIFFERENTIATED:
        formula = torch.library.get_kernel(f"npu::{name}", "AutogradPrivateUse1")
        for key in ("AutogradCPU", "AutogradMeta"):
            library.impl(name, formula.call_boxed, key, with_keyset=True)
    return library


def held_to_the_meta_kernel(operator, function):
    def describe(result):
        return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tree_leaves(result)]

    def run(*args, **kwargs):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = function(*args, **kwargs)
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().to("meta"), (args, kwargs))
            assert describe(result) == describe(operator(*meta_args, **meta_kwargs)), operator
        return result

    return run


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def require_alike(*tensors):
    assert len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].dtype in FLOATS, "the dtypes differ"
    assert all(tensor.numel() for tensor in tensors), "an operand is empty"


def require_dense(*tensors):
    require_alike(*tensors)
    assert all(tensor.is_contiguous() for tensor in tensors), "an operand is not contiguous"


@kernel
def npu_rms_norm(x, gamma, epsilon=1e-6):
    require_dense(x, gamma)
    assert 2 <= x.ndim <= 8 and gamma.shape == x.shape[-1:]
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


@kernel
def npu_rms_norm_backward(dy, x, gamma, rstd):
    require_dense(dy, x, gamma)
    unit, d_unit = x * rstd, dy.float() * gamma
    dx = rstd * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy * unit).sum_to_size(gamma.shape)


@kernel
def npu_rotary_mul(x, cos, sin, rotary_mode="half", rotate=None):
    """Of the documented layouts, only [B, S, heads, D]."""
    require_dense(x, cos, sin)
    assert rotary_mode == "half" and rotate is None
    batch, length, heads, width = x.shape
    assert width < 896 and width % 2 == 0 and batch < 1000 and heads < 1000, "past the documented sizes"
    assert cos.shape == sin.shape and cos.shape in [(1, length, 1, width), (batch, length, 1, width), x.shape]
    assert not (cos.abs() > 1).any() and not (sin.abs() > 1).any(), "cos or sin lies outside [-1, 1]"
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


@kernel
def npu_swiglu(x, dim=-1):
    require_dense(x)
    assert 1 <= x.ndim <= 8 and x.shape[dim] % 2 == 0
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


@kernel
def npu_swiglu_backward(grad, x, dim=-1):
    require_dense(grad, x)
    gate, up = x.float().chunk(2, dim)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim).to(x.dtype)


@kernel
def npu_moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    require_alike(tokens)
    assert not num_out_tokens and not padded_mode
    assert indices.dtype in (torch.int32, torch.int64) and indices.ndim == 2 and len(indices) == len(tokens)
    assert indices.numel() < 16777215 and indices.shape[1] <= 512, "past the documented sizes"
    assert indices.min() >= 0 and indices.max() < 16777215, "an id is out of range"
    slot_of_row = indices.flatten().argsort(stable=True)
    return tokens[slot_of_row // indices.shape[1]], slot_of_row.argsort().int()


def by_token(rows, row_of_slot, choices):
    """[M, H] -> fp32 [T, K, H]."""
    assert row_of_slot.dtype == torch.int32 and choices <= 512
    assert torch.equal(row_of_slot.sort().values, torch.arange(len(rows))), "the indices are not a permutation"
    return rows[row_of_slot].float().unflatten(0, (-1, choices))


@kernel
def npu_moe_token_permute_grad_v2(grad, row_of_slot, tokens, dtype, choices, padded_mode=False):
    require_dense(grad)
    return by_token(grad, row_of_slot, choices).sum(1).to(dtype)


@kernel
def npu_moe_token_unpermute(rows, row_of_slot, probs=None, padded_mode=False, restore_shape=None):
    require_alike(rows, probs)
    assert not padded_mode and restore_shape is None and probs.numel() == len(rows)
    return (by_token(rows, row_of_slot, probs.shape[1]) * probs[..., None]).sum(1).to(rows.dtype)


@kernel
def _npu_moe_token_unpermute(rows, *args):
    return npu_moe_token_unpermute(rows, *args), rows.clone()


@kernel
def npu_moe_token_unpermute_grad_v2(
    grad, row_of_slot, height, dtype, probs=None, padded_mode=False, restore_shape=None, rows=None
):
    require_dense(grad, probs, rows)
    d_rows = grad.new_full((height, grad.shape[1]), torch.nan, dtype=dtype)
    d_rows[row_of_slot] = (grad[:, None].float() * probs[..., None]).flatten(0, 1).to(dtype)
    return d_rows, (by_token(rows, row_of_slot, probs.shape[1]) * grad[:, None]).sum(2).to(probs.dtype)


def is_transposed(operand):
    """The operator takes contiguous matrices and transposed views of them, and limits the side that is innermost."""
    transposed = operand.stride()[-2:] == (1, operand.shape[-2]) and operand.shape[-2:] != (1, 1)
    stored = operand.mT if transposed else operand
    assert stored.is_contiguous(), "an operand is neither contiguous nor a transposed view"
    assert stored.shape[-1] < 65536, "past the documented sizes"
    return transposed


@kernel
def npu_grouped_matmul(x, weight, *, group_list, group_type, split_item, group_list_type=0):
    """One tensor each for x, the weight and the result; no bias, activation or quantisation."""
    (left,), (right,) = x, weight
    require_alike(left, right)
    assert split_item in (2, 3) and group_type in (0, 2) and left.ndim == 2
    assert group_list.dtype == torch.int64 and group_list.ndim == 1
    assert len(group_list) <= 1024, "past the documented sizes"
    assert group_list_type == 0 or (group_list_type == 1 and len(group_list) > 1), "a list of one count"
    bounds = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    assert bounds == sorted(bounds)
    assert bounds[-1] == left.shape[group_type // 2], "the groups do not cover the rows"
    groups = [(e, slice(start, end)) for e, (start, end) in enumerate(itertools.pairwise(bounds)) if end > start]
    left_transposed, right_transposed = is_transposed(left), is_transposed(right)
    if group_type == 0:
        assert not left_transposed, "x is transposed"
        assert right.shape[:-1] == (len(group_list), left.shape[1])
        out = left.new_full((len(left), right.shape[2]), torch.nan)
        for e, rows in groups:
            out[rows] = left[rows].double() @ right[e].double()
    else:
        assert left_transposed and not right_transposed, "x must be transposed, and the weight must not"
        assert right.shape[:-1] == left.shape[1:]
        out = left.new_zeros((len(group_list), len(left), right.shape[1]))
        for e, rows in groups:
            out[e] = left[:, rows].double() @ right[rows].double()
    return [out]
