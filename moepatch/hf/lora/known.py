"""The code of PEFT whose arithmetic and packing moepatch knows, by fingerprint.

To support a new release, compare these functions and the methods that they call with the newest release listed.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from moepatch.hf.recognise import recognise_method
from moepatch.patching.gates import Refusal

NEWEST_TESTED = "0.22"

# 0.17.0, 0.17.1 to 0.18, 0.19 to 0.20, 0.21, 0.22
_PARAM_WRAPPER = "3be941b93f 0e662b78c6 fb13aedbbe 42a0bcd02c 594373b79f"
# These add the delta to the weight. The wrapper's fingerprint covers their names and not their code.
_PROXIES = {"_LoraParameterProxy": "e617de633d 29e47b7cba", "_LoraFactorsProxy": "09e43b5864"}
# From 0.14 on, oldest first.
_LINEARS = {
    "Linear": "62fe8565c3 f0b73de84f c15c47576f 802f197f9e 354acbcbe2 e099e1083d",
    "Linear4bit": "6d3e363a10 7577286076 a83fb1fad3 a816cc5e95 803e4a137b",
    "Linear8bitLt": "bcc1fe27b0 3c5121a831 581654242b df49b65d7e cd110de220",
}


def param_wrapper(module: ModuleType) -> dict[str, Any] | Refusal:
    """The methods whose work fusing takes over, by name."""
    for name, digests in _PROXIES.items():
        if hasattr(module, name) and isinstance(found := _recognise(module, name, digests), Refusal):
            return Refusal(f"it uses {name}, and {found.reason}")
    return _recognise(module, "ParamWrapper", _PARAM_WRAPPER)


def linear(module: ModuleType, name: str) -> dict[str, Any] | Refusal:
    """The same for a wrapper of a Linear."""
    return _recognise(module, name, _LINEARS[name])


def _recognise(module: ModuleType, name: str, digests: str) -> dict[str, Any] | Refusal:
    """A refusal has no remedy, so it neither warns nor raises: the process may have no adapter on any expert."""
    found = recognise_method(module, f"{name}.forward", digests.split())
    if isinstance(found, Refusal):
        return Refusal(f"{found.reason} (moepatch knows PEFT up to {NEWEST_TESTED})")
    return found
