import importlib

import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.ops import RopeStyle
from moepatch.ops.rope import reference, rotate_back
from tests.kernels.harness import assert_matches, new_site, randn
from tests.machine import DTYPES, GPU, HALF


def heads(batch, count, length, width, dtype=torch.float32):
    """As attention makes them: a transposed view of the projection's output."""
    return randn(batch, length, count, width, dtype=dtype).transpose(1, 2)


def check(q, k, table_shape, style=RopeStyle(), table_dtype=None):  # noqa: B008
    # Unlike real tables these differ between their halves, so a kernel that reads only one half fails.
    cos, sin = (randn(*table_shape, dtype=table_dtype or q.dtype) for _ in range(2))
    return assert_matches(
        lambda site, q, k=None: ops.rope(site, q, k, cos, sin, style),
        lambda q, k=None: reference(q, k, cos, sin, style),
        [q] if k is None else [q, k],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("table_batch", [1, 2])
def test_real_shape(dtype, table_batch):
    length = 4096 if GPU else 9
    q, k = heads(2, 32, length, 128, dtype), heads(2, 4, length, 128, dtype)
    q_out, k_out, *_ = check(q, k, (table_batch, length, 128))
    assert (q_out.stride(), k_out.stride()) == (q.stride(), k.stride())


@pytest.mark.parametrize("length", [0, 1, 37])
def test_sizes_that_nothing_divides(length):
    check(heads(3, 5, length, 72), heads(3, 3, length, 72), (3, length, 72))


@pytest.mark.parametrize(
    ("style", "table_width"),
    [
        (RopeStyle(), 24),
        (RopeStyle(half_tables=True), 32),
        (RopeStyle(adjacent=True), 64),
        (RopeStyle(half_tables=True, adjacent=True), 32),
        (RopeStyle(adjacent=True, stay_adjacent=True), 64),
        (RopeStyle(half_tables=True, adjacent=True, stay_adjacent=True), 12),
        (RopeStyle(trailing=True), 24),
        (RopeStyle(adjacent=True, stay_adjacent=True, trailing=True), 24),
    ],
    ids=["partial", "half_tables", "adjacent", "adjacent_half_tables", "pairs", "half_pairs", "last", "last_pairs"],
)
def test_styles(style, table_width):
    check(heads(2, 100, 5, 64), heads(2, 1, 5, 64), (1, 5, table_width), style)
    # The backward that serves second derivatives and batched gradients.
    x, grad, (cos, sin) = heads(2, 3, 5, 64).requires_grad_(), heads(2, 3, 5, 64), randn(2, 1, 5, table_width)
    (expected,) = torch.autograd.grad(reference(x, None, cos, sin, style)[0], x, grad)
    torch.testing.assert_close(rotate_back(grad, cos, sin, style), expected)


def test_queries_alone():
    check(heads(2, 4, 7, 16), None, (2, 7, 8))


@pytest.mark.parametrize("keep_dtype", [False, True])
def test_fp32_tables_with_16_bit_heads(keep_dtype):
    check(
        heads(1, 4, 37, 16, HALF),
        heads(1, 2, 37, 16, HALF),
        (1, 37, 16),
        RopeStyle(keep_dtype=keep_dtype),
        torch.float32,
    )


def test_slices_of_one_qkv_tensor_are_read_in_place(monkeypatch):
    kernels = importlib.import_module("moepatch.cuda.rope")
    seen, launch = [], kernels.launch
    monkeypatch.setattr(kernels, "launch", lambda *args: seen.append(args) or launch(*args))
    q, k, _ = (part.transpose(0, 1)[None] for part in randn(60, 3, 4, 72).unbind(1))
    check(q, k, (1, 60, 72))
    assert {q.data_ptr(), k.data_ptr()} <= {arg.data_ptr() for arg in seen[0] if isinstance(arg, torch.Tensor)}


def test_contiguous_heads():
    check(randn(2, 4, 7, 16), randn(2, 2, 16, 7).mT, (2, 7, 16))


def test_a_frozen_k_stays_frozen():
    q, k, table = heads(1, 4, 7, 16).requires_grad_(), heads(1, 2, 7, 16), randn(1, 7, 16)
    q_out, k_out = ops.rope(new_site(), q, k, table, table, RopeStyle())
    assert not k_out.requires_grad
    expected = torch.autograd.grad(reference(q, k, table, table, RopeStyle())[0].sum(), q)
    torch.testing.assert_close(torch.autograd.grad(q_out.sum(), q), expected)


def test_learned_tables_are_declined():
    q, table = heads(1, 4, 7, 16), randn(1, 7, 16).requires_grad_()
    with pytest.raises(moepatch.FallbackError, match="cos or sin needs a gradient"):
        ops.rope(new_site(), q, q, table, table, RopeStyle())
