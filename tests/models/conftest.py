import pytest
import torch

pytest.register_assert_rewrite("tests.models.checks")


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN rounds fp32 to TF32 by default, which turns differences in the last bit into larger ones."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
