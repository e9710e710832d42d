import pytest
import torch


@pytest.fixture
def portable_tiles(pretend):
    """The pointer path that cards other than Hopper take."""
    pretend(capability=86, gluon=False)


@pytest.fixture
def without_gluon(pretend):
    """The plain kernels, as a release of Triton gets them that the Gluon ones are not known to work on."""
    pretend(gluon=False)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Every new buffer starts as NaN, or as the largest integer."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(float("nan") if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
