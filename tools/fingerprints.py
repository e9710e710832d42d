"""List the targets of the family table whose code moepatch does not recognise in a release of transformers.

    python tools/fingerprints.py                     # the installed release
    python tools/fingerprints.py wheels/*.whl        # from `pip download --no-deps transformers==...`
    python tools/fingerprints.py --source checkout/  # a folder, printing each unknown function once

The releases are read, never imported. The exit status is 1 if a target is unknown or missing. To support new code,
read it, and add its fingerprint to an adapter that does the same in moepatch/hf/known.py. A head
or loss function is unknown when it does something with the logits that moepatch/hf/head/flow.py does not follow.
"""

from __future__ import annotations

import argparse
import ast
import functools
import importlib.util
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moepatch.hf.families import FAMILIES, Family, Part
from moepatch.hf.head.flow import LOSS_FUNCTION, LOSS_MODULE, follow
from moepatch.hf.known import KNOWN
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import satisfies


class Target(NamedTuple):
    family: str
    attribute: str
    digest: str | None
    """`None` if the release does not define it."""
    code: tuple[ast.FunctionDef, ...] = ()
    understood: bool = False
    """For a head, which is recognised by what it does with the logits."""

    @property
    def known(self) -> bool:
        return self.understood or self.digest in KNOWN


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

    def targets(self) -> Iterator[Target]:
        for family in FAMILIES:
            if satisfies(self.version, f">={family.since}"):
                yield from (self._find(family, part) for part in self._parts(family))
        source = self._read(*LOSS_MODULE.split(".")[1:])
        yield _target("loss_utils", _definitions(source), LOSS_FUNCTION, head=True, parameter="logits")

    def _parts(self, family: Family) -> list[Part]:
        # A transformers 4 block's `gate` is a switch inside the block's replacement, and has no code of its own.
        parts = [part for part in family.parts if not part.attribute.endswith(".gate")]
        return [part for part in parts if satisfies(self.version, part.versions)]

    def _find(self, family: Family, part: Part) -> Target:
        attribute = part.attribute.format(family.prefix)
        source = self._read("models", family.name, f"modeling_{family.name}")
        name = attribute.partition(".")[0]
        if borrowed := re.search(rf"^from \.\.(\w+)\.modeling_\1 import .*\b{name}\b", source, re.M):
            source = self._read("models", borrowed[1], f"modeling_{borrowed[1]}")
        return _target(family.name, _definitions(source), attribute, head=part.group == "loss")

    def _read(self, *module: str) -> str:
        file = self._package / f"{'/'.join(module)}.py"
        return file.read_text("utf-8") if file.is_file() else ""


def _target(
    family: str, defined: dict[str, ast.FunctionDef], attribute: str, *, head: bool, parameter: str | None = None
) -> Target:
    if attribute not in defined:
        return Target(family, attribute, None)
    digest, covers = fingerprint(defined, attribute)
    flow = follow(defined, attribute, parameter) if head else None
    understood = flow is not None and bool(flow.callees) and not flow.unknown
    return Target(family, attribute, digest, tuple(defined[part] for part in covers), understood)


_definitions = functools.lru_cache(maxsize=64)(definitions)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", type=Path, help="wheels or folders; by default the installed release")
    parser.add_argument("--source", action="store_true", help="print the code behind each unknown fingerprint")
    arguments = parser.parse_args()
    try:
        releases = [Release(path) for path in arguments.releases or [_installed()]]
    except ValueError as error:
        parser.error(str(error))
    seen: set[str | None] = set()
    for release in releases:
        targets = list(release.targets())
        unknown = [target for target in targets if not target.known]
        print(f"transformers {release.version}: {len(targets) - len(unknown)} of {len(targets)} targets recognised")
        for target in unknown:
            print(f"  {target.digest or 'missing':10}  {target.family}.{target.attribute}")
            if arguments.source and target.digest not in seen:
                print(*map(ast.unparse, target.code), sep="\n")
            seen.add(target.digest)
    return 1 if seen else 0


def _installed() -> Path:
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        raise ValueError("transformers is not installed")
    return Path(spec.origin).parent


if __name__ == "__main__":
    sys.exit(main())
