"""Choose the device that a command runs on."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

from moepatch.errors import OptionError

if TYPE_CHECKING:
    import torch


def choose(backend: str) -> torch.device:
    """A GPU before an NPU before the CPU, of those that the backend runs on."""
    if backend == "npu" and (reason := why_no_npu()):
        raise OptionError(f"backend npu needs an Ascend NPU, and {reason}; backend auto uses what this machine has")
    try:
        import torch
    except (ImportError, RuntimeError) as error:  # torch loads torch_npu by itself, and fails with it
        raise OptionError(f"importing torch fails with {root_cause(error)!r}; see `moepatch doctor`") from error
    if backend != "npu" and torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("cpu" if backend == "triton" or why_no_npu() else "npu")


def name_of(device: torch.device) -> str:
    import torch

    return "cpu" if device.type == "cpu" else torch.get_device_module(device.type).get_device_name()


def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def why_no_npu() -> str | None:
    """Imports torch_npu, which torch does not under TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
    if not has_torch_npu():
        return "torch_npu is not installed"
    try:
        import torch

        importlib.import_module("torch_npu")
    except Exception as error:  # a missing CANN library, or a release for another torch
        return f"importing torch_npu fails with {root_cause(error)!r}"
    return None if torch.get_device_module("npu").is_available() else "torch_npu finds no device"


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)
