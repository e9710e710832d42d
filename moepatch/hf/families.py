"""The families of the newest tested transformers release, as `tools/fingerprints.py --write` records them.

Nothing needs a row to be fused: `discovery` finds that in each module as it is imported. A row says what moepatch has
been seen to fuse, so that a function which has since changed or gone gives a warning.
"""

from __future__ import annotations

import json
import os
from typing import NamedTuple

OLDEST = "4.51"
DENSE = ("qwen3", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "qwen4")
"""The families without experts that are patched too."""
MAY_HAVE_EXPERTS = "Expert|Mo[eE]|MOE"
"""Any other module is read only if this is in one of its names."""
FUSE_THE_HEAD = ("liger_kernel", "verl", "trl")
"""Packages that replace a model's `forward` in order to do without the logits themselves."""
TABLE = os.path.join(os.path.dirname(__file__), "families.json")


class Part(NamedTuple):
    group: str
    attribute: str
    since: str
    """Its code is known in every tested release from this one on."""


class Family(NamedTuple):
    name: str
    since: str
    """The first release in which its experts are fused; or for a dense family, anything."""
    parts: tuple[Part, ...]

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    @property
    def prefix(self) -> str:
        """What the names of its text model's classes start with."""
        names = [part.attribute.partition(".")[0] for part in self.parts]
        norms = [name.removesuffix("RMSNorm") for name in names if name.endswith("RMSNorm")]
        return min(norms or [name.removesuffix("Experts") for name in names if name.endswith("Experts")], key=len)


with open(TABLE, encoding="utf-8") as _file:
    _table = json.load(_file)

NEWEST_TESTED: str = _table["transformers"]
FAMILIES = tuple(
    Family(name, row["since"], tuple(Part(*part.split()) for part in row["parts"]))
    for name, row in _table["families"].items()
)
