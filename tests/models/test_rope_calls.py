"""The RoPE functions, called with the layouts that the towers and the indexer give them."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers

import moepatch
from moepatch.hf.discovery import targets_in
from tests.machine import DEVICE, HALF
from tests.models.checks import assert_same, calls
from tests.models.zoo import ZOO, cases, only, release

MODULES = {family.name: family.module for family in ZOO}


def ropes(name):
    source = Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py"
    found = targets_in(source.read_text(encoding="utf-8")).groups if source.exists() else {}
    return [attribute for attribute, group in found.items() if group == "rope"]


ROPES = {name: ropes(name) for name in MODULES}


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def assert_stock_results(call, *leaves):
    def run():
        torch.manual_seed(1)
        outputs = call()
        outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
        gradients = torch.autograd.grad(outputs, leaves, [randn(*output.shape) for output in outputs])
        return dict(enumerate([*outputs, *gradients]))

    before = [leaf.clone() for leaf in leaves]
    stock = run()
    moepatch.apply(backend="triton", strict=True)
    assert_same(run(), stock)
    assert calls("rope") == 1
    assert all(map(torch.equal, leaves, before))


@pytest.mark.parametrize(
    "name", cases(n for n, functions in ROPES.items() if "apply_rotary_pos_emb_vision" in functions)
)
def test_vision_heads_are_slices_of_one_projection(name):
    modeling = importlib.import_module(MODULES[name])
    qkv, cos, sin = randn(60, 3 * 4 * 72, grad=True), randn(60, 72), randn(60, 72)

    def call():
        q, k, _ = qkv.reshape(60, 3, 4, 72).permute(1, 0, 2, 3).unbind()
        return modeling.apply_rotary_pos_emb_vision(q, k, cos, sin)

    assert_stock_results(call, qkv)


@pytest.mark.parametrize("axis", [1, 2])
def test_the_heads_axis_is_not_guessed_from_the_shape(axis):
    modeling = importlib.import_module(MODULES["qwen3_moe"])
    q, k, cos, sin = randn(2, 4, 4, 16, grad=True), randn(2, 4, 4, 16, grad=True), randn(2, 4, 16), randn(2, 4, 16)
    by_position = (axis,) if release(">=5") else (None, axis)
    assert_stock_results(lambda: modeling.apply_rotary_pos_emb(q, k, cos, sin, *by_position), q, k)


@only(">=5.16", "the first release with Qwen4's indexer")
@pytest.mark.parametrize(
    ("shape", "tables", "axis"),
    [((2, 5, 3, 12), (2, 5, 8), 2), ((2, 3, 5, 12), (1, 5, 8), 1), ((5, 3, 12), (5, 8), 1)],
    ids=["batch", "shared tables", "no batch"],
)
def test_the_indexers_tables_get_their_gradients(shape, tables, axis):
    modeling = importlib.import_module(MODULES["qwen4_exp"])
    x, cos, sin = randn(*shape, grad=True), randn(*tables, grad=True), randn(*tables, grad=True)
    assert_stock_results(lambda: modeling.apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=axis), x, cos, sin)


@pytest.mark.parametrize("name", cases(ROPES))
def test_half_precision_heads_with_fp32_tables_get_stocks_dtype(name):
    """Autocast makes this mix. Attention then casts the result, so that a wrong dtype would not show in a model."""
    modeling = importlib.import_module(MODULES[name])

    def dtypes(function):
        heads = randn(3, 2, 8, dtype=HALF) if function.endswith("vision") else randn(1, 2, 3, 8, dtype=HALF)
        table = randn(3, 8) if function.endswith("vision") else randn(1, 3, 4 if name == "gpt_oss" else 8)
        rest = (randn(3, 1, 3, 8), randn(3, 1, 3, 8), [2, 1, 1]) if "multimodal" in function else (table, table)
        return [x.dtype for x in getattr(modeling, function)(heads, heads, *rest)]

    stock = [dtypes(function) for function in ROPES[name]]
    moepatch.apply(backend="triton", strict=True)
    assert [dtypes(function) for function in ROPES[name]] == stock
    assert calls("rope") == len(stock)
