"""Have the model score its own tokens, and hand the scores to the code that verl has for its own fused kernels.

The scores are computed inside the model's call, where FSDP gathers the head and hooks the backward pass. verl still
does the packing, the Ulysses split and gather, and the nesting.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from verl.utils import tensordict_utils  # type: ignore[import-not-found]

from moepatch import ops
from moepatch.hf.families import FUSE_THE_HEAD
from moepatch.hf.head.forward import READER, is_served
from moepatch.hf.head.pending import PendingLogits
from moepatch.integrations.verl import around
from moepatch.patching.changes import MethodChange, owner_of
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site

# Both must be known: a release that does more with the logits would have that skipped in silence.
_KNOWN = {"prepare_model_inputs": "37b239ed1c", "prepare_model_outputs": "ed07a4f91f"}
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
_COLDEST = 1e-8
"""verl clamps the temperature to this."""


class TokenScores(NamedTuple):
    """Takes the place of the logits in the model's output. FSDP finds the tensors in a tuple."""

    log_probs: Tensor
    entropy: Tensor | None = None


def patch_engine(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    name, _, method = attribute.partition(".")
    if not _is_known(module, name):
        return Refusal("its code is not verl 0.9.1's", "Leave loss out of MOEPATCH_ENABLE, or upgrade moepatch.")
    wrap = _ask_for_scores if method == "prepare_model_inputs" else _take_scores
    return MethodChange(module, name, getattr(module, name), method, lambda original: wrap(original, site))


@functools.cache
def _is_known(module: ModuleType, engine: str) -> bool:
    defined = definitions(inspect.getsource(module))
    names = {f"{engine}.{method}": digest for method, digest in _KNOWN.items()}
    return all(name in defined and fingerprint(defined, name).digest == digest for name, digest in names.items())


def _ask_for_scores(original: Callable[..., Any], site: Site) -> Callable[..., Any]:
    @functools.wraps(original)
    def prepare_model_inputs(self: Any, micro_batch: Any) -> Any:
        inputs, arguments = original(self, micro_batch)
        if site.enabled:
            if method := _own_method(self, owner_of(original)):
                reason = f"{type(self).__name__} has its own {method}, which may rely on the logits"
                ops.decline(site, reason, expected=True)
            elif obstacle := _why_not_splittable(self.module, micro_batch):
                ops.decline(site, obstacle[0], expected=obstacle[1])
            else:
                inputs[READER] = _reader(micro_batch, inputs, arguments)
        return inputs, arguments

    return prepare_model_inputs


def _own_method(engine: Any, home: str) -> str | None:
    """A critic's engine has one. A recipe's may read the logits, or change the labels after the reader has them."""
    for name in ("prepare_model_outputs", "prepare_model_inputs", "forward_step"):
        owner = owner_of(getattr(engine, name))
        if owner != __name__ and (name != "forward_step" or owner not in (home, around.__name__)):
            return name
    return None


def _take_scores(original: Callable[..., Any], site: Site) -> Callable[..., Any]:
    @functools.wraps(original)
    def prepare_model_outputs(
        self: Any, output: Any, output_args: Any, micro_batch: Any, *rest: Any, **more: Any
    ) -> Any:
        if isinstance(getattr(output, "logits", None), TokenScores):
            # Both give a shallow copy, but `copy()` also clones each of the batch's settings.
            output, micro_batch = output.logits, micro_batch.exclude("use_fused_kernels")
            tensordict_utils.assign_non_tensor_data(micro_batch, "use_fused_kernels", True)
        return original(self, output, output_args, micro_batch, *rest, **more)

    return prepare_model_outputs


def _setting(micro_batch: Any, name: str, default: bool = False) -> Any:
    return tensordict_utils.get_non_tensor_data(data=micro_batch, key=name, default=default)


def _why_not_splittable(wrapped: Any, micro_batch: Any) -> tuple[str, bool] | None:
    """The reason, and whether it is the user's own choice."""
    if _setting(micro_batch, "use_fused_kernels"):
        return "verl runs the head itself (use_fused_kernels)", True
    if name := next((name for name in _NEED_LOGITS if _setting(micro_batch, name)), None):
        return f"verl needs the logits for {name}", True
    model = next((module for module in wrapped.modules() if "lm_head" in module._modules), wrapped)
    forward = getattr(model.forward, "__func__", model.forward)
    if is_served(forward):
        return None
    owner = owner_of(forward)
    return f"the model's forward, from {owner}, is not patched for it", owner.partition(".")[0] in FUSE_THE_HEAD


def _reader(micro_batch: Any, inputs: dict[str, Any], arguments: dict[str, Any]) -> Callable[[Any], Any]:
    ids, entropy = inputs["input_ids"], bool(_setting(micro_batch, "calculate_entropy"))

    def read(output: Any) -> Any:
        logits = getattr(output, "logits", None)
        if isinstance(logits, PendingLogits):
            # Only by now are the tensors in `arguments` sure to be on the device.
            if scores := logits.log_probs(*_labels_and_temperature(micro_batch, ids, arguments), entropy):
                output["logits"] = TokenScores(*scores)
        return output

    return read


def _labels_and_temperature(micro_batch: Any, ids: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | float]:
    labels, temperature = arguments["input_ids_rmpad_rolled"], micro_batch["temperature"]
    if _setting(micro_batch, "use_remove_padding", True):
        labels, temperatures = labels[None], arguments["temperature_rmpad"][None]
    else:
        real = torch.arange(ids.shape[1], device=ids.device) < micro_batch["input_ids"].offsets().diff()[:, None]
        labels = torch.full_like(ids, -100).masked_scatter(real, labels)
        temperatures = arguments["temperature"][:, None]
    if isinstance(temperature, Tensor):
        return labels, temperatures.clamp(min=_COLDEST)
    return labels, max(float(temperature), _COLDEST)
