"""Apply moepatch, then run an unmodified script or module."""

from __future__ import annotations

import argparse
import builtins
import importlib.util
import os
import pkgutil
import runpy
import shutil
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import moepatch

_LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate.commands.launch",
    "deepspeed",
    "deepspeed.launcher.runner",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "moepatch run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--enable", metavar="GROUPS", help="groups to turn on besides the default ones")
    parser.add_argument("--disable", metavar="GROUPS", help="groups to turn off")
    parser.add_argument("--backend", help="auto (default), triton, npu or reference")
    parser.add_argument("--strict", action="store_true", default=None, help="raise rather than run the original code")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")


def main(args: argparse.Namespace) -> int:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise moepatch.OptionError("run needs a script, or -m and a module")
    target = words[0]
    _check_target(target, args.module)
    sys.argv = words
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    vars(main_module).update(__builtins__=builtins, __annotations__={})
    if "__mp_main__" in sys.modules:  # multiprocessing's other name for it
        sys.modules["__mp_main__"] = main_module
    _apply_here_and_in_children({key: getattr(args, key) for key in ("enable", "disable", "backend", "strict")})
    try:
        if args.module:
            _run_module(target)
        else:
            _run_path(os.path.abspath(target), main_module)
    except _NoSuchModule:
        raise moepatch.OptionError(f"cannot run -m {target}: there is no such module") from None
    except Exception as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0


def _check_target(target: str, module: bool) -> None:
    name = os.path.basename(target)
    if name in _LAUNCHERS and not (os.path.isdir(target) and not module):
        raise moepatch.OptionError(
            f"{name} starts its workers afresh, so they would not be patched; "
            "put the launcher first, as in `torchrun --nproc-per-node 8 -m moepatch run train.py`"
        )
    if module:
        if not all(target.split(".")) or os.sep in target or target.endswith(".py"):
            raise moepatch.OptionError(f"-m takes a module's name, not {target!r}; leave out -m to run a file")
    elif name.startswith("python") and "." not in name.rstrip("0123456789.") and shutil.which(target):
        raise moepatch.OptionError(f"run takes the script itself; leave out `{target}`")
    elif not os.path.exists(target):
        command = shutil.which(target)
        hint = f"; for the installed command, give its path, {command}" if command else ""
        raise moepatch.OptionError(f"cannot run {target!r}: there is no such file{hint}")
    elif os.path.isdir(target) and not os.path.exists(os.path.join(target, "__main__.py")):
        raise moepatch.OptionError(f"cannot run {target!r}: it is a folder without a __main__.py")


# runpy's public functions put the old `__main__` back when they return, which breaks pickling in threads and exit
# handlers. `_run_module_as_main` is what python itself calls.
def _run_module(name: str) -> None:
    _set_first_path(os.getcwd())
    try:
        found = importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the package exists, and one of its own imports is missing
        found = False
    if not found:
        raise _NoSuchModule
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_path(path: str, main_module: ModuleType) -> None:
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _set_first_path(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(main_module).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main_module))


def _set_first_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


class _NoSuchModule(Exception):
    pass


def _apply_here_and_in_children(options: dict[str, Any]) -> None:
    """A child that multiprocessing spawns imports the script anew, and the script knows nothing of moepatch.

    The first thing that such a child does is to unpickle its preparation data, so that is where the call travels.
    """
    from multiprocessing import spawn

    moepatch.apply(**options)
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "moepatch": _ApplyWhenUnpickled(options)}


class _ApplyWhenUnpickled:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return _apply_here_and_in_children, (self._options,)
