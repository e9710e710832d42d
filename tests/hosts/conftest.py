import tempfile
from pathlib import Path

import huggingface_hub.constants
import pytest

from tests.hosts import ranks

_results = {}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports every trainer that is built. The hub client has read its variables by now, so set both."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)


def _needs_ranks(item):
    return hasattr(getattr(item, "function", None), "on_two_ranks")


def pytest_pyfunc_call(pyfuncitem):
    if not _needs_ranks(pyfuncitem):
        return None
    if pyfuncitem.nodeid not in _results:
        cases = {
            item.nodeid: (item.originalname, item.callspec.params if hasattr(item, "callspec") else {})
            for item in pyfuncitem.session.items
            if _needs_ranks(item) and item.module is pyfuncitem.module
        }
        with tempfile.TemporaryDirectory() as folder:
            _results.update(ranks.launch(pyfuncitem.module.__name__, cases, Path(folder)))
    results = _results[pyfuncitem.nodeid]
    failures = [f"rank {rank}: {text}" for rank, (outcome, text) in enumerate(results) if outcome == "failed"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    if results[0][0] == "skipped":
        pytest.skip(results[0][1])
    return True
