"""The family table, against the manual and against the installed release."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import transformers

from moepatch.hf.families import FAMILIES, NEWEST_TESTED, OLDEST
from moepatch.patching.options import GROUPS
from tests.machine import ROOT, python, succeed

MANUAL = ROOT / "docs" / "models.md"
TOOL = ROOT / "tools" / "fingerprints.py"


def test_the_manual_lists_the_family_table():
    text = MANUAL.read_text(encoding="utf-8")
    section = text.partition("## Families")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (\S+) \| (.+) \|$", section, re.M)
    groups = {f.name: ", ".join(g for g in GROUPS if any(part.group == g for part in f.parts)) for f in FAMILIES}
    assert rows == [(family.name, family.since, groups[family.name]) for family in FAMILIES]
    assert f"transformers {OLDEST} to {NEWEST_TESTED}." in text


@pytest.mark.slow
def test_the_tool_recognises_the_installed_release():
    assert re.fullmatch(rf"transformers {transformers.__version__}: (\d+) of \1 targets recognised\n", succeed(TOOL))


@pytest.mark.slow
def test_the_tool_names_changed_and_missing_targets(tmp_path):
    installed, package = Path(transformers.__file__).parent, tmp_path / "src" / "transformers"
    for name in ["qwen2", *(family.name for family in FAMILIES)]:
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
    result = python(TOOL, "--source", wheel, tmp_path, package)
    assert result.returncode == 1, result.stderr
    found = re.findall(r"^  (missing|[0-9a-f]{10}) +(\S+)$", result.stdout, re.M)
    assert [target for _, target in found] == 3 * ["qwen3.Qwen3RMSNorm.forward", "qwen3.Qwen3MLP.forward"]
    assert [digest == "missing" for digest, _ in found] == 3 * [False, True]
    assert result.stdout.count(".abs()") == 1


@pytest.mark.slow
def test_the_tool_refuses_a_folder_without_transformers(tmp_path):
    result = python(TOOL, tmp_path)
    assert result.returncode == 2 and "neither a transformers wheel nor a folder" in result.stderr
