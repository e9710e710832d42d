"""Keep moepatch in effect inside verl's workers, and say so in their logs.

This runs while verl is half imported, and in processes without an accelerator. It imports nothing of verl or torch.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch import api
from moepatch.hf import takeover
from moepatch.integrations.verl import head, masks, parallel, routing, steps
from moepatch.patching import state
from moepatch.patching.changes import BodyChange, MethodChange
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site
from moepatch.patching.wrapping import wrapt

_HOOK = "moepatch.verl"
_NPU_PATCHES = "verl.models.transformers.npu_patch"

_log = logging.getLogger(_HOOK)
_logged: set[tuple[int, str]] = set()


def turn_on() -> None:
    _log.setLevel(logging.INFO)  # verl leaves the root logger at WARNING
    takeover.OUTRANKED.add(_NPU_PATCHES)
    for patches in (_PATCHES, head.PATCHES, steps.PATCHES, masks.PATCHES, routing.PATCHES, parallel.PATCHES):
        state.manifest.add(patches)
    _go_on_top()  # for a program that has called apply() already
    api.apply()
    # Before 0.9, verl's NPU patches are a side effect of that import.
    wrapt.register_post_import_hook(lambda module: _go_on_top(), _NPU_PATCHES)


def _go_on_top(**_: Any) -> None:
    """Take every patch off and put it on again, over whatever verl has overwritten since."""
    with state.manifest.lock:
        if options := state.manifest.options:
            api._configure(options._replace(enable=frozenset(), disable=frozenset({"all"})), quiet=True)
            api._configure(options)


def _followed_by(action: Callable[..., None]) -> Callable[[ModuleType, str, Site], Change | Refusal]:
    """A patch that calls `action` after one of verl's functions, with the same arguments by name."""

    def make(module: ModuleType, name: str, site: Site) -> Change | Refusal:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                action(**inspect.signature(original).bind(*args, **kwargs).arguments)
                return result

            return followed

        return BodyChange(module, name, wrap) if hasattr(module, name) else Refusal("this release of verl lacks it")

    return make


def _report(model: Any, **settings: Any) -> None:
    """The model is built and everyone has patched it. verl silences `warnings` all the while, so this logs."""
    from moepatch.hf import reach

    attached = api.attach(model)
    status, unreached = attached.to_dict(), attached._unreached or []
    environment, homes = status["environment"], tuple({f"{type(module).__module__}." for module in model.modules()})
    reached = reach.groups(model, state.manifest, unreached)
    if not head.is_engine_patched(status["patches"]):
        reached.discard("loss")
    active = [group for group in environment["groups"] if group in reached]
    missed = {f"{m.type} ({m.reason})" for m in unreached if not m.expected}
    missed |= {
        f"{problem['what'].rpartition('.')[2]} ({problem['reason']})"
        for problem in status["problems"]
        if problem["what"].startswith(homes) and not problem["what"].endswith(".forward")  # those are among the modules
    }
    line = f"{type(model).__name__}, backend {environment['backend']}, active: {', '.join(active) or 'nothing'}"
    if missed:
        line += f"; not fused by moepatch: {', '.join(sorted(missed))}"
    if settings.get("use_fused_kernels"):
        line += "; the head is verl's (use_fused_kernels)"
    if (os.getpid(), line) not in _logged:  # a worker builds the same model as actor and as reference
        _logged.add((os.getpid(), line))
        where = f"moepatch {environment['moepatch']} in rank {os.environ.get('RANK', 0)}, pid {os.getpid()}"
        _log.log(logging.WARNING if missed else logging.INFO, "%s: %s", where, line)


def _travel_with_config(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    """verl imports `external_lib` where a model config is built. Some trainers build it on the driver and send it."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def reduce(config: Any, protocol: int) -> Any:
            create, arguments, *state = original(config, protocol)
            names = config.external_lib or ()
            if _HOOK in ([names] if isinstance(names, str) else names):
                create, arguments = _on_arrival, (create, *arguments)
            return create, arguments, *state

        return reduce

    name, _, method = attribute.partition(".")
    return MethodChange(module, name, getattr(module, name), method, wrap)


def _on_arrival(create: Callable[..., Any], *arguments: Any) -> Any:
    importlib.import_module(_HOOK)
    return create(*arguments)


_TARGETS = (
    (_NPU_PATCHES, "apply_npu_patches", _followed_by(_go_on_top)),
    ("verl.models.transformers.monkey_patch", "apply_monkey_patch", _followed_by(_report)),
    ("verl.workers.config.model", "HFModelConfig.__reduce_ex__", _travel_with_config),
)
_PATCHES = PatchSet((), tuple(Patch("compat", *target, serves_all=True) for target in _TARGETS))
