"""Every Python below `moepatch run` imports this as it starts, Python 2 included, so it keeps to old syntax."""

import os
import sys

_this = sys.modules.pop("sitecustomize")  # Python 2 clears the globals of a module that nobody holds
try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        __import__("_moepatch_watch")
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(os.path.abspath(__file__))]

# The user's own, which this file has hidden. If there is none, `site` ignores the error, as it always does.
__import__("sitecustomize")
