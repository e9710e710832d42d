"""What ran, and whether it gave stock's numbers."""

from collections import Counter

import torch

import moepatch
from moepatch.measure.parity import FP32_LIMIT


def assert_fused(report, calls, backend="triton"):
    """Exactly these calls, by group, and nothing on the original code.

    The `layer` group's calls count under the groups whose work they do. Where it steps down, those groups run alone.
    """
    ran = Counter()
    for patch in [patch for patch in report["patches"] if patch["group"] != "layer"]:
        assert patch["fallbacks"] == {}, patch
        ran.update({(patch["group"], name): count for name, count in patch["calls"].items()})
    assert dict(ran) == {(group, backend): count for group, count in calls.items()}
    assert report["problems"] == []
    # Before 5.13 such a router only computes logits, and its block's choice of experts is what runs fused.
    modules = [m for m in report["unreached"] if not m["type"].endswith(("DecoderLayer", "Attention"))]
    assert [m for m in modules if not (m["type"].endswith("TopkRouter") and "5.13" in m["reason"])] == []


def assert_parity(step):
    assert [check for check in step.checks if not check.passed] == []


def calls(group):
    """Fused calls since `apply()`, on any backend."""
    patches = moepatch.status().to_dict()["patches"]
    return sum(sum(patch["calls"].values()) for patch in patches if patch["group"] == group)


def take_gradients(model):
    """Every trained parameter's gradient, with zeros for `None`. The model is left without any."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    model.zero_grad()
    return found


def train_step(model, batch):
    output = model(**batch)
    output.loss.backward()
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **take_gradients(model)}


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    for name, want in expected.items():
        got = results[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        assert (got - want).norm() <= FP32_LIMIT * want.norm(), name
