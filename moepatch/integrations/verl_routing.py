"""Routing replay and load statistics in verl's FSDP engine."""

from __future__ import annotations

from moepatch.patching.patch import PatchSet

PATCHES = PatchSet((), ())
