"""What the hook does around each micro-batch of the FSDP engine. Like the hook, this imports neither torch nor verl."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from moepatch.integrations.verl import around, routing
from moepatch.patching.changes import owner_of
from moepatch.patching.patch import PatchSet

_ENGINE = "verl.workers.engine.fsdp.transformer_impl"


def _is_fsdp(engine: Any) -> bool:
    """VeOmni's engine inherits these methods, and has a layout and a replay of its own."""
    return engine.engine_config.strategy in ("fsdp", "fsdp2")


def _forward_step(original: Callable[..., Any], engine: Any, micro_batch: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_fsdp(engine):
        return original(engine, micro_batch, *args, **kwargs)
    from moepatch.integrations.verl import ahead, transfers

    if ahead.applies(original, engine, micro_batch):
        sent = transfers.upload_columns(micro_batch, transfers.engine_device())
        run = functools.partial(ahead.step, original, engine, micro_batch, sent, *args, **kwargs)
    else:
        sent, run = micro_batch, functools.partial(original, engine, micro_batch, *args, **kwargs)
    if (state := routing.state_of(engine)) is None:
        return run()
    forward_only = kwargs["forward_only"] if "forward_only" in kwargs else args[1]
    return state.step(engine, micro_batch, sent, forward_only, run)


def _forward_backward_batch(original: Callable[..., Any], engine: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """verl's loop reads no micro-batch's output before the last has run. Other code might."""
    from moepatch.integrations.verl import ahead

    is_verls = ahead.is_known(original, "forward_backward_batch") and owner_of(engine.forward_step) == around.__name__
    if not is_verls or not _is_fsdp(engine) or (state := routing.state_of(engine)) is None:
        return original(engine, data, *args, **kwargs)
    with state.outputs_unread_for(len(data)):
        return original(engine, data, *args, **kwargs)


PATCHES = PatchSet(
    (),
    (
        around.patch_around(_ENGINE, "FSDPEngineWithLMHead.forward_step", _forward_step),
        around.patch_around(_ENGINE, "FSDPEngine.forward_backward_batch", _forward_backward_batch),
    ),
)
