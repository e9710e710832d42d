"""The `verl.plugins` entry point. verl imports it in every job, so it does nothing unless a variable asks for it."""

import importlib

from moepatch.patching.options import expert_parallel_degree, switch

try:
    if switch("MOEPATCH_VERL") or expert_parallel_degree() > 1:
        importlib.import_module("moepatch.verl")
except Exception as error:
    # verl hides any `Exception` from a plugin in its debug log, and the job would run unpatched.
    raise SystemExit(f"moepatch cannot turn on for verl: {type(error).__name__}: {error}") from error
