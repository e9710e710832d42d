"""The code that moepatch knows, by fingerprint: its group, and the fused forward that replaces it.

`tools/fingerprints.py` lists the code of a release that is missing here.
"""

from __future__ import annotations

from typing import NamedTuple

from moepatch.hf.experts import dbrx, llama4, stacked
from moepatch.hf.forwards import Forward, mlp, norms, rope, routers
from moepatch.hf.v4 import blocks
from moepatch.hf.v4 import stacked as stacked_v4


class Known(NamedTuple):
    group: str
    forward: Forward


_BY_GROUP = {
    "experts": {**stacked.KNOWN, **llama4.KNOWN, **dbrx.KNOWN, **blocks.KNOWN, **stacked_v4.KNOWN_EXPERTS},
    "router": {**routers.KNOWN, **stacked_v4.KNOWN_ROUTERS},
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
