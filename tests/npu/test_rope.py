import pytest
import torch

from moepatch import ops
from moepatch.ops import RopeStyle
from moepatch.ops.rope import reference
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, assert_matches, new_site, saved_by

STYLES = {
    "whole": (RopeStyle(), 64),
    "partial": (RopeStyle(), 24),
    "half_tables": (RopeStyle(half_tables=True), 32),
    "adjacent": (RopeStyle(adjacent=True), 64),
    "adjacent_partial": (RopeStyle(adjacent=True), 24),
    "adjacent_half_tables": (RopeStyle(half_tables=True, adjacent=True), 32),
    "pairs": (RopeStyle(adjacent=True, stay_adjacent=True), 64),
    "pairs_half_tables": (RopeStyle(half_tables=True, adjacent=True, stay_adjacent=True), 32),
    "trailing_pairs": (RopeStyle(adjacent=True, stay_adjacent=True, trailing=True), 24),
    "keep_dtype": (RopeStyle(keep_dtype=True), 64),
}


def heads(batch, count, length, dtype=torch.float32):
    """As attention makes them: a transposed view of the projection's output."""
    return randn(batch, length, count, 64, dtype=dtype).transpose(1, 2)


def check(q, k, name="whole", table_batch=1, table_dtype=None):
    style, width = STYLES[name]
    # Unlike real tables these differ between their halves, so a backward that does not swap them fails.
    cos, sin = (randn(table_batch, q.shape[2], width, dtype=table_dtype or q.dtype) for _ in range(2))
    return assert_matches(
        lambda site, q, k=None: ops.rope(site, q, k, cos, sin, style),
        lambda q, k=None: reference(q, k, cos, sin, style),
        [q] if k is None else [q, k],
    )


@pytest.mark.parametrize("table_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_styles_and_dtypes(style, dtype, table_dtype):
    check(heads(2, 4, 19, dtype), heads(2, 1, 19, dtype), style, 2, table_dtype)


@pytest.mark.parametrize("length", [0, 1, 3])
@pytest.mark.parametrize("style", STYLES)
def test_one_table_for_the_batch(style, length):
    """With as many heads as positions, tables on the wrong axis would have the right shape."""
    check(heads(2, 3, length), None, style)


def test_results_keep_the_layout_of_attention():
    q, k = heads(2, 4, 7), heads(2, 2, 7)
    assert [result.stride() for result in check(q, k)[:2]] == [q.stride(), k.stride()]


def test_other_strides():
    check(randn(2, 4, 7, 64), randn(2, 2, 64, 7).mT)
    check(*[part.transpose(0, 1)[None] for part in randn(60, 3, 4, 64).unbind(1)[:2]])


def test_a_frozen_k_stays_frozen():
    table = randn(1, 7, 64)
    results = ops.rope(new_site(), heads(1, 4, 7).requires_grad_(), heads(1, 2, 7), table, table, RopeStyle())
    assert [result.requires_grad for result in results] == [True, False]


def test_only_the_tables_are_kept():
    q, table = heads(1, 4, 7).requires_grad_(), randn(1, 7, 64)
    saved = saved_by(lambda: ops.rope(new_site(), q, q, table, table, RopeStyle()))
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 7} == {table.data_ptr()}  # and a scale a position


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("factor", [0.0, 1.0, 1 + 2**-23, 1.3466, 2.0, 16 + 2**-19], ids=str)
def test_tables_that_yarn_has_scaled(factor, dtype):
    """gpt-oss has 1.3466. The emulator refuses a table past 1, and bringing one into range must cost no accuracy."""
    angles = torch.arange(19.0)[None, :, None] * torch.logspace(0, -4, 32).repeat(2)
    cos, sin, q = (factor * angles.cos()).to(dtype), (factor * angles.sin()).to(dtype), heads(2, 4, 19, dtype)
    y, _ = assert_matches(
        lambda site, q: ops.rope(site, q, None, cos, sin, RopeStyle()),
        lambda q: reference(q, None, cos, sin, RopeStyle()),
        [q],
    )
    exact, _ = reference(q, None, cos, sin, RopeStyle())
    torch.testing.assert_close(y, exact, rtol=0, atol=factor * 2**-23 if dtype == torch.float16 else 0)  # subnormals


def test_the_emulator_refuses_tables_past_one():
    x, table = randn(1, 3, 2, 8), torch.ones(1, 3, 1, 8)
    for tables in ((1.01 * table, table), (table, -1.01 * table)):
        with pytest.raises(AssertionError, match="outside"):
            torch.ops.npu.npu_rotary_mul(x, *tables)
