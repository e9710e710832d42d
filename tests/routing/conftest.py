import warnings

import pytest
import torch

from tests.models.conftest import exact_convolutions  # noqa: F401
from tests.trainers.conftest import offline, pytest_pyfunc_call  # noqa: F401

pytest.register_assert_rewrite("tests.routing.harness")


def _torch_functions():
    module = torch.utils.checkpoint
    return vars(module.CheckpointFunction)["forward"], module._CheckpointFrame.__init__


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    before = _torch_functions()
    yield
    assert _torch_functions() == before


@pytest.fixture(autouse=True)
def old_granite():
    """The tools follow Granite on releases where `apply()` does not patch it, and says so once it is imported."""
    warnings.filterwarnings(
        "ignore", "moepatch: cannot patch transformers.models.granitemoe.* needs transformers>=5.13"
    )
