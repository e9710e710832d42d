"""These tests need a process of their own, with torch_npu and stand-ins for CANN on its paths. `.ci/npu` makes one."""

import os

import pytest
import torch
from torch.utils.checkpoint import DefaultDeviceType

from moepatch.npu import limits
from tests.npu import emulator, harness


@pytest.fixture(autouse=True, scope="package")
def cpu_kernels():
    if not os.environ.get("TORCH_NPU_ON_CPU"):
        pytest.skip("needs the torch_npu wheel in a process of its own: run .ci/npu")
    import torch_npu  # noqa: F401

    # torch_npu makes this "npu", so that checkpointing CPU tensors would start the device.
    DefaultDeviceType.set_device_type("cpu")
    library = emulator.install()
    yield
    library._destroy()


@pytest.fixture(autouse=True)
def atlas_a2(cpu_kernels, monkeypatch):
    """Have the backend take CPU tensors for those of an Atlas A2. `monkeypatch.undo()` gives the real machine back."""
    device_problem = limits.device_problem.__wrapped__
    monkeypatch.setattr(limits, "device_problem", lambda kind, index: device_problem(kind.replace("cpu", "npu"), index))
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device=None: "Ascend910B3")
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: True)


@pytest.fixture(params=["all_local", "maybe_remote"])
def either_scatter(request, monkeypatch):
    """Run a test on both ways of laying out the slots."""
    monkeypatch.setattr(harness.Layer, "all_local", request.param == "all_local")
