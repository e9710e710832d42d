"""Patching over a trainer's own kernels, on every release. `tests/verl` does it with verl, which pins one."""

import sys

import pytest
from torch import nn

import moepatch
from moepatch.hf import takeover
from tests.models.checks import assert_fused, assert_same, train_step
from tests.models.zoo import SPECIMENS, only


@pytest.fixture(autouse=True)
def this_module_is_the_trainer(monkeypatch):
    monkeypatch.setattr(takeover, "OUTRANKED", {__name__})


def trainers_forward(self, *args):
    raise AssertionError("the trainer's kernel ran")


class TrainersBlock(nn.Module):
    pass


def test_a_norm_that_some_releases_import_from_another_family(monkeypatch):
    specimen = SPECIMENS["qwen2_5_vl"]
    model = specimen.build()
    batch = specimen.batch(model)
    stock = train_step(model, batch)
    (norm,) = {type(module) for module in model.modules() if type(module).__name__.endswith("RMSNorm")}
    monkeypatch.setattr(norm, "forward", trainers_forward)
    with moepatch.patched(backend="reference", strict=True):
        assert_same(train_step(model, batch), stock)
        assert_fused(moepatch.status(model).to_dict(), specimen.calls, "reference")
    assert norm.forward is trainers_forward


@only(">=4.57", "the first release with Qwen3-VL-MoE")
def test_a_swapped_block_gives_way_to_the_very_class_that_transformers_knows(monkeypatch):
    home, name = sys.modules[type(SPECIMENS["qwen3_vl_moe"].build()).__module__], "Qwen3VLMoeTextSparseMoeBlock"
    stock = getattr(home, name)
    monkeypatch.setattr(home, name, TrainersBlock)
    with moepatch.patched(backend="reference", strict=True):
        assert getattr(home, name) is stock
    assert getattr(home, name) is TrainersBlock
