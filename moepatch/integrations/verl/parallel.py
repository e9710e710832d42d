"""Expert parallelism in verl's FSDP2 engine, turned on by MOEPATCH_EXPERT_PARALLEL.

Like the hook, this imports nothing of verl or torch. The work is in `parallel_engine`.
"""

from __future__ import annotations

import logging
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from moepatch.errors import OptionError
from moepatch.integrations.verl import experts_layout
from moepatch.integrations.verl.around import patch_around
from moepatch.patching.gates import satisfies
from moepatch.patching.options import EXPERT_PARALLEL, expert_parallel_degree, resolve
from moepatch.patching.patch import PatchSet

_log = logging.getLogger("moepatch.verl")
_awaiting: weakref.WeakSet[Any] = weakref.WeakSet()
"""Models on their way from the engine to `apply_fsdp2`, which others call too."""
_verl_meshes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each expert-parallel model, the mesh on which verl would have sharded its experts."""


def _refusal(cause: str) -> OptionError:
    return OptionError(f"{EXPERT_PARALLEL}={expert_parallel_degree()} cannot take effect: {cause}")


def _check_at_start() -> None:
    """What no patch would be there to notice."""
    if expert_parallel_degree() == 1:
        return
    version = getattr(sys.modules.get("verl"), "__version__", None)
    if version is not None and not satisfies(version, ">=0.8"):
        raise _refusal(f"it needs verl 0.8 or newer, whose workers all use the engine, and this is {version}")
    if resolve(None, None, None, None, None).killed:
        _log.warning("moepatch: MOEPATCH_DISABLE=all also turns %s off", EXPERT_PARALLEL)


def _require_fsdp2(settings: Any) -> None:
    if expert_parallel_degree() > 1 and settings.strategy != "fsdp2":
        raise _refusal(f"it needs strategy=fsdp2 for every model of the job, and one has strategy={settings.strategy}")


def _start_worker(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> None:
    """Every engine passes through here, before it loads a model."""
    original(worker, *args, **kwargs)
    _require_fsdp2(worker.engine_config)


def _wrap_model(original: Callable[..., Any], engine: Any, module: Any) -> Any:
    if expert_parallel_degree() == 1:
        return original(engine, module)
    from moepatch.parallel.modules import has_experts

    _require_fsdp2(engine.engine_config)
    if engine.model_config.model_type == "value_model" and not has_experts(module):
        _log.info("moepatch: the value model has no experts, so %s leaves it alone", EXPERT_PARALLEL)
        return original(engine, module)
    if engine.model_config.enable_activation_offload:
        raise _refusal("enable_activation_offload cannot tell sharded experts from activations; turn it off")
    _awaiting.add(module)
    wrapped = original(engine, module)
    if module in _awaiting:
        raise _refusal("this engine does not shard its model through verl's apply_fsdp2")
    return wrapped


def _apply_fsdp2(original: Callable[..., Any], model: Any, fsdp_kwargs: dict[str, Any], **rest: Any) -> Any:
    """verl has taken the full state dict by now, and loads it into the shards afterwards."""
    if model not in _awaiting:
        return original(model, fsdp_kwargs, **rest)
    from moepatch.integrations.verl.parallel_engine import split
    from moepatch.parallel.prefetch import set_fsdp_prefetch

    _awaiting.remove(model)
    try:
        summary = split(model, expert_parallel_degree(), fsdp_kwargs)
    except OptionError as error:
        raise _refusal(str(error)) from error
    _verl_meshes[model] = fsdp_kwargs["mesh"]
    _log.info("moepatch: rank %s is expert-parallel: %s", os.environ.get("RANK", 0), summary)
    result = original(model, fsdp_kwargs, **rest)
    set_fsdp_prefetch(model)  # verl's own `forward_prefetch` knows nothing of the experts' units
    return result


def _clip(original: Callable[..., Any], parameters: Any, foreach: Any = None, **settings: Any) -> Any:
    if not _verl_meshes:
        return original(parameters, foreach=foreach, **settings)
    from moepatch.parallel import clip_grad_norm_

    return clip_grad_norm_(parameters, **settings)


def _in_verl_layout(model_attribute: str) -> Callable[..., Any]:
    """For a method that hands out, or takes in, each rank's own shards."""

    def run(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(owner, model_attribute)
        if model is None or model not in _verl_meshes:
            return original(owner, *args, **kwargs)
        from moepatch.integrations.verl.parallel_engine import verl_layout

        with verl_layout(model, owner.optimizer, _verl_meshes[model]):
            return original(owner, *args, **kwargs)

    return run


def _load_checkpoint(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """A target takes one patch, so this also does the check that jobs without expert parallelism need."""
    with experts_layout.explained(manager.model):
        return _in_verl_layout("model")(original, manager, *args, **kwargs)


def _restore(original: Callable[..., Any], model: Any, cpu_sharded_state: dict[str, Any], target_spec: Any) -> Any:
    """The asynchronous trainers put back each rank's own shards, once they see that all have the same placements."""
    if model in _verl_meshes:
        own = {name: getattr(parameter, "placements", None) for name, parameter in model.named_parameters()}
        cpu_sharded_state = {
            name: (shard, target_spec if spec is not None and spec.placements == own.get(name) else spec)
            for name, (shard, spec) in cpu_sharded_state.items()
        }
    return original(model, cpu_sharded_state, target_spec)


def _tell_workers(original: Callable[..., Any], **arguments: Any) -> Any:
    """The workers of an existing Ray cluster do not inherit the driver's variables, and would not be parallel."""
    environment = original(**arguments)
    if expert_parallel_degree() > 1:
        ours = {name: value for name, value in os.environ.items() if name.startswith("MOEPATCH_")}
        environment["env_vars"] = {**ours, **environment["env_vars"]}
    return environment


def _remedy() -> str | None:
    return f"Use verl 0.9, or unset {EXPERT_PARALLEL}." if expert_parallel_degree() > 1 else None


_ENGINE = "verl.workers.engine.fsdp.transformer_impl"
_CHECKPOINTS = "verl.utils.checkpoint.fsdp_checkpoint_manager"
_TARGETS = (
    ("verl.trainer.constants_ppo", "get_ppo_ray_runtime_env", _tell_workers),
    ("verl.workers.engine_workers", "TrainingWorker.__init__", _start_worker),
    (_ENGINE, "FSDPEngine._build_fsdp_module", _wrap_model),
    ("verl.utils.fsdp_utils", "apply_fsdp2", _apply_fsdp2),
    ("verl.utils.fsdp_utils", "fsdp2_clip_grad_norm_", _clip),
    ("verl.utils.fsdp_utils", "fsdp2_sharded_load_from_cpu", _restore),
    (_CHECKPOINTS, "FSDPCheckpointManager.save_checkpoint", _in_verl_layout("model")),
    (_CHECKPOINTS, "FSDPCheckpointManager.load_checkpoint", _load_checkpoint),
    (_ENGINE, "FSDPEngine.get_per_tensor_param_shard", _in_verl_layout("module")),
)
PATCHES = PatchSet((), tuple(patch_around(*target, remedy=_remedy) for target in _TARGETS))

_check_at_start()
