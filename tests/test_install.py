"""What users install is complete, and works outside the checkout. The dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

import moepatch
from tests.machine import ROOT, succeed

pytestmark = pytest.mark.slow

OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
MODULES = {path.relative_to(ROOT).as_posix() for path in (ROOT / "moepatch").rglob("*.py")}


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    folder = tmp_path / "source"
    for name in ("moepatch", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def assert_complete(names):
    assert {name for name in names if name.endswith(".py")} == MODULES
    assert "moepatch/py.typed" in names
    assert any(".dist-info/" in name and name.endswith("/LICENSE") for name in names)


def assert_installs_and_works(requirement, folder):
    site = folder / "site"
    succeed("-m", "pip", "install", *OFFLINE, "--target", site, requirement, cwd=folder, PYTHONPATH=None)
    shutil.rmtree(folder / "source")
    assert_complete({path.relative_to(site).as_posix() for path in site.rglob("*")})
    outside = {"cwd": folder, "PYTHONPATH": site}
    assert succeed("-c", "import moepatch; print(moepatch.__file__)", **outside).startswith(f"{site}{os.sep}")
    command = site / "bin" / "moepatch"
    assert succeed(command, "--version", **outside) == f"moepatch {moepatch.__version__}\n"
    report = json.loads(succeed(command, "verify", "--layers", 2, "--steps", 1, "--tokens", 9, "--json", **outside))
    assert (report["passed"], report["backend"]) == (True, "triton")


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    succeed("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source, cwd=tmp_path, PYTHONPATH=None)
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert_complete(set(archive.namelist()))
    assert_installs_and_works(wheel, tmp_path)


def test_a_git_install(source, tmp_path):
    # Under a git hook, the GIT_* variables would point these commands at the real repository.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    variables["GIT_CONFIG_GLOBAL"] = os.devnull
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *step], cwd=source, env=variables, check=True, capture_output=True)
    assert_installs_and_works(f"git+{source.as_uri()}", tmp_path)
