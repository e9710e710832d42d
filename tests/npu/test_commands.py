"""`doctor`, `verify` and `bench` beside the real torch_npu: with no device, with no CANN, and with a pretended NPU."""

import json
import time

import pytest
import torch

from moepatch.measure import devices, machine, models, speed
from moepatch.patching.table import render
from tests.cli.conftest import cli  # noqa: F401
from tests.machine import python
from tests.tiny import GROUPS

NOTE = "note: the npu backend has not run on hardware; `moepatch verify` is the check to run on an NPU"


@pytest.fixture
def npus(monkeypatch):
    """torch_npu reports eight devices. Models that are built for one land on the CPU; this lists what was asked for."""
    monkeypatch.setattr(torch.npu, "is_available", lambda: True)
    monkeypatch.setattr(torch.npu, "device_count", lambda: 8)
    asked = []

    def on_cpu(build):
        def redirected(what, dtype, device, *rest):
            if device.type != "meta":
                asked.append(device.type)
                device = torch.device("cpu")
            return build(what, dtype, device, *rest)

        return redirected

    monkeypatch.setattr(models, "build", on_cpu(models.build))
    monkeypatch.setattr(speed, "build_layer", on_cpu(speed.build_layer))
    return asked


@pytest.mark.parametrize(
    ("backend", "alone", "beside_a_gpu"),
    [("auto", "npu", "cuda"), ("reference", "npu", "cuda"), ("npu", "npu", "npu"), ("triton", "cpu", "cuda")],
)
def test_the_choice_of_device(backend, alone, beside_a_gpu, npus, monkeypatch):
    assert devices.choose(backend).type == alone
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert devices.choose(backend).type == beside_a_gpu


@pytest.mark.parametrize("backend", ["auto", "npu"])
def test_doctor_shows_the_npus_and_the_warning(backend, npus):
    facts, problems = machine.examine(backend)
    assert (facts["device"], problems) == ("8 x Ascend910B3 (NPU)", [])
    assert facts["kernels"].startswith("the operators of torch_npu 2.13")
    assert f"note: {facts['note']}" == NOTE


def test_doctor_flags_an_old_chip(npus, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device=None: "Ascend910A")
    facts, (problem,) = machine.examine("auto")
    assert facts["kernels"] == "none"
    assert problem["reason"].endswith("this is an Ascend910A")


def test_without_a_device_only_backend_npu_is_a_problem():
    assert machine.examine("auto")[1] == []
    result = python("-m", "moepatch", "doctor", "--json", MOEPATCH_BACKEND="npu", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    report = json.loads(result.stdout)
    assert (result.returncode, [p["reason"] for p in report["problems"]]) == (1, ["torch_npu finds no device"])
    assert NOTE in render(report).splitlines()


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_backend_npu_without_a_device_is_bad_input(command, cli, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MOEPATCH_BACKEND", "npu")
    result = cli(command)
    assert (result.code, result.out) == (2, "")
    assert "backend npu needs an Ascend NPU, and torch_npu finds no device" in result.err


@pytest.mark.parametrize(("command", "code"), [("doctor", 1), ("verify", 2)])
def test_without_cann_the_missing_library_is_named(command, code):
    result = python("-m", "moepatch", command, LD_LIBRARY_PATH=None)
    assert result.returncode == code
    assert "libhccl.so" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert ("set_env.sh" in result.stdout) == (command == "doctor")


def test_verify_picks_the_npu(npus, cli):  # noqa: F811
    result = cli("verify", "--layers", 2, "--steps", 1, "--json")
    report = result.json
    assert (result.code, report["failures"], npus) == (0, [], ["npu"])
    assert [report[key] for key in ("backend", "device", "dtype", "tokens")] == ["npu", "Ascend910B3", "bfloat16", 1024]
    assert {patch["group"] for patch in report["status"]["patches"] if patch["calls"].get("npu")} == GROUPS - {"layer"}
    assert "torch_npu's operators on Ascend910B3" in result.err


def test_verify_fails_on_a_wrong_operator(npus, cli, monkeypatch):  # noqa: F811
    right = torch.ops.npu.npu_swiglu
    monkeypatch.setattr(torch.ops.npu, "npu_swiglu", lambda z: right(z) * 1.001)
    result = cli("verify", "--layers", 2, "--steps", 1, "--tokens", 19, "--dtype", "fp32")
    assert result.code == 1
    assert "FAILED" in result.out


def test_the_npus_own_memory_decides_whether_a_model_fits(monkeypatch):
    monkeypatch.setattr(torch.npu, "mem_get_info", lambda: (2**30, 2**36))
    assert machine.free_memory("npu") == 2**30


class HostEvent:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.ms = 1e3 * time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.ms - self.ms


def test_bench_uses_the_npus_clock_and_allocator(npus, cli, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MOEPATCH_BACKEND", "npu")  # auto would go by the tensors, which are on the CPU
    monkeypatch.setattr(torch.npu, "Event", HostEvent)
    for name, size in [("reset_peak_memory_stats", None), ("memory_allocated", 2**20), ("max_memory_allocated", 2**22)]:
        monkeypatch.setattr(torch.npu, name, lambda device, size=size: size)
    result = cli("bench", "--model", "tiny", "--layers", 1, "--repeats", 1, "--tokens", 8, "--json")
    report = result.json
    assert (result.code, report["environment"]["device"], npus) == (0, "Ascend910B3", ["npu", "npu"])
    assert [(row["what"], row["patched"]["peak_mib"]) for row in report["results"]] == [("layer", 3), ("step", 3)]
    assert "CPU" not in result.err
