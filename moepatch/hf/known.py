"""The code that moepatch knows, by fingerprint: its group, and the fused forward that replaces it.

`tools/fingerprints.py` lists the code of a release that is missing here.
"""

from __future__ import annotations

from typing import NamedTuple

from moepatch.hf.forwards import Forward, experts, mlp, norms, rope, routers
from moepatch.hf.v4 import blocks, stacked


class Known(NamedTuple):
    group: str
    forward: Forward


_BY_GROUP = {
    "experts": {**experts.KNOWN, **blocks.KNOWN, **stacked.KNOWN_EXPERTS},
    "router": {**routers.KNOWN, **stacked.KNOWN_ROUTERS},
    "rms_norm": norms.KNOWN,
    "rope": rope.KNOWN,
    "mlp": mlp.KNOWN,
}

KNOWN = {
    digest: Known(group, forward)
    for group, forwards in _BY_GROUP.items()
    for forward, digests in forwards.items()
    for digest in digests.split()
}
