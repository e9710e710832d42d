"""Copies between the CPU and the device that leave the host free.

On CUDA a plain `.to()` or `.cpu()` waits for all the work that is queued. These go through pinned memory, which torch
keeps from reuse until the copy has run. Other devices get the plain copy.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def engine_device() -> torch.device:
    return torch.device(import_module("verl.utils.device").get_device_id())


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_columns(batch: Any, device: torch.device) -> Any:
    """A TensorDict like `batch`, with its tensors on the device."""
    uploaded: dict[int, Tensor] = {}

    def once(part: Tensor) -> Tensor:
        """Jagged tensors have the same shape only if they share their offsets."""
        if id(part) not in uploaded:
            uploaded[id(part)] = upload(part, device)
        return uploaded[id(part)]

    def column(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.is_nested:
            return upload(value, device)
        jagged: Any = value  # its own `to` always waits, for the offsets
        names, facts = jagged.__tensor_flatten__()
        parts = {name: getattr(jagged, name) for name in names}
        parts.update({name: once(parts[name]) for name in ("_values", "_offsets", "_lengths") if name in parts})
        return jagged.__tensor_unflatten__(parts, facts, None, None)

    return type(batch)({key: column(value) for key, value in batch.items()}, batch.batch_size)


class Download:
    """A copy to the CPU that is under way."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Waits only for the work that was queued before the copy."""
        if self._arrived is None:
            return self._copy
        self._arrived.synchronize()
        return self._copy.clone()  # out of pinned memory, which torch never gives back
