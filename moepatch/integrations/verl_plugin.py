"""The `verl.plugins` entry point. verl imports it in every job, so it does nothing unless MOEPATCH_VERL is set."""

import importlib

from moepatch.patching.options import switch

try:
    if switch("MOEPATCH_VERL"):
        importlib.import_module("moepatch.verl")
except Exception as error:
    # verl hides any `Exception` from a plugin in its debug log, and the job would run unpatched.
    raise SystemExit(f"moepatch cannot turn on for verl: {type(error).__name__}: {error}") from error
