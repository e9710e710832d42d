import json
import os
from typing import NamedTuple

import pytest

from moepatch.cli import main
from tests.machine import environment


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Not for `run`, nor a whole `doctor`, whose imports would reach other tests."""

    def call(*argv):
        capsys.readouterr()
        try:
            code = main([str(word) for word in argv])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture
def without(tmp_path):
    """Variables for a child process in which the named package cannot be found."""

    def hide(package):
        folder = tmp_path / f"without_{package}"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules[{package!r}] = None\n")
        return {"PYTHONPATH": os.pathsep.join([str(folder), environment()["PYTHONPATH"]])}

    return hide
