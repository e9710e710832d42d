"""Expert parallelism in verl's FSDP2 engine."""

from __future__ import annotations

from moepatch.patching.patch import PatchSet

PATCHES = PatchSet((), ())
