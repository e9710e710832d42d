"""torch 2.8 and 2.9 bring a Triton that cannot build the kernels."""

import pytest
import triton

import moepatch
from moepatch.cuda import limits
from tests.tiny import assert_close, gradients, groups_run_on, tiny_model


def test_the_original_code_runs_and_the_release_is_named(monkeypatch):
    model = tiny_model()
    stock = gradients(model)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    monkeypatch.setattr(limits, "device_problem", limits.device_problem.__wrapped__)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match=r"Triton 3\.5\.1 is older than 3\.6"):
        assert_close(gradients(model), stock)
    assert not groups_run_on("triton")
