"""The family table, against the manual and against the installed release."""

import json
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import pytest
import transformers

from moepatch.hf.families import FAMILIES, NEWEST_TESTED, OLDEST, TABLE
from tests.forks import WARM
from tests.machine import ROOT

MANUAL = ROOT / "docs" / "models.md"
TOOL = ROOT / "tools" / "fingerprints.py"


def test_the_manual_is_generated_from_the_table():
    manual = runpy.run_path(str(TOOL))["manual"](json.loads(Path(TABLE).read_text(encoding="utf-8")))
    assert (ROOT / "docs" / "families.md").read_text(encoding="utf-8") == manual
    assert f"transformers {OLDEST} to {NEWEST_TESTED}." in MANUAL.read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_tool_recognises_the_installed_release():
    assert re.fullmatch(
        rf"transformers {transformers.__version__}: (\d+) of \1 targets recognised\n", WARM.succeed(TOOL)
    )


@pytest.mark.slow
def test_the_tool_names_changed_and_missing_targets(tmp_path):
    installed, package = Path(transformers.__file__).parent, tmp_path / "src" / "transformers"
    for name in [family.name for family in FAMILIES]:
        if (installed / "models" / name).is_dir():
            shutil.copytree(installed / "models" / name, package / "models" / name)
    shutil.copytree(installed / "loss", package / "loss")
    shutil.copy(installed / "__init__.py", package)
    file = package / "models" / "qwen3" / "modeling_qwen3.py"
    source = file.read_text(encoding="utf-8").replace(".pow(2)", ".abs()").replace("class Qwen3MLP", "class Qwen3FFN")
    file.write_text(source, encoding="utf-8")
    wheel = tmp_path / "transformers.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in package.rglob("*.py"):
            archive.write(path, path.relative_to(package.parent))
    result = WARM.python(TOOL, "--source", wheel, tmp_path, package)
    assert result.returncode == 1, result.stderr
    found = re.findall(r"^  (missing|[0-9a-f]{10}) +(\S+)$", result.stdout, re.M)
    assert [target for _, target in found] == 3 * ["qwen3.Qwen3RMSNorm.forward", "qwen3.Qwen3MLP.forward"]
    assert [digest == "missing" for digest, _ in found] == 3 * [False, True]
    assert result.stdout.count(".abs()") == 1


@pytest.mark.slow
def test_the_tool_refuses_a_folder_without_transformers(tmp_path):
    result = WARM.python(TOOL, tmp_path)
    assert result.returncode == 2 and "neither a transformers wheel nor a folder" in result.stderr
