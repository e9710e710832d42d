"""wrapt, for the modules that need a recent one. Some trainers pin an older release."""

import wrapt

from moepatch.patching.gates import Refusal, TooOld, satisfies

__all__ = ["wrapt"]

if not satisfies(wrapt.__version__, ">=2.4"):
    raise TooOld(Refusal(f"moepatch needs wrapt 2.4 or newer, found {wrapt.__version__}", "Run: pip install -U wrapt"))
