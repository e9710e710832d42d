"""What happens in each process below `moepatch run`: it is patched, and it reports what has run."""

from __future__ import annotations

import atexit
import json
import os
import sys
from typing import Any, NamedTuple

from moepatch import api
from moepatch.cli.run.startup import _moepatch_reports as reports
from moepatch.patching import state
from moepatch.patching.options import resolve
from moepatch.patching.site import Site

FLAGS = ("enable", "disable", "backend", "strict")
_STARTUP = os.path.dirname(os.path.abspath(reports.__file__))


class Settings(NamedTuple):
    flags: dict[str, Any]
    """The arguments of `apply()` that were given."""
    reports: list[str]
    """The report file of each `moepatch run` above this process."""

    @staticmethod
    def inherited() -> Settings:
        found = reports.inherited()
        return Settings(found["flags"], found["reports"]) if found else Settings({}, [])

    def hand_down(self) -> None:
        """To every Python that starts below this process, which finds `sitecustomize` on its path."""
        os.environ[reports.VARIABLE] = json.dumps({"version": reports.FORMAT_VERSION, **self._asdict()})
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


class _Reporter:
    """Writes each fact when it first holds: a worker may well end by `os._exit` or a signal, with no last word."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._seen: set[tuple[int, str, bool, str]] = set()
        self._written: set[tuple[int, str, str, str]] = set()

    def __call__(self, site: Site, fused: bool, detail: str) -> None:
        key = (os.getpid(), site.target, fused, detail)  # a forked worker inherits the sets
        if key not in self._seen:
            self._seen.add(key)
            self.write("fused" if fused else "fallback", _group_of(site), detail)
            self.write_problems()

    def write_problems(self) -> None:
        for patch in state.manifest.statuses():
            if patch.remedy:
                self.write("problem", patch.group, str(patch.reason))

    def write(self, kind: str, group: str = "", detail: str = "") -> None:
        if (key := (os.getpid(), kind, group, detail)) not in self._written:
            self._written.add(key)
            reports.append(self._paths, kind, group, detail)


def _group_of(site: Site) -> str:
    """The sites without a patch are those of `linear_log_probs` and of expert-parallel modules."""
    with state.manifest.lock:
        groups = {entry.patch.target: entry.patch.group for entry in state.manifest.entries}
    return groups.get(site.target, "loss" if site.target == "moepatch.linear_log_probs" else "experts")


def start(settings: Settings | None = None) -> None:
    """Patch this process, and report on it from now on."""
    settings = settings or Settings.inherited()
    if "verl" in sys.modules:  # `apply()` refuses MOEPATCH_EXPERT_PARALLEL, for which verl's hook is yet to come
        api._configure(resolve(state.manifest.options, *map(settings.flags.get, FLAGS)))
    else:
        api.apply(**settings.flags)
    reporter = Site.listener = _Reporter(settings.reports)
    reporter.write("patched")
    atexit.register(reporter.write_problems)  # another library may patch over ours at any time


def stop() -> None:
    """For moepatch's own commands in a job's script. They time stock code, and their calls are not the job's."""
    if isinstance(Site.listener, _Reporter):
        atexit.unregister(Site.listener.write_problems)
        Site.listener = None
        api.revert()
