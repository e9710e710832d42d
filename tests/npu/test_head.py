"""The head's two ops on the npu backend, against a head that holds all its logits."""

import pytest
import torch

import moepatch
from moepatch import ops
from moepatch.hf.head.lazy import is_unread
from moepatch.measure.parity import compare_step
from moepatch.ops.log_probs import SLICE
from tests.models.checks import assert_fused, assert_parity
from tests.models.zoo import SPECIMENS, cases
from tests.npu.harness import assert_matches
from tests.ops import test_cross_entropy as loss
from tests.ops import test_log_probs as scores

MODES = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "autocast": (torch.float32, torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
def test_cross_entropy(mode):
    dtype, autocast = MODES[mode]
    *tensors, labels = loss.inputs(100, 32, SLICE + 1003, dtype)
    assert_matches(loss.fused(labels, 0.7), loss.plain(labels, 0.7), tensors, autocast=autocast)


@pytest.mark.parametrize("mode", MODES)
def test_log_probs_and_entropy(mode):
    dtype, autocast = MODES[mode]
    *tensors, labels = scores.inputs((4, 25), SLICE + 1003, dtype)

    def fused(site, hidden, weight):
        return ops.token_log_probs(site, hidden, weight, labels, 0.7, -100, True)

    assert_matches(fused, scores.plain(labels), tensors, autocast=autocast)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen3_vl_moe"]))
def test_a_model_with_the_loss_group(name):
    specimen = SPECIMENS[name]
    model = specimen.build()
    moepatch.apply(enable="loss", backend="npu", strict=True)
    step = compare_step(model, specimen.batch(model), backend="npu")
    assert_fused(step.status, specimen.calls, "npu")
    assert_parity(step)
    assert "lm_head.weight" in [check.name for check in step.checks]
    assert is_unread(model(**specimen.batch(model)).logits)
