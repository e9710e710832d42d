import pytest
import torch

from moepatch.cuda import device
from moepatch.cuda.experts import passes, separate


def pretend(monkeypatch, **facts):
    for module in (passes, separate):
        monkeypatch.setattr(module, "gpu_of", lambda tensor: device.gpu_of(tensor)._replace(**facts))


@pytest.fixture
def portable_tiles(monkeypatch):
    """The pointer path that cards other than Hopper take."""
    pretend(monkeypatch, capability=80, gluon=False)


@pytest.fixture
def without_gluon(monkeypatch):
    """The plain kernels, as a release of Triton gets them that the Gluon ones are not known to work on."""
    pretend(monkeypatch, gluon=False)


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Every new buffer starts as NaN, or as the largest integer."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(float("nan") if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
