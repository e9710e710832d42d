"""Routing replay and load statistics in verl's FSDP engine. Like the hook, this imports neither torch nor verl."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moepatch.errors import OptionError
from moepatch.integrations.verl.around import patch_around
from moepatch.patching.options import switch, word_of
from moepatch.patching.patch import PatchSet

if TYPE_CHECKING:
    from moepatch.integrations.verl.routing_engine import EngineRouting

_STATE = "_moepatch_routing"


def _mode(engine: Any) -> str:
    """verl has this field for every engine, and reads it for Megatron and VeOmni. Hydra leaves ours a mapping."""
    setting = getattr(engine.engine_config, "router_replay", None)
    mode = setting.get("mode", "disabled") if isinstance(setting, dict) else getattr(setting, "mode", setting)
    modes = {"r2": "R2", "r3": "R3", "disabled": "", "none": ""}
    if word_of(str(mode)) not in modes:
        raise OptionError(f"router_replay.mode must be R2, R3 or disabled, not {mode!r}")
    return modes[word_of(str(mode))]


def state_of(engine: Any) -> EngineRouting | None:
    """None unless the engine is to replay or to count."""
    mode, count = _mode(engine), switch("MOEPATCH_VERL_LOAD")
    if not mode and not count:
        return None
    from moepatch.integrations.verl.routing_engine import EngineRouting

    state = getattr(engine, _STATE, None)
    if state is None or state.module is not engine.module:
        state = EngineRouting(engine, mode, count)
        setattr(engine, _STATE, state)
    return state


def _train_batch(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Every rank comes through here, so this is where they sum their counts."""
    output = original(engine, *args, **kwargs)
    if (state := getattr(engine, _STATE, None)) is not None:
        state.finish_batch()
    return output


def _postprocess_output(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """After verl has gathered its metrics into lists, which the SFT trainer's loggers would not take."""
    output = original(worker, *args, **kwargs)
    state = getattr(worker.engine, _STATE, None)
    if state is not None and not kwargs.get("forward_only"):
        output["metrics"].update(state.metrics)
    return output


PATCHES = PatchSet(
    (),
    (
        patch_around("verl.workers.engine.base", "BaseEngine.train_batch", _train_batch),
        patch_around("verl.workers.engine_workers", "TrainingWorker._postprocess_output", _postprocess_output),
    ),
)
