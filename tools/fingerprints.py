"""Check releases of transformers against the table of tested families, or write that table.

    python tools/fingerprints.py                       # the installed release
    python tools/fingerprints.py wheels/*.whl          # from `pip download --no-deps transformers==...`
    python tools/fingerprints.py --source checkout/    # a folder, printing each unknown function once
    python tools/fingerprints.py --write wheels/*.whl  # one wheel of every minor release, to renew the table

The releases are read, never imported. The exit status is 1 if a target in the table is unknown or missing. To support
new code, read it, and add its fingerprint to the `KNOWN` of a fused forward that does the same, under moepatch/hf/. A
head or loss function is unknown when it does something with the logits that moepatch/hf/head/flow.py does not follow.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from moepatch.hf import families
from moepatch.hf.discovery import targets_in
from moepatch.hf.head.flow import LOSS_FUNCTION, LOSS_MODULE, follow
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import satisfies
from moepatch.patching.options import GROUPS

MANUAL = Path(__file__).parent.parent / "docs" / "families.md"


class Unknown(NamedTuple):
    name: str
    digest: str | None
    """`None` if the release does not define it."""
    code: tuple[ast.FunctionDef, ...] = ()


class Release:
    """The `transformers` package in a wheel, or in a folder that is the package, holds it, or holds it in src/."""

    def __init__(self, path: Path) -> None:
        roots = [zipfile.Path(path)] if zipfile.is_zipfile(path) else [path, path / "src", path.resolve().parent]
        packages = [root / "transformers" for root in roots[: 3 if path.resolve().name == "transformers" else 2]]
        package = next((p for p in packages if (p / "__init__.py").is_file()), None)
        version = package and re.search(r'^__version__ = "(.+)"', (package / "__init__.py").read_text("utf-8"), re.M)
        if not package or not version:
            raise ValueError(f"{path} is neither a transformers wheel nor a folder with the package")
        self._package, self.version = package, version[1]
        self.minor = ".".join(self.version.split(".")[:2])

    def fused(self, family: str) -> dict[str, str]:
        """The group of each target that is fused in one family's modeling module."""
        source = self.source(family)
        if family not in families.DENSE and not re.search(rf"^class \w*({families.MAY_HAVE_EXPERTS})", source, re.M):
            return {}
        found = targets_in(source)
        groups = {attribute: group for attribute, group in found.groups.items() if attribute not in found.unfused}
        return groups if found.has_experts or family in families.DENSE else {}

    def expected(self) -> list[tuple[str, str]]:
        parts = [(family.name, part) for family in families.FAMILIES for part in family.parts]
        return [(name, part.attribute) for name, part in parts if satisfies(self.version, f">={part.since}")]

    def unknown(self) -> Iterator[Unknown]:
        for family, attribute in self.expected():
            if attribute not in self.fused(family):
                yield _unknown(family, self.source(family), attribute)
        source = self._read(*LOSS_MODULE.split(".")[1:])
        flow = follow(definitions(source), LOSS_FUNCTION, "logits") if f"def {LOSS_FUNCTION}(" in source else None
        if flow is None or flow.unknown or not flow.callees:
            yield _unknown("loss_utils", source, LOSS_FUNCTION)

    def families(self) -> list[str]:
        return sorted(folder.name for folder in (self._package / "models").iterdir() if folder.is_dir())

    def source(self, family: str) -> str:
        return self._read("models", family, f"modeling_{family}")

    def _read(self, *module: str) -> str:
        file = self._package / f"{'/'.join(module)}.py"
        return file.read_text("utf-8") if file.is_file() else ""


def _unknown(family: str, source: str, attribute: str) -> Unknown:
    defined = definitions(source)
    if attribute not in defined:
        return Unknown(f"{family}.{attribute}", None)
    digest, covers = fingerprint(defined, attribute)
    return Unknown(f"{family}.{attribute}", digest, tuple(defined[part] for part in covers))


def check(releases: list[Release], *, source: bool) -> int:
    seen: set[str | None] = set()
    for release in releases:
        unknown, count = list(release.unknown()), len(release.expected()) + 1
        print(f"transformers {release.version}: {count - len(unknown)} of {count} targets recognised")
        for target in unknown:
            print(f"  {target.digest or 'missing':10}  {target.name}")
            if source and target.digest not in seen:
                print(*map(ast.unparse, target.code), sep="\n")
            seen.add(target.digest)
    return 1 if seen else 0


def write(releases: list[Release]) -> None:
    """Each family of the newest release, and how far back each of its targets stays known."""
    releases = sorted(releases, key=lambda release: Version(release.version), reverse=True)
    rows = {}
    for family in releases[0].families():
        newest = releases[0].fused(family)
        if "experts" not in newest.values() and family not in families.DENSE:
            continue
        history = [(release.minor, release.fused(family)) for release in releases]
        parts = [f"{group} {name} {_since(history, name)}" for name, group in newest.items()]
        essential = GROUPS if family in families.DENSE else ("experts",)
        marks = [(minor, {"any": ""} if set(essential) & set(fused.values()) else {}) for minor, fused in history]
        rows[family] = {"since": _since(marks, "any"), "parts": parts}
    lines = ",\n".join(f"{json.dumps(family)}: {json.dumps(row)}" for family, row in rows.items())
    table = f'{{"version": 1, "transformers": "{releases[0].minor}", "families": {{\n{lines}\n}}}}\n'
    Path(families.TABLE).write_text(table, encoding="utf-8")
    MANUAL.write_text(manual(json.loads(table)), encoding="utf-8")


def _since(history: list[tuple[str, dict[str, str]]], name: str) -> str:
    """`history` runs from the newest release back."""
    first_gap = next((index for index, (_, fused) in enumerate(history) if name not in fused), len(history))
    return history[first_gap - 1][0]


def manual(table: dict) -> str:
    rows = []
    for family, row in table["families"].items():
        groups = [group for group in GROUPS if any(part.startswith(f"{group} ") for part in row["parts"])]
        rows.append(f"| `{family}` | {row['since']} | {', '.join(groups)} |\n")
    return (
        f"# Families\n\nWhat `apply()` fuses in transformers {table['transformers']}. "
        "`tools/fingerprints.py --write` generates this page; [Models](models.md)\n"
        "explains it. On older releases fewer groups may be fused, and `status(model)` says which.\n\n"
        "| Family | From transformers | Fused groups |\n|---|---|---|\n" + "".join(rows)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", type=Path, help="wheels or folders; by default the installed release")
    parser.add_argument("--source", action="store_true", help="print the code behind each unknown fingerprint")
    parser.add_argument("--write", action="store_true", help="write moepatch/hf/families.json and docs/families.md")
    arguments = parser.parse_args()
    try:
        releases = [Release(path) for path in arguments.releases or [_installed()]]
    except ValueError as error:
        parser.error(str(error))
    if arguments.write:
        write(releases)
        return 0
    return check(releases, source=arguments.source)


def _installed() -> Path:
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        raise ValueError("transformers is not installed")
    return Path(spec.origin).parent


if __name__ == "__main__":
    sys.exit(main())
