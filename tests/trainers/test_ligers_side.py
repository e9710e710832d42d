"""The job's benchmark puts Liger on the model that the other sides use too."""

import sys

import pytest
import torch

from benchmarks import job as benchmark
from moepatch.measure import job
from tests.parallel.harness import STACKED
from tests.trainers.harness import need

pytestmark = [pytest.mark.slow, pytest.mark.elsewhere(not STACKED, reason="Liger's experts need transformers 5")]


def test_liger_goes_under_the_adapters_and_leaves_no_trace(monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
    need("peft")
    liger = need("liger_kernel.transformers.swiglu")
    model = job.Job(job.build(job.config_of("tiny", 1), torch.float32, torch.device("cpu"))).base
    block, modeling = model.model.layers[0].mlp, sys.modules[type(model).__module__]
    wrapper, holders = block.experts, [modeling, *model.modules()]
    before = [dict(vars(holder)) for holder in holders]
    with benchmark.liger(model):
        assert block.experts is wrapper and "forward" not in vars(wrapper)
        assert wrapper.get_base_layer().forward.__func__ is liger.LigerExperts.forward
        for function in (model.forward, model.model.norm.forward, modeling.apply_rotary_pos_emb):
            assert function.__module__.startswith("liger_kernel")
    assert [vars(holder) for holder in holders] == before
