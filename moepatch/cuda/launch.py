"""Launch a kernel, riding out a busy Triton cache."""

from __future__ import annotations

import errno
import json
import time
from typing import Any

import triton

from moepatch.errors import KernelError

_PAUSES = (0.05, 0.25, 1.0, None)
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Processes that compile into one cache on network storage see each other's files vanish or half written.

    Those errors come before the kernel starts, so another try is safe.
    """
    if 0 in grid:
        return
    for pause in _PAUSES:
        try:
            kernel.run(*args, grid=grid, warmup=False, **options)
            return
        except (OSError, json.JSONDecodeError) as error:
            if pause is None or getattr(error, "errno", None) in _LASTING:
                raise KernelError(
                    f"Triton cannot use its cache at {triton.knobs.cache.dir} ({error}). "
                    "Set TRITON_CACHE_DIR to a writable folder on a local disk."
                ) from error
            time.sleep(pause)


# Triton's own versions of these two are made for kernels, and take microseconds on the host.
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
