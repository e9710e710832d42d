"""Complete the PTX of a kernel whose programs work in pairs: see `hopper.pairs`.

Triton takes a cluster for one program, whose blocks all do the same, and inline assembly cannot name a barrier or a
descriptor. So such a kernel is compiled as if each block ran alone, and its assembly has placeholders:

    MULTICAST_BEGIN; ... MULTICAST_END;     the TMA loads between them land in both programs of the pair
    LAST_BARRIER, LAST_GUARD                the address and the predicate of the last `mbarrier.arrive` above

They are not PTX, so a kernel that has not been completed does not compile.
"""

from __future__ import annotations

import re
from contextlib import AbstractContextManager

from moepatch.cuda.stages import Stages, editing_stages
from moepatch.errors import KernelError

_ARRIVE = re.compile(r"\s*@(%p\d+) mbarrier\.arrive\S* _, \[(%r\d+)\][^\[]*")
_LOAD = re.compile(r"(.*cp\.async\.bulk\.tensor\.2d)\.shared::\w+(\.global\.mbarrier::complete_tx::bytes)( .*\]);")
_JUMP = re.compile(r"^\$L__BB|\bbra(\.uni)?\s+\$L__BB")


def clustered() -> AbstractContextManager[None]:
    """Kernels whose compilation starts inside this block are completed, if they have placeholders."""
    return editing_stages(_complete)


def _complete(stages: Stages) -> None:
    if to_ptx := stages.get("ptx"):  # the hook also meets what others compile meanwhile, for any backend
        stages["ptx"] = lambda source, metadata: in_pairs(to_ptx(source, metadata))


def in_pairs(ptx: str) -> str:
    """Raises where Triton has written something else than is expected, since a guess could give wrong results."""
    if "LAST_BARRIER" not in ptx:
        return ptx
    lines, arrive, multicasts = [], None, None
    for line in ptx.splitlines():
        if line.startswith(".reqntid"):
            line += "\n.explicitcluster\n.reqnctapercluster 2, 1, 1"
        elif "LAST_BARRIER" in line or "LAST_GUARD" in line:
            if arrive is None:
                raise _unexpected(line)
            line = line.replace("LAST_GUARD", arrive[1]).replace("LAST_BARRIER", arrive[2])
        elif "MULTICAST_BEGIN;" in line:
            line, multicasts = line.replace("MULTICAST_BEGIN;", ""), 0
        elif "MULTICAST_END;" in line:
            if not multicasts:
                raise _unexpected(line)
            line, multicasts = line.replace("MULTICAST_END;", ""), None
        elif multicasts is not None and ("cp.async" in line or _JUMP.search(line)):
            if (load := _LOAD.fullmatch(line)) is None:
                raise _unexpected(line)
            line, multicasts = f"{load[1]}.shared::cluster{load[2]}.multicast::cluster{load[3]}, 3;", multicasts + 1
        elif "mbarrier.arrive" in line or _JUMP.search(line):
            arrive = _ARRIVE.fullmatch(line)
        lines.append(line)
    return "\n".join(lines) + "\n"


def _unexpected(line: str) -> KernelError:
    return KernelError(
        f"this Triton's code for a Gluon kernel is not known, at {line.strip()!r}. Set MOEPATCH_GLUON=0."
    )
