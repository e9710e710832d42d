"""Say in one line why another library failed."""

from __future__ import annotations

import contextlib
import errno
import gc
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from moepatch.errors import MoepatchError, OptionError

_NO_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED", re.I)
_Result = TypeVar("_Result")


@contextlib.contextmanager
def blamed(what: str, hint: str = "") -> Iterator[None]:
    """Around code that fails only for what the user gave it. The hub client, configs and models raise all kinds."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MoepatchError) or out_of_memory(error):
            raise
        raise OptionError(f"{what}: {one_line(error)}{hint}") from error


def one_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines or isinstance(error, KeyError):
        return repr(error)
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])


def out_of_memory(error: BaseException | None) -> bool:
    """Only an accelerator's allocator has a class for it. The CPU's, the driver and cuBLAS raise RuntimeError."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or _NO_MEMORY.search(str(error))
    ):
        return True
    return out_of_memory(error.__cause__)


def if_it_fits(run: Callable[[], _Result]) -> _Result | None:
    """`None` if `run` runs out of memory, and what it held is then free again."""
    try:
        return run()
    except Exception as error:
        if not out_of_memory(error):
            raise
    gc.collect()  # only out here has the error let go of the frames, and so of their tensors
    return None
