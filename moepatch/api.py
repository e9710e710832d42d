"""The public functions."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from moepatch import compat
from moepatch.errors import MoepatchWarning, OptionError, PatchError
from moepatch.hf import patches, peft_patches
from moepatch.hf.quantized import patches as quantized_patches
from moepatch.patching import state
from moepatch.patching.changes import owner_of
from moepatch.patching.options import EXPERT_PARALLEL, Names, Options, expert_parallel_degree, resolve
from moepatch.patching.status import Status, Unreached

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from moepatch.ops.log_probs import LogProbs

_PARALLEL_LAYER = "moepatch.parallel.layer"


def _not_reached(model: Module) -> list[Unreached]:
    """Expert-parallel modules run the kernels by themselves, and need no patch."""
    from moepatch.hf import reach

    found = reach.unreached(model, state.manifest)
    parallel = {sharded.module for sharded in state.sharded(model)}
    parallel |= {
        name for name, block in model.named_modules() if owner_of(vars(block).get("forward")) == _PARALLEL_LAYER
    }
    return [module for module in found if module.module not in parallel]


def _configure(options: Options | None, *, quiet: bool = False) -> None:
    """A patch that comes back on reaches the attached models again."""
    with state.manifest.lock:
        if options is None:
            state.attached.clear()
            state.unreached.clear()
        state.manifest.configure(options, quiet=quiet)
        if state.attached:
            from moepatch.hf import reach

            for model in state.attached:
                reach.attach(model, state.manifest)


for _patch_set in (*patches.built_in(), peft_patches.PATCHES, quantized_patches.PATCHES, compat.PATCHES):
    state.manifest.add(_patch_set)
state.manifest.add_finder(patches.FINDER)


def apply(
    *, enable: Names | None = None, disable: Names | None = None, backend: str | None = None, strict: bool | None = None
) -> Status:
    """Patch every supported model in this process, built already or later. Calling it again changes the options.

    An argument left at `None` keeps its current value, else reads its `MOEPATCH_*` variable, else takes the default.

    Args:
        enable: Groups to turn on besides the default ones, as a list or a comma-separated string.
        disable: Groups to turn off, or "all".
        backend: "auto" (by each tensor's device), "triton", "npu" or "reference" (plain PyTorch).
        strict: Raise where moepatch would warn and run the original code.

    Raises:
        OptionError: For an unknown name or value.
        PatchError: If `strict` and a supported target cannot be patched. Nothing has changed then.
    """
    with state.manifest.lock:
        options = resolve(state.manifest.options, enable, disable, backend, strict)
        _check_expert_parallel(options)
        _configure(options)
        return status()


def _check_expert_parallel(options: Options) -> None:
    """Outside verl nobody acts on the variable, and the job would run as if it were not set."""
    if options.killed or expert_parallel_degree() == 1 or "moepatch.integrations.verl.hook" in sys.modules:
        return
    message = (
        f"{EXPERT_PARALLEL} takes effect only in verl, once its hook is on. Elsewhere, unset it and call "
        "moepatch.parallel.expert_parallelize."
    )
    if options.strict:
        raise OptionError(message)
    warnings.warn(f"moepatch: {message}", MoepatchWarning, stacklevel=3)


def revert() -> None:
    """Undo every patch and forget the options."""
    _configure(None)


@contextmanager
def patched(
    *, enable: Names | None = None, disable: Names | None = None, backend: str | None = None, strict: bool | None = None
) -> Iterator[Status]:
    """`apply()` for the length of a `with` block, and then back to the state before it. Blocks must nest."""
    before = state.manifest.options
    applied = apply(enable=enable, disable=disable, backend=backend, strict=strict)
    try:
        yield applied
    finally:
        _configure(before, quiet=True)


def attach(model: Module) -> Status:
    """Check that the patches reach this model: a module that they do not gives a warning, or `PatchError` when strict.

    It also points the forwards that were captured on the model's modules before `apply()` straight at the patches,
    until `revert()`.
    """
    from moepatch.hf import handover, reach

    with state.manifest.lock:
        if state.manifest.options is None:
            raise PatchError("attach(model) needs moepatch.apply() first")
        missed = [m for m in _not_reached(model) if not m.expected and m.reason != handover.NEEDS_ATTACH]
        if missed:
            first = missed[0]
            message = f"{len(missed)} modules stay unpatched, such as {first.module or 'the model'}: {first.reason}"
            if state.manifest.options.strict:
                raise PatchError(message)
            warnings.warn(f"moepatch: {message}", MoepatchWarning, stacklevel=2)
        reach.attach(model, state.manifest)
        state.attached.add(model)
        return status(model)


def status(model: Module | None = None) -> Status:
    """Each patch with its state and its calls; and, given a model, the modules that the patches do not reach."""
    if model is None:
        return state.status(None, state.sharded())
    unreached = _not_reached(model)
    if state.manifest.options is not None and unreached != state.unreached:
        state.unreached[:] = unreached
        state.publish()
    return state.status(unreached, state.sharded(model))


def register_family(module: str | ModuleType, *, like: str, prefix: str | None = None) -> None:
    """Patch your own modeling module (remote code, a fork) as the built-in family `like` is patched.

    Only functions whose code moepatch recognises are replaced; one that you changed is skipped with a warning.
    The registration lasts for the process, and takes effect whenever moepatch is applied.

    Args:
        module: The modeling module or its dotted name, such as `type(model).__module__`.
        like: A built-in family, such as "qwen3_moe".
        prefix: What your class names start with where the family's say `Qwen3Moe`. By default it is looked up.
    """
    from moepatch.hf import forks

    state.manifest.add(forks.patches_of(module, like, prefix))


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    entropy: bool = False,
) -> LogProbs:
    """Each label's log-prob under `softmax(hidden @ weight.T / temperature)`, without holding all the logits.

    Args:
        hidden: [..., H].
        weight: The head's weight, [V, H].
        labels: [...], already shifted. Where a label is `ignore_index`, both results are 0 and have no gradient.
        entropy: Also compute each position's entropy.

    Returns:
        `log_probs`, and `entropy` or `None`: fp32, shaped like `labels`, and differentiable.
    """
    from moepatch.ops import log_probs

    options = state.manifest.options or resolve(None, None, None, None, None)
    backend = "reference" if options.killed else options.backend
    return log_probs.linear_log_probs(hidden, weight, labels, temperature, ignore_index, entropy, backend)
