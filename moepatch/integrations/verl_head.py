"""verl's log-probs, without the logits."""

from __future__ import annotations

from moepatch.patching.patch import PatchSet

PATCHES = PatchSet((), ())
