"""Calls that the backend declines, each beside the largest that it takes."""

import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.npu.limits import declines
from moepatch.ops import RopeStyle
from moepatch.ops.experts import spec_of
from tests.kernels.harness import randn, random_packed
from tests.npu.harness import layer_of, new_site


def rope(batch=1, q_heads=1, k_heads=1, width=8, rotated=8):
    table = randn(1, 2, rotated)
    q, k = randn(batch, q_heads, 2, width), randn(batch, k_heads, 2, width)
    return ops.rope(new_site(), q, k, table, table, RopeStyle())


@pytest.mark.parametrize(
    ("largest", "too_large", "reason"),
    [
        ((4, 2, 1024, 2), (4, 2, 1025, 2), "more than 1024 experts"),
        ((4, 2, 513, 512), (4, 2, 513, 513), "a token has more than 512 experts"),
        ((65535, 2, 2, 2), (65536, 2, 2, 2), "a side longer than 65535"),
        ((4, 32767, 2, 2), (4, 32768, 2, 2), "a side longer than 65535"),
    ],
    ids=["E", "K", "H", "I"],
)
@pytest.mark.parametrize("layout", ["plain", "transposed", "listed"])
def test_expert_sizes(layout, largest, too_large, reason):
    assert all(result.isfinite().all() for result in layer_of(layout, 2, largest).run()[0])
    with pytest.raises(moepatch.FallbackError, match=reason):
        layer_of(layout, 2, too_large).run()


def test_the_slot_limit_counts_the_filler_tokens():
    experts = ops.Experts(ops.Projection(ops.Dense(randn(8, 4, 2))), ops.Projection(ops.Dense(randn(8, 2, 2))))

    def problem(tokens):
        x, ids = randn(1, 2).expand(tokens, 2), torch.zeros(1, 2, dtype=torch.int64).expand(tokens, 2)
        return declines("experts", [x], (x, ids, x, experts, spec_of(experts, x.dtype)))

    assert problem((2**24 - 2) // 2 - 4) is None
    assert "tokens times top-k" in problem((2**24 - 2) // 2 - 3)


def test_packed_weights():
    up, down = (ops.Projection(random_packed("int4", (2, rows, 32), 2, torch.float32)) for rows in (64, 32))
    with pytest.raises(moepatch.FallbackError, match="no quantised weights"):
        ops.experts(new_site(), randn(1, 32), torch.zeros(1, 1, dtype=torch.int64), randn(1, 1), ops.Experts(up, down))


@pytest.mark.parametrize("axis", ["batch", "q_heads", "k_heads"])
def test_rope_batch_and_heads(axis):
    assert rope(**{axis: 999})
    with pytest.raises(moepatch.FallbackError, match="more than 999"):
        rope(**{axis: 1000})


def test_rope_width():
    assert rope(width=1024, rotated=894)
    with pytest.raises(moepatch.FallbackError, match="more than 894 channels"):
        rope(width=1024, rotated=896)


def test_rope_with_jit_compilation(monkeypatch):
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: False)
    with pytest.raises(moepatch.FallbackError, match="JIT compilation"):
        rope()


def test_learned_rope_tables():
    q, table = randn(1, 4, 7, 16), randn(1, 7, 16).requires_grad_()
    with pytest.raises(moepatch.FallbackError, match="cos or sin needs a gradient"):
        ops.rope(new_site(), q, q, table, table, RopeStyle())


@pytest.mark.parametrize("chip", ["Ascend910A", "Ascend910B", "Ascend910ProB", "Ascend910PremiumA", "Ascend310P3"])
def test_chips_before_the_a2(chip, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: chip)
    with pytest.raises(moepatch.FallbackError, match=f"Atlas A2 or newer, and this is an {chip}"):
        rope()


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391", "Ascend950PR"])
def test_chips_from_the_a2_on(chip, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: chip)
    assert rope()
