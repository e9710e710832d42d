"""What this machine can run: its device, and whether Triton can build and cache kernels on it."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil

from moepatch.errors import OptionError
from moepatch.measure import devices
from moepatch.patching.options import wants_gluon

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs", "fuse.")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CACHE_REMEDY = "Set TRITON_CACHE_DIR to a writable folder on a local disk."
_NPU_REMEDY = "The npu backend needs an Atlas A2 or newer, CANN's environment, and the torch_npu for this torch."
_NPU_NOTE = "the npu backend has not run on hardware; `moepatch verify` is the check to run on an NPU"

Problem = dict[str, str]


def examine(backend: str) -> tuple[dict[str, str], list[Problem]]:
    """Facts for the report's `environment`, and problems. This touches the device."""
    import torch

    cuda, no_npu = torch.cuda.is_available(), devices.why_no_npu()
    facts = {"device": "no GPU"}
    if backend == "npu" or devices.has_torch_npu():
        facts = {"device": f"no GPU, and {no_npu}" if no_npu else _describe_npus(), "note": _NPU_NOTE}
    if cuda and (no_npu or backend != "npu"):
        major, minor = torch.cuda.get_device_capability()
        facts["device"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} (sm{major}{minor})"
    if backend == "reference":
        return {**facts, "kernels": "none; the reference backend is plain PyTorch"}, []
    if backend == "npu" or (backend == "auto" and not cuda and not no_npu):
        if reason := no_npu or importlib.import_module("moepatch.npu.limits").device_problem("npu", None):
            return {**facts, "kernels": "none"}, [_problem("backend", reason, _NPU_REMEDY)]
        return {**facts, "kernels": f"the operators of torch_npu {sys.modules['torch_npu'].__version__}"}, []
    if backend == "auto" and not cuda:
        # On a cluster's login node, a cache that was set by hand is the one that the GPU nodes will use.
        cache = os.environ.get("TRITON_CACHE_DIR")
        problems = cache_problems(cache) if cache else []
        return {**facts, "kernels": "none; without a GPU, backend auto runs the original code"}, problems

    reason = triton_problem("cuda" if cuda else "cpu")
    if reason:
        remedy = "The kernels need Triton 3.6 or newer and an NVIDIA GPU from Ampere on, or TRITON_INTERPRET=1."
        return {**facts, "kernels": "none"}, [_problem("backend", reason, remedy)]
    import triton

    if triton.knobs.runtime.interpret:
        slow = _problem("backend", "TRITON_INTERPRET is set, so the GPU goes unused", "Unset TRITON_INTERPRET.")
        facts["kernels"] = "Triton's interpreter, which is for checks and not for speed"
        return facts, [slow] if cuda else []
    facts["kernels"] = describe_kernels(major)
    return facts, [*cache_problems(triton.knobs.cache.dir), *_compiler_problems()]


def describe_kernels(major: int) -> str:
    from moepatch.cuda import device

    if major != 9:
        return "Triton, with tiles that are not tuned for this GPU"
    if not device.has_known_gluon():
        return f"Triton, tuned for this GPU; the faster Gluon kernels need triton{device.GLUON_RELEASES}"
    if not wants_gluon():
        return "Triton, tuned for this GPU; MOEPATCH_GLUON turns the faster Gluon kernels off"
    return "Triton, tuned for this GPU, with Gluon kernels for 16-bit experts whose sides are multiples of 256"


def _describe_npus() -> str:
    import torch

    npu = torch.get_device_module("npu")
    return f"{npu.device_count()} x {npu.get_device_name()} (NPU)"


def triton_problem(device_type: str) -> str | None:
    try:
        limits = importlib.import_module("moepatch.cuda.limits")
    except ImportError as error:
        return f"the triton backend cannot be imported ({error})"
    return limits.device_problem(device_type, None)


def cache_problems(folder: str) -> list[Problem]:
    path = Path(folder).expanduser().resolve()
    existing = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return [_problem("Triton cache", f"{path} cannot be written ({error.strerror})", _CACHE_REMEDY)]
    kind = _filesystem(path)
    if kind.startswith(_NETWORK) and kind != "fuse.fuse-overlayfs":
        reason = f"{path} is on network storage ({kind}), where processes that compile at once can collide"
        return [_problem("Triton cache", reason, _CACHE_REMEDY)]
    return []


def _filesystem(path: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[parent] for parent in (path, *path.parents) if parent in kinds), "")


def _compiler_problems() -> list[Problem]:
    """Triton builds a small C launcher the first time it runs."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return [_problem("C compiler", "Triton needs one, and none is on PATH", "Install gcc, or set CC.")]
    schemes = (sysconfig.get_default_scheme(), "posix_prefix")
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in schemes):
        return [_problem("Python headers", "Triton needs Python.h, which is missing", "Install python3-dev.")]
    return []


def _problem(what: str, reason: str, remedy: str) -> Problem:
    return {"what": what, "reason": reason, "remedy": remedy}


def require_memory(needed: int, device_type: str, advice: str) -> None:
    """Better an error now than a download followed by the system's out-of-memory killer."""
    free = free_memory(device_type)
    if needed > free:
        raise OptionError(f"this needs {needed / 2**30:.1f} GiB of memory and {free / 2**30:.1f} are free; {advice}")


def free_memory(device_type: str) -> int:
    """In bytes."""
    if device_type != "cpu":
        import torch

        return torch.get_device_module(device_type).mem_get_info()[0]
    return _free_on_host()


def _free_on_host() -> int:
    available = psutil.virtual_memory().available
    # psutil reports the whole machine, even in a container. The container's limit is a number, or "max" for none.
    with contextlib.suppress(OSError, ValueError):
        return min(available, int(_CONTAINER_LIMIT.read_text()))
    return available


@contextlib.contextmanager
def within_free_memory(device_type: str) -> Iterator[None]:
    """Make the CPU raise when it is full, as an accelerator does. Linux would grant the memory and then kill us."""
    if device_type != "cpu" or not psutil.LINUX:
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # In a sandbox psutil warns of statistics that are missing, and not used here.
        most = psutil.Process().memory_info().data + _free_on_host() + psutil.swap_memory().free
    resource.setrlimit(resource.RLIMIT_DATA, (min([most, *(limit for limit in limits if limit >= 0)]), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
