"""wrapt, for the modules that need a recent one. Some trainers pin an older release."""

import wrapt

from moepatch.patching.gates import Refusal, TooOld, satisfies

__all__ = ["wrapt"]

_FOUND: str = wrapt.__version__  # type: ignore[attr-defined]
if not satisfies(_FOUND, ">=2.4"):
    raise TooOld(Refusal(f"moepatch needs wrapt 2.4 or newer, found {_FOUND}", "Run: pip install -U wrapt"))
