"""The fused forwards: what runs in place of transformers' functions.

One takes the patch's `Site` and then the original's arguments by position. It returns what the original would, or
`None` to have the original run. Each module's `KNOWN` gives the fingerprints of the code that its forwards replace.
"""

from collections.abc import Callable
from typing import Any

Forward = Callable[..., Any]
