"""Without a GPU the kernels run in Triton's interpreter; with one, the same tests run compiled, at real sizes."""

import os
import shutil
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for variable in [name for name in os.environ if name.startswith("MOEPATCH_")]:
    del os.environ[variable]
torch.set_num_threads(1)


if not os.environ.get("TORCH_NPU_ON_CPU"):
    collect_ignore = ["npu"]  # .ci/npu runs these, in a process that has the torch_npu wheel


def _imports_many_families(item):
    """These run last. Once eighty modeling modules are imported, each `apply()` takes 0.2 s to patch them all."""
    return hasattr(item.module, "architectures") or item.path.name == "test_routers.py"


def pytest_collection_modifyitems(config, items):
    elsewhere = {item for item in items if any(mark.args[0] for mark in item.iter_markers("elsewhere"))}
    config.hook.pytest_deselected(items=list(elsewhere))
    items[:] = sorted((item for item in items if item not in elsewhere), key=_imports_many_families)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def private_runtime_folder():
    folder = os.environ["XDG_RUNTIME_DIR"] = tempfile.mkdtemp()
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_compiling_ahead(monkeypatch):
    """Tests count launches and recordings, and a rehearsal would add to those of whichever ran first.

    The processes that tests start do compile ahead.
    """
    if torch.cuda.is_available():
        monkeypatch.setattr("moepatch.cuda.ahead.collect.spare_cores", lambda: 1)


@pytest.fixture(autouse=True)
def unpatched():
    import moepatch

    torch.manual_seed(0)
    yield
    moepatch.revert()
    torch.cuda.empty_cache()  # several workers share one card


@pytest.fixture
def pretend(monkeypatch):
    """A function that changes facts about the GPU."""
    from moepatch.cuda import device

    def change(**facts):
        describe = device._describe
        monkeypatch.setattr(device, "_describe", lambda where: describe(where)._replace(**facts))

    return change
