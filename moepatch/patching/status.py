"""A snapshot of the manifest, as data."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from moepatch.patching.options import GROUPS, Options
from moepatch.patching.table import render

FORMAT_VERSION = 1
_PACKAGES = ("moepatch", "torch", "triton", "transformers")


class PatchStatus(NamedTuple):
    group: str
    target: str
    state: str
    reason: str | None
    calls: dict[str, int]
    fallbacks: dict[str, int]
    remedy: str | None = None


class Unreached(NamedTuple):
    """A module of one model that does not run fused."""

    module: str
    type: str
    reason: str
    expected: bool = False
    """The user's own choice, or a part that moepatch leaves stock by design."""


class Sharded(NamedTuple):
    """An expert-parallel module, as this rank holds it."""

    module: str
    dispatcher: str
    ranks: int
    experts: int
    first_expert: int
    local_experts: int
    width_slices: int
    calls: dict[str, int]
    """Like `fallbacks`, counted over all modules of this class with this dispatcher."""
    fallbacks: dict[str, int]


class Status:
    """What moepatch has changed, and what has run. Prints as a table."""

    def __init__(
        self,
        options: Options | None,
        patches: list[PatchStatus],
        unreached: list[Unreached] | None = None,
        sharded: list[Sharded] | None = None,
    ) -> None:
        self._options, self._patches, self._unreached, self._sharded = options, patches, unreached, sharded

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data; docs/api.md describes it."""
        report = self._report()
        environment = report["environment"]
        environment.update({name: _installed_version(name) for name in _PACKAGES if environment[name] is None})
        return report

    def _report(self) -> dict[str, Any]:
        """With the versions of imported packages only, which is quick."""
        options = self._options
        environment = {
            "python": sys.version.split()[0],
            **{name: _imported_version(name) for name in _PACKAGES},
            "applied": options is not None,
            "backend": options and options.backend,
            "strict": options and options.strict,
            "groups": [group for group in GROUPS if options and not options.why_off(group)],
        }
        report = {
            "version": FORMAT_VERSION,
            "environment": environment,
            "patches": [{k: v for k, v in p._asdict().items() if k != "remedy"} for p in self._patches],
            "problems": [{"what": p.target, "reason": p.reason, "remedy": p.remedy} for p in self._patches if p.remedy],
        }
        if self._unreached is not None:
            report["unreached"] = [{"module": u.module, "type": u.type, "reason": u.reason} for u in self._unreached]
        if self._sharded:
            report["parallel"] = [module._asdict() for module in self._sharded]
        return report

    def __repr__(self) -> str:
        return render(self.to_dict())


def _imported_version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return None if version is None else str(version)


def _installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
