"""Show versions, device, backend and every patch, here and in this user's running trainers."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import shlex
import sys
import warnings
from typing import Any

import moepatch
from moepatch.cli import arguments
from moepatch.hf.families import FAMILIES
from moepatch.measure import machine
from moepatch.patching import records
from moepatch.patching.table import columns, render


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--pid", type=arguments.count, help="show the patches of this running process instead")


def main(args: argparse.Namespace) -> int:
    processes = [record for record in records.running() if record["pid"] != os.getpid()]
    if args.pid is not None:
        return _show_process(args.pid, processes, args.json)
    with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they are imported
        report = _examine()
    report["processes"] = processes
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(render(report), *_process_lines(processes), sep="\n")
        print("\nSomething is broken: see the remedies above." if report["problems"] else "\nNo problems found.")
    return 1 if report["problems"] else 0


def _examine() -> dict[str, Any]:
    """Apply as a trainer would, with the same variables, and import every family so that no patch stays pending."""
    problems = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        strict = moepatch.apply().to_dict()["environment"]["strict"]
        moepatch.apply(strict=False)
        for name in ("torch", "transformers", *(family.module for family in FAMILIES)):
            try:
                importlib.import_module(name)
            except Exception as error:
                if not (isinstance(error, ModuleNotFoundError) and str(error.name).startswith("transformers.models.")):
                    reason = f"importing it fails with {error!r}"
                    problems.append({"what": name, "reason": reason, "remedy": "Install or repair that package."})
                if "." not in name:
                    break
    report = moepatch.status().to_dict()
    moepatch.revert()
    report["environment"]["strict"] = strict
    if "torch" in sys.modules:
        facts, found = machine.examine(report["environment"]["backend"])
        report["environment"].update(facts)
        problems += found
    report["problems"] += problems
    return report


def _show_process(pid: int, processes: list[dict[str, Any]], as_json: bool) -> int:
    record = next((record for record in processes if record["pid"] == pid), None)
    if record is None:
        known = ", ".join(str(record["pid"]) for record in processes) or "none"
        raise moepatch.OptionError(
            f"no running process {pid} of this user has applied moepatch (those that have: {known})"
        )
    if as_json:
        print(json.dumps({**record["status"], "processes": [record]}, indent=2))
    else:
        print(f"process {pid}: {shlex.join(record['command'])}\n{render(record['status'], counts=False)}")
    return 1 if record["status"]["problems"] else 0


def _process_lines(processes: list[dict[str, Any]]) -> list[str]:
    rows = []
    for record in processes:
        patches = record["status"]["patches"]
        active = sorted({p["group"] for p in patches if p["state"] == "active"})
        ran = sorted({backend for p in patches for backend in p["calls"]})
        fell_back = sum(bool(p["fallbacks"]) for p in patches)
        summary = f"active: {', '.join(active) or 'nothing'}; ran on: {', '.join(ran) or 'nothing yet'}"
        summary += f"; {fell_back} fell back" if fell_back else ""
        name = os.path.basename(record["command"][0]) if record["command"] else ""
        rows.append((str(record["pid"]), record["rank"] or "", name[:30], summary))
    return ["", *columns([("pid", "rank", "running", "details: moepatch doctor --pid PID"), *rows])] if rows else []
