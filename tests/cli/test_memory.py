"""Sizes past their limits, and running out of memory."""

import errno
import sys

import psutil
import pytest
import torch

from moepatch import KernelError
from moepatch.measure import machine, parity
from tests.machine import GPU

VERIFY = ("verify", "--backend", "reference", "--layers", 1, "--steps", 1)
BENCH = ("bench", "--model", "tiny", "--only", "layer", "--repeats", 1, "--json")
HEATMAP = ("heatmap", "a/model", "--text", "text")
LIMITS = [
    *((VERIFY, flag, limit) for flag, limit in {"tokens": 2**20, "layers": 1024, "steps": 100_000}.items()),
    *((BENCH, flag, limit) for flag, limit in {"tokens": 2**24, "length": 2**24, "layers": 1024}.items()),
    (BENCH, "repeats", 100_000),
    (BENCH, "skew", 10**6),
    (HEATMAP, "tokens", 2**30),
    (HEATMAP, "length", 2**30),
]


@pytest.mark.parametrize(("command", "flag", "limit"), LIMITS, ids=[f"{c[0]} --{flag}" for c, flag, _ in LIMITS])
def test_a_size_past_its_limit(cli, command, flag, limit):
    code, out, err = cli(*command, f"--{flag}", limit + 1)
    assert (code, out) == (2, "")
    assert err.startswith(f"moepatch: --{flag} is {limit + 1:,}") and err.endswith(f", and the limit is {limit:,}\n")


def wrapped(cause):
    error = KernelError("the launch failed")
    error.__cause__ = cause
    return error


def fail_with(error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(parity, "compare_step", fail)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        wrapped(RuntimeError("Triton Error [CUDA]: out of memory")),
    ],
    ids=lambda error: type(error).__name__,
)
def test_every_allocator_gets_the_same_line(cli, error, monkeypatch):
    fail_with(error, monkeypatch)
    code, _, err = cli(*VERIFY)
    assert (code, err.splitlines()[-1]) == (2, "moepatch: ran out of memory; try fewer --tokens or --layers")


def test_another_error_keeps_its_traceback(cli, monkeypatch):
    fail_with(RuntimeError("an illegal memory access"), monkeypatch)
    with pytest.raises(RuntimeError, match="illegal"):
        cli(*VERIFY)


@pytest.mark.parametrize(
    ("limit", "binds"), [("1048576\n", True), ("max\n", False), (f"{2**60}\n", False), (None, False)]
)
def test_a_containers_limit_caps_the_free_memory(limit, binds, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    if limit:
        (tmp_path / "memory.max").write_text(limit)
    free = machine.free_memory("cpu")
    assert free == 2**20 if binds else 2**20 < free <= psutil.virtual_memory().total


@pytest.mark.skipif(GPU or sys.platform != "linux", reason="needs Linux's limits, and the commands on the CPU")
def test_a_full_cpu_raises_before_the_system_kills(cli, monkeypatch):
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setattr(machine, "_free_on_host", lambda: 2**28)
    verify = cli(*VERIFY, "--tokens", "1024k")
    assert (verify.code, verify.out) == (2, "") and "ran out of memory" in verify.err
    bench = cli(*BENCH, "--tokens", 8, "16384k")
    assert [row["tokens"] for row in bench.json["results"]] == [8] and "does not fit in memory" in bench.err
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
