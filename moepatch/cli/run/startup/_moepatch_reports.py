"""The formats that a run's processes share: a variable that goes down the tree, and a file of facts that comes up."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, NamedTuple

FORMAT_VERSION = 1
VARIABLE = "MOEPATCH_RUN"


class Fact(NamedTuple):
    pid: int
    kind: str
    """patched, unpatched, fused, fallback or problem."""
    group: str
    detail: str
    """The backend of a fused call, or the reason."""


def inherited() -> dict[str, Any] | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        found = json.loads(os.environ[VARIABLE])
        if found["version"] == FORMAT_VERSION:
            return found
    return None


def append(paths: list[str], kind: str, group: str, detail: str) -> None:
    """One write per line keeps the processes' lines apart. Training goes on whatever has become of the file."""
    line = json.dumps({"version": FORMAT_VERSION, **Fact(os.getpid(), kind, group, detail)._asdict()}) + "\n"
    for path in paths:
        # Never created here: a daemon may outlive the run, and by then anyone may put a link or a pipe in its place.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                os.write(descriptor, line.encode())
            finally:
                os.close(descriptor)


def parse(content: bytes) -> list[Fact]:
    facts = []
    for line in content.splitlines():
        with contextlib.suppress(KeyError, TypeError, ValueError):  # a full disk cuts a line short
            found = json.loads(line)
            if found["version"] == FORMAT_VERSION:
                facts.append(Fact(*(found[field] for field in Fact._fields)))
    return facts
