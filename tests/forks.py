"""Start Pythons as forks of one that has done the slow imports. Each is a process of its own, for a tenth of the time.

A test of what happens during those imports needs a fresh process, from `tests.machine.python`.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

TIMEOUT = 600


class Forks:
    """`variables` are those that the `modules` read as they are imported. The first use does the imports."""

    def __init__(self, *modules, **variables):
        self._modules, self._variables = modules, variables

    def python(self, *args, cwd=None, **variables):
        """As `tests.machine.python`, for a script, `-m` or `-c`."""
        return self.together([(args, cwd, variables)])[0]

    def succeed(self, *args, **options):
        result = self.python(*args, **options)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
        return result.stdout

    def together(self, commands):
        """Each has its arguments, its folder and its variables. One that fails ends the rest, which may wait for it."""
        from tests.machine import environment

        with tempfile.TemporaryDirectory() as folder:
            requests = [
                {
                    "args": list(map(str, args)),
                    "cwd": str(cwd or Path.cwd()),
                    "variables": environment(**{**self._variables, **variables}),
                    "logs": [f"{folder}/{number}.out", f"{folder}/{number}.err"],
                }
                for number, (args, cwd, variables) in enumerate(commands)
            ]
            print(json.dumps(requests), file=self._server.stdin, flush=True)
            codes = json.loads(self._server.stdout.readline())
            return [
                subprocess.CompletedProcess(request["args"], code, *(Path(log).read_text() for log in request["logs"]))
                for request, code in zip(requests, codes, strict=True)
            ]

    @functools.cached_property
    def _server(self):
        from tests.machine import environment

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", __name__, *self._modules]
        server = subprocess.Popen(command, env=environment(**self._variables), **pipes)
        atexit.register(server.communicate)
        return server


WARM = Forks("torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils", HF_HUB_OFFLINE=1)
"""Before moepatch or any model is imported. The kernels run as they do in the tests."""
COMPILING = Forks("torch._dynamo", "transformers.modeling_utils", "triton", TRITON_INTERPRET=None)
"""The same, without Triton's interpreter."""


def _serve(modules):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for what the imports print
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # a collection would walk, and so copy, all that was imported
    for line in sys.stdin:
        sys.stdout.flush()
        pids = [os.fork() or _become(**request) for request in json.loads(line)]
        print(json.dumps(_exit_codes(pids)), file=replies, flush=True)
    os._exit(0)


def _exit_codes(pids):
    codes = {}
    while running := set(pids) - set(codes):
        if any(codes.values()):
            for pid in running:
                os.kill(pid, signal.SIGKILL)
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
    return [codes[pid] for pid in pids]


def _become(args, cwd, variables, logs):
    """Never returns."""
    code = 1
    try:
        signal.alarm(TIMEOUT)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, log in enumerate(logs, 1):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(cwd)
        _run(*args)
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # Python's own exit would take seconds to free every module


def _run(first, *rest):
    sys.path[0] = os.getcwd() if first in ("-m", "-c") else os.path.dirname(os.path.abspath(first))
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv[:] = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _serve(sys.argv[1:])
