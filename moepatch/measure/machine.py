"""What this machine can run: its device, and whether Triton can build and cache kernels on it."""

from __future__ import annotations

import importlib
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

_NETWORK_FILESYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "glusterfs",
    "wekafs",
    "panfs",
    "fuse.",
)
_CACHE_REMEDY = "Set TRITON_CACHE_DIR to a writable folder on a local disk."

Problem = dict[str, str]


def examine(backend: str) -> tuple[dict[str, str], list[Problem]]:
    """Facts for the report's `environment`, and problems. This touches the device."""
    import torch

    cuda = torch.cuda.is_available()
    facts = {"device": "no GPU"}
    if cuda:
        major, minor = torch.cuda.get_device_capability()
        facts["device"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} (sm{major}{minor})"
    if backend == "reference":
        return {**facts, "kernels": "none; the reference backend is plain PyTorch"}, []
    if backend == "npu":
        reason = "this release of moepatch has no npu backend"
        return {**facts, "kernels": "none"}, [_problem("backend", reason, "Use backend auto.")]
    if backend == "auto" and not cuda:
        return {**facts, "kernels": "none; without a GPU, backend auto runs the original code"}, []

    reason = triton_problem("cuda" if cuda else "cpu")
    if reason:
        remedy = "The kernels need Triton 3.6 or newer and an NVIDIA GPU from Ampere on, or TRITON_INTERPRET=1."
        return {**facts, "kernels": "none"}, [_problem("backend", reason, remedy)]
    import triton

    if triton.knobs.runtime.interpret:
        slow = _problem("backend", "TRITON_INTERPRET is set, so the GPU goes unused", "Unset TRITON_INTERPRET.")
        return {**facts, "kernels": "Triton's interpreter, which is for checks and not for speed"}, [
            slow
        ] if cuda else []
    facts["kernels"] = (
        "Triton, tuned for this GPU" if major == 9 else "Triton, with tiles that are not tuned for this GPU"
    )
    return facts, [*cache_problems(triton.knobs.cache.dir), *_compiler_problems()]


def triton_problem(device_type: str) -> str | None:
    try:
        limits = importlib.import_module("moepatch.cuda.limits")
    except ImportError as error:
        return f"the triton backend cannot be imported ({error})"
    return limits.device_problem(device_type, None)


def cache_problems(folder: str, mounts: str = "/proc/self/mounts") -> list[Problem]:
    path = Path(folder).expanduser().resolve()
    existing = next(parent for parent in (path, *path.parents) if parent.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return [_problem("Triton cache", f"{path} cannot be written ({error.strerror})", _CACHE_REMEDY)]
    kind = _filesystem(path, mounts)
    if kind.startswith(_NETWORK_FILESYSTEMS) and kind != "fuse.fuse-overlayfs":
        reason = f"{path} is on network storage ({kind}), where processes that compile at once can collide"
        return [_problem("Triton cache", reason, _CACHE_REMEDY)]
    return []


def _filesystem(path: Path, mounts: str) -> str:
    try:
        table = [line.split()[1:3] for line in Path(mounts).read_text().splitlines()]
    except OSError:
        return ""
    kinds = {Path(point.replace("\\040", " ")): kind for point, kind in table}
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


def free_memory(device_type: str) -> int | None:
    """In bytes, where it can be told."""
    if device_type == "cuda":
        import torch

        return torch.cuda.mem_get_info()[0]
    try:
        lines = Path("/proc/meminfo").read_text().splitlines()
    except OSError:
        return None
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")), None)
