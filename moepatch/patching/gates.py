"""Conditions under which a patch applies. A gate imports nothing heavy and touches no device."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import NamedTuple, Protocol

from moepatch.patching.options import Options


class Refusal(NamedTuple):
    reason: str
    remedy: str | None = None
    """Set when the refusal is a problem, which warns or raises. `None` when it is expected."""


class TooOld(ImportError):
    """A package that moepatch itself needs is too old."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(f"{refusal.reason}. {refusal.remedy}")
        self.refusal = refusal


class Gate(Protocol):
    def refusal(self, options: Options) -> Refusal | None: ...


class Requires(NamedTuple):
    """A version range of the package that holds the target. It decides once that package is imported."""

    package: str
    versions: str
    remedy: str | None = None

    def refusal(self, options: Options) -> Refusal | None:
        found = getattr(sys.modules.get(self.package), "__version__", None)
        if found is None or satisfies(found, self.versions):
            return None
        return Refusal(f"needs {self.package}{self.versions}, found {found}", self.remedy)


class Installed(NamedTuple):
    """For a patch that matters only on machines that have some package."""

    package: str
    reason: str

    def refusal(self, options: Options) -> Refusal | None:
        return None if _is_installed(self.package) else Refusal(self.reason)


class BackendInstalled:
    """The device gate: a backend chosen by name needs its library. `auto` decides per call, from the tensor."""

    def refusal(self, options: Options) -> Refusal | None:
        package = {"triton": "triton", "npu": "torch_npu"}.get(options.backend)
        if package is None or _is_installed(package):
            return None
        remedy = "Install triton, or use backend auto." if package == "triton" else "Use backend auto."
        return Refusal(f"backend {options.backend} needs {package}", remedy)


class NeedsGroup(NamedTuple):
    """For a patch that runs inside another group's replacement."""

    group: str

    def refusal(self, options: Options) -> Refusal | None:
        return (
            Refusal(f"on this release it runs inside the {self.group} patch") if options.why_off(self.group) else None
        )


def _is_installed(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


@functools.cache
def satisfies(version: str, versions: str) -> bool:
    """A dev, rc or local build counts as the release that it leads up to: 5.0.0rc1 is 5.0.0."""
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version).base_version in SpecifierSet(versions)
    except InvalidVersion:
        return False
