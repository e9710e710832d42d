"""The small file through which `moepatch doctor` sees this user's running trainers."""

from __future__ import annotations

import atexit
import contextlib
import json
import operator
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

FORMAT_VERSION = 1

_lock = threading.Lock()
_written: dict[int, str] = {}
"""By pid, for a forked worker inherits this and must leave its parent's record alone."""


def publish(report: dict[str, Any] | None) -> None:
    """Write this process's record, or with `None` remove it. Training goes on whatever the folder's state."""
    if not hasattr(os, "getuid"):
        return
    pid = os.getpid()
    with _lock:
        if report is None:
            with contextlib.suppress(OSError, KeyError):
                os.unlink(_written.pop(pid))
            return
        # Without its arguments, which may hold tokens: people paste doctor's output into bug reports.
        script = next(iter(getattr(sys, "argv", ())), "")
        record = {"version": FORMAT_VERSION, "pid": pid, "started": _start_time(pid), "script": script}
        text = json.dumps({**record, "rank": os.environ.get("RANK"), "status": report}, default=str)
        for folder in [os.path.dirname(_written[pid])] if pid in _written else _own_folders():
            with contextlib.suppress(OSError):
                _written[pid] = _write(folder, f"{machine()}-{pid}.json", text)
                return


def running(malformed: Callable[[int, Exception], None] = lambda pid, error: None) -> list[dict[str, Any]]:
    """The records of live processes, by pid. Those of dead ones are deleted, and other versions are passed over.

    `malformed` hears of each file that is no record. What a record says is for its reader to try.
    """
    if not hasattr(os, "getuid"):
        return []
    found = {}
    for pid, path in _record_paths():
        try:
            started = _start_time(pid)
            if started is not None:
                with open(path, encoding="utf-8") as file:
                    record = json.load(file)
                if operator.index(record["version"]) != FORMAT_VERSION:
                    continue
                if record["pid"] != pid or not isinstance(record["started"], str | None):
                    raise ValueError("it does not name its process")
                if record["started"] == started:
                    found[pid] = record
                    continue
            os.unlink(path)
        except OSError:  # its process may have just removed it
            pass
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            malformed(pid, error)
    return [found[pid] for pid in sorted(found)]


def _own_folders() -> list[str]:
    roots = (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp")
    return [os.path.join(root, f"moepatch-{os.getuid()}") for root in roots if root]


def _record_paths() -> Iterator[tuple[int, str]]:
    # A trainer started by a scheduler and a login shell seldom agree on XDG_RUNTIME_DIR.
    for folder in dict.fromkeys([*_own_folders(), f"/run/user/{os.getuid()}/moepatch-{os.getuid()}"]):
        with contextlib.suppress(OSError):
            _require_private(folder)
            for name in os.listdir(folder):
                home, _, pid = name.removesuffix(".json").rpartition("-")
                if home == machine() and pid.isdecimal():
                    yield int(pid), os.path.join(folder, name)


def _write(folder: str, name: str, text: str) -> str:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    _require_private(folder)
    path = os.path.join(folder, name)
    try:
        with open(f"{path}.new", "w", encoding="utf-8", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            file.write(text)
        os.replace(f"{path}.new", path)
    except OSError:
        os.unlink(f"{path}.new")
        raise
    return path


def _require_private(folder: str) -> None:
    info = os.lstat(folder)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a private folder of this user")


def machine() -> str:
    """Where a pid has meaning: the folder may be shared between hosts or containers."""
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        namespace = 0
    return f"{os.uname().nodename}-{namespace}"


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same pid. `None` if it is dead, and empty on other systems than Linux.

    The format counts clock ticks since boot. Unlike a date, that stays the same when someone sets the clock.
    """
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if not psutil.LINUX:
            return ""
        booted = psutil.boot_time()
        return str(round((process.create_time() - booted) * os.sysconf("SC_CLK_TCK")))
    except (psutil.Error, OSError):
        return None


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


atexit.register(publish, None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
