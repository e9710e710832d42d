import importlib
import tempfile
from pathlib import Path

import huggingface_hub.constants
import pytest

from tests.trainers import ranks

_results = {}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports every trainer that is built. The hub client has read its variables by now, so set both."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)


def _needs_ranks(item):
    return hasattr(getattr(item, "function", None), "on_two_ranks")


def _is_skipped(item):
    return any(mark.name == "skip" or (mark.name == "skipif" and mark.args[0]) for mark in item.iter_markers())


def run_case(module, function, parameters):
    """Inside a rank."""
    getattr(importlib.import_module(module), function)(**parameters)


def _launch(items):
    """One launch serves every file. DeepSpeed changes torch for the rest of the process, so its tests go last."""
    cases = {}
    for item in sorted(items, key=lambda item: "zero3" in item.originalname):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        arguments = {"module": item.module.__name__, "function": item.originalname, "parameters": parameters}
        cases[item.nodeid] = (run_case.__name__, arguments)
    with tempfile.TemporaryDirectory() as folder:
        return ranks.launch(__name__, cases, Path(folder))


def pytest_pyfunc_call(pyfuncitem):
    if not _needs_ranks(pyfuncitem):
        return None
    if pyfuncitem.nodeid not in _results:
        _results.update(_launch([i for i in pyfuncitem.session.items if _needs_ranks(i) and not _is_skipped(i)]))
    results = _results[pyfuncitem.nodeid]
    failures = [f"rank {rank}: {text}" for rank, (outcome, text) in enumerate(results) if outcome == "failed"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if results[0][0] == "skipped":
        pytest.skip(results[0][1])
    return True
