"""Add the proxy fence that Triton before 3.7.1 leaves out of the plain kernels.

`cp.async` writes shared memory through the generic proxy, and the tensor cores of Hopper and Blackwell read it through
the async proxy. PTX asks for a fence between the two. It belongs after the waits that Triton's pipeliner makes, where
no source line can put it, so it goes into the PTX.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from triton import knobs

from moepatch.patching.gates import satisfies

_LEFT_OUT = satisfies(triton.__version__, "<3.7.1")
_lock = threading.RLock()


@contextmanager
def fenced() -> Iterator[None]:
    """Around the compilation of one of our kernels. The hook is global, so anyone else's is kept and put back."""
    if not _LEFT_OUT:
        yield
        return
    with _lock:
        theirs = knobs.runtime.add_stages_inspection_hook

        def hook(*args: Any) -> Any:
            result = theirs(*args) if theirs else ("", "")  # without arguments, 3.7.0 asks what to add to the cache key
            if args and "ttir" in args[1]:  # Gluon has no such stage, and its kernels have their own fence
                to_ptx = args[1]["ptx"]
                args[1]["ptx"] = lambda source, metadata: with_fences(to_ptx(source, metadata))
            return result

        knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            knobs.runtime.add_stages_inspection_hook = theirs


def with_fences(ptx: str) -> str:
    """A fence before the first tensor-core instruction that follows each wait, barrier or jump target."""
    if not re.search(r"cp\.async\.c[ag]", ptx):
        return ptx
    lines, due = [], False
    for line in ptx.splitlines():
        if re.search(r"cp\.async\.wait|bar\.sync|mbarrier\.try_wait|^\$L__BB", line):
            due = True
        elif due and re.search(r"wgmma\.fence|tcgen05\.mma", line):
            lines.append("\tfence.proxy.async.shared::cta;")
            due = False
        lines.append(line)
    return "\n".join(lines) + "\n"
