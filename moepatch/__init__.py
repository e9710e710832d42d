"""Run Hugging Face MoE models on fused kernels: `import moepatch; moepatch.apply()`.

Importing this package patches nothing, and imports neither torch nor transformers. The names in `__all__` and the
command line are the whole public interface.
"""

from moepatch.api import apply, attach, linear_log_probs, patched, register_family, revert, status
from moepatch.errors import FallbackError, KernelError, MoepatchError, MoepatchWarning, OptionError, PatchError

__version__ = "0.1.0"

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
