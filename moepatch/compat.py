"""The `compat` group: two repairs that RL jobs need on Ascend."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch.patching.changes import MethodChange, owner_of
from moepatch.patching.gates import Installed, Refusal, Requires
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site

_LEVEL = "VLLM_SLEEP_LEVEL"


def _wait_for_npu_copies(tensordict: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    """`.to("cpu")` copies asynchronously and then waits, but before 0.10.0 only for CUDA and MPS."""
    owner = tensordict.base.TensorDictBase
    if owner_of(owner._sync_all).partition(".")[0] == "verl":
        return Refusal("verl has already made it wait for the NPU")

    def wrap(original: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(original)
        def _sync_all(self: Any) -> None:
            original(self)
            npu = getattr(sys.modules["torch"], "npu", None)
            if site.enabled and npu is not None and npu.is_initialized():
                npu.synchronize()

        return _sync_all

    return MethodChange(tensordict.base, "TensorDictBase", owner, "_sync_all", wrap)


def _sleep_lightly(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    """At level 2 vLLM discards its weights while it sleeps, which its Ascend port does not support."""
    if not hasattr(module, _LEVEL):
        return Refusal("this release of verl has no such setting")
    if not getattr(sys.modules.get("verl.utils.device"), "is_npu_available", False):
        return Refusal("verl has found no NPU")
    return Refusal("verl has already set it to 1") if getattr(module, _LEVEL) == 1 else _SleepLevel(module)


class _SleepLevel:
    """verl's rollout modules import the level by value, before this change or after it, so every copy is set."""

    def __init__(self, home: ModuleType) -> None:
        self._home, self._before = home, getattr(home, _LEVEL)
        self._set(self._before, 1)

    def undo(self) -> bool:
        if not self.displacer():
            self._set(1, self._before)
        return True

    def displacer(self) -> str | None:
        return None if getattr(self._home, _LEVEL) == 1 else "another assignment"

    @staticmethod
    def _set(old: int, new: int) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("verl.") and getattr(module, "__dict__", {}).get(_LEVEL) == old:
                setattr(module, _LEVEL, new)


PATCHES = PatchSet(
    (Installed("torch_npu", "it is for Ascend NPUs, and torch_npu is not installed"),),
    (
        # The package and not its `base` module, at whose import the version is not known yet.
        Patch(
            "compat",
            "tensordict",
            "base.TensorDictBase._sync_all",
            _wait_for_npu_copies,
            (Requires("tensordict", "<0.10.0"),),
        ),
        Patch("compat", "verl.third_party.vllm", _LEVEL, _sleep_lightly),
    ),
)
