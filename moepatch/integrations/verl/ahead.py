"""Start a micro-batch without waiting for the device, so that the host prepares it while the last one still runs.

verl moves the batch to the device and lays it out there, which waits for the device several times. Here verl's code
lays out the CPU's copy, and the results are sent after it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils  # type: ignore[import-not-found]

from moepatch.integrations.verl import log_probs, packing, transfers
from moepatch.integrations.verl.masks import COUNTS_FROM_ZERO
from moepatch.patching.changes import owner_of
from moepatch.patching.fingerprint import digest_of

_KNOWN = {"forward_backward_batch": "8b08c45a02", "forward_step": "a655396e97", "prepare_model_inputs": "1adc4fb0cf"}
"""verl 0.9.1's."""
_FOR_THE_DEVICE = (
    *("input_ids", "position_ids", "shift_labels", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("input_ids_rmpad_rolled", "temperature_rmpad"),
)
"""Of the model's inputs, and of the arguments for `prepare_model_outputs`."""


def is_known(method: Any, name: str) -> bool:
    """Whether it is verl's own code, with nobody else's around it."""
    function = getattr(method, "__func__", method)
    if owner_of(function) == log_probs.__name__:
        function = function.__wrapped__
    return type(function) is FunctionType and digest_of(function) == _KNOWN[name]


def applies(forward_step: Callable[..., Any], engine: Any, batch: Any) -> bool:
    return (
        is_known(forward_step, "forward_step")
        and is_known(engine.prepare_model_inputs, "prepare_model_inputs")
        and tensordict_utils.get_non_tensor_data(batch, "use_remove_padding", True)
        and not any(tensordict_utils.get(batch, "multi_modal_inputs") or ())
        and batch["input_ids"].offsets().is_cpu
    )


def step(
    forward_step: Callable[..., Any], engine: Any, on_cpu: Any, on_device: Any, loss_function: Any, forward_only: bool
) -> Any:
    """`on_cpu` and `on_device` are the same micro-batch."""
    inputs, arguments = engine.prepare_model_inputs(micro_batch=on_cpu)
    bounds = {}
    if not engine.use_ulysses_sp and not arguments["pad_size"] and packing.takes_bounds(engine.module):
        bounds = packing.bounds(on_cpu["input_ids"].offsets(), inputs["position_ids"])
    inputs.update(bounds)
    device = transfers.engine_device()
    for values in (inputs, arguments):  # in place: the `loss` group reads its labels from there
        values.update({name: transfers.upload(values[name], device) for name in _FOR_THE_DEVICE if name in values})
    if bounds:
        setattr(inputs["position_ids"], COUNTS_FROM_ZERO, True)
    if forward_only and loss_function is None:
        loss_function = _no_loss
    return forward_step(_Prepared(engine, (inputs, arguments)), on_device, loss_function, forward_only)


def _no_loss(**_: Any) -> tuple[Tensor, dict[str, Any]]:
    """verl's own placeholder is this 1, but on the device, and it reads it back."""
    return torch.ones((), device="cpu"), {}


class _Prepared:
    """The engine, as `forward_step` sees it."""

    def __init__(self, engine: Any, prepared: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._engine, self._prepared = engine, prepared

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._prepared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
