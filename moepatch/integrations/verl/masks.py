"""transformers asks the device whether a row is packed before it makes a mask. For a marked row the answer is known."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch.patching.changes import BodyChange
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site

COUNTS_FROM_ZERO = "_moepatch_counts_from_zero"
"""An attribute of positions that hold several sequences, each of which counts up from 0."""


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def find_packed_sequence_indices(position_ids: Any) -> Any:
        if hasattr(position_ids, COUNTS_FROM_ZERO):
            return (position_ids == 0).cumsum(-1) - 1
        return original(position_ids)

    return find_packed_sequence_indices


def _make(module: ModuleType, name: str, site: Site) -> Change | Refusal:
    return (
        BodyChange(module, name, _wrap) if hasattr(module, name) else Refusal("this release of transformers lacks it")
    )


PATCHES = PatchSet(
    (), (Patch("compat", "transformers.masking_utils", "find_packed_sequence_indices", _make, serves_all=True),)
)
