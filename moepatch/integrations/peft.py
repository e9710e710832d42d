"""The `lora` group's patches of PEFT."""

from __future__ import annotations

from moepatch.patching.patch import PatchSet

PATCHES = PatchSet((), ())
