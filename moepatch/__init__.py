"""Run Hugging Face MoE models on fused kernels: `import moepatch; moepatch.apply()`.

Importing this package patches nothing, and imports neither torch nor transformers. The names in `__all__`, those of
`moepatch.routing` and `moepatch.parallel`, and the command line are the whole public interface.
"""

import importlib
from types import ModuleType

from moepatch.api import apply, attach, linear_log_probs, patched, register_family, revert, status
from moepatch.errors import FallbackError, KernelError, MoepatchError, MoepatchWarning, OptionError, PatchError
from moepatch.version import __version__ as __version__

__all__ = [
    "FallbackError",
    "KernelError",
    "MoepatchError",
    "MoepatchWarning",
    "OptionError",
    "PatchError",
    "apply",
    "attach",
    "linear_log_probs",
    "patched",
    "register_family",
    "revert",
    "status",
]


def __getattr__(name: str) -> ModuleType:
    """These two need torch, so they load on first use."""
    if name in ("routing", "parallel"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
