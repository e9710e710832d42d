"""Apply moepatch, then run an unmodified script or module."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys

import moepatch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "moepatch run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--enable", metavar="GROUPS", help="groups to turn on besides the default ones")
    parser.add_argument("--disable", metavar="GROUPS", help="groups to turn off")
    parser.add_argument("--backend", help="auto, triton, npu or reference")
    parser.add_argument("--strict", action="store_true", default=None, help="raise rather than run the original code")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")


def main(args: argparse.Namespace) -> int:
    # argparse ends -m's arguments at a "--", and hands that and the rest to `script`.
    words = [*(args.module or ()), *args.script]
    if args.module is None and words[:1] == ["--"]:
        del words[0]
    if not words:
        raise moepatch.OptionError("run needs a script, or -m and a module")
    target = words[0]
    if args.module is None and not os.path.exists(target):
        hint = "; leave out `python`" if os.path.basename(target).startswith("python") else ""
        raise moepatch.OptionError(f"cannot run {target!r}: there is no such file{hint}")
    moepatch.apply(enable=args.enable, disable=args.disable, backend=args.backend, strict=args.strict)

    # The script sees the argv and the import path that plain python would give it.
    sys.argv = words
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if args.module else os.path.dirname(os.path.realpath(target))
    if args.module is None:
        runpy.run_path(target, run_name="__main__")
    elif _can_import(target):
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        raise moepatch.OptionError(f"cannot run -m {target}: there is no such module")
    return 0


def _can_import(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            return False
        raise  # the package exists, and one of its own imports is missing
