"""How a layer offers to replay the experts of a block whose own code is running.

That code calls the experts itself, so the offer cannot travel as an argument, as a `Handover` does. It waits on the
thread, and the experts' `forward`, or that of PEFT's wrapper around them, asks for it. Their hooks run as ever.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling


class _Thread(threading.local):
    offer: Callable[[Any, tuple[Any, ...]], Any] | None = None
    """Does as `take` says. It is set for the length of one block's call."""


thread = _Thread()


def take(module: Any, args: tuple[Any, ...]) -> Any:
    """The result of the module's `forward`, or `None` if that must run."""
    if is_dynamo_compiling() or thread.offer is None or get_eval_frame_callback() is not None:
        return None
    return thread.offer(module, args)
