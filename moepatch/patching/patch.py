"""A patch, as data."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

from moepatch.patching.gates import Gate, Refusal
from moepatch.patching.site import Site


class Change(Protocol):
    """One modification that has been made and can be taken back."""

    def undo(self) -> bool:
        """Put the very same original back. `False`, changing nothing, while someone else's patch is on top."""

    def displacer(self) -> str | None:
        """Who has patched over this change, if anyone."""


class Patch(NamedTuple):
    group: str
    module: str
    attribute: str
    make: Callable[[ModuleType, str, Site], Change | Refusal]
    """Given the imported module and `attribute`, makes the change, or refuses and leaves everything as it is."""
    gates: tuple[Gate, ...] = ()
    serves_all: bool = False
    """It keeps the other patches in effect, so it stays on for as long as any group is."""
    yields_to: tuple[str, ...] = ()
    """Packages whose patch of this target does the same job, so that being displaced by one is no problem."""
    optional: bool = False
    """Ordinary programs go without it, as under ZeRO-3. So `status` says why it did not run, and nothing warns."""

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"


class PatchSet(NamedTuple):
    """Patches that share gates, in the order in which they apply."""

    gates: tuple[Gate, ...]
    patches: tuple[Patch, ...]


class Finder(NamedTuple):
    """Gives the patches of modules whose contents are not known until they are imported."""

    modules: str
    """A regular expression for their names."""
    find: Callable[[ModuleType], PatchSet]
