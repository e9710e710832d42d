"""A tensor whose values are computed when an operator first reads them.

It works below autograd, so its gradients, hooks, views and in-place writes are those of any tensor, and no operator
can get past it. What only passes a tensor along stays lazy: `detach`, `clone`, a cast, a move to another accelerator.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_DATA: Any = vars(torch._C.TensorBase)["data"]
Recipe = Callable[[], Tensor]
"""Gives new, contiguous values on every call, from tensors that nobody else can write to."""


class Values:
    """The memory of a lazy tensor, which its `detach()` shares."""

    def __init__(self, recipe: Recipe, stream: Any, size: int, origin: Any) -> None:
        self.recipe: Recipe | None = recipe
        """`None` once they have been computed, which frees what the recipe holds."""
        self.stream = stream
        """The one on which the recipe's tensors were made."""
        self.size = size
        """In bytes."""
        self.origin = origin
        """For whoever wrote the recipe. Values that are derived from these have it too."""
        self.note: Any = None
        """Likewise, but it passes only to a direct copy or cast: after a second cast, they may have been rounded."""
        self.is_copy = False
        self._lock = threading.Lock()
        _all[self] = None

    def get(self) -> Tensor:
        with self._lock:
            if self.recipe is not None:
                self._tensor, self.recipe = self._compute(self.recipe), None
        return self._tensor

    def _compute(self, recipe: Recipe) -> Tensor:
        """As at the time of the recipe, whatever modes and stream the reader is under."""
        device = self.stream.device if hasattr(self.stream, "device") else torch.device("cpu")
        streams = torch.get_device_module(device.type)
        with (
            _disable_current_modes(), torch._C.DisableTorchFunction(), streams.stream(self.stream),
            torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False),
        ):  # fmt: skip
            tensor = recipe()
        streams.current_stream(device).wait_stream(self.stream)
        return tensor


_all: weakref.WeakKeyDictionary[Values, None] = weakref.WeakKeyDictionary()


def unread() -> list[Values]:
    """All in the process that are alive and have not been computed."""
    found = [reference() for reference in _all.keyrefs()]
    return [values for values in found if values is not None and values.recipe is not None]


def lazy(recipe: Recipe, shape: torch.Size, dtype: torch.dtype, device: torch.device, origin: Any) -> LazyTensor:
    stream = torch.get_device_module(device.type).current_stream(device)
    return LazyTensor(Values(recipe, stream, shape.numel() * dtype.itemsize, origin), shape, dtype, device)


def is_unread(tensor: object) -> bool:
    return isinstance(tensor, LazyTensor) and tensor._plain is None and tensor._values_to_be.recipe is not None


def note_of(tensor: Any) -> Any:
    return tensor._values_to_be.note if is_unread(tensor) else None


def derived(
    source: Any, function: Callable[[Tensor], Tensor], shape: torch.Size, dtype: torch.dtype,
    device: torch.device | None = None, note: Any = None,
) -> LazyTensor:  # fmt: skip
    """`function` of an unread tensor. It computes that for itself, so a later write to `source` does not reach it."""
    theirs = source._values_to_be
    recipe = theirs.recipe
    ours = Values(lambda: function(recipe()).contiguous(), theirs.stream, shape.numel() * dtype.itemsize, theirs.origin)
    ours.note = note
    return LazyTensor(ours, shape, dtype, device or source.device)


class LazyTensor(Tensor):
    _values_to_be: Values
    _plain: Tensor | None

    @staticmethod
    def __new__(cls: Any, values: Any, shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **layout)
        tensor._values_to_be, tensor._plain = values, None
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def computed(self) -> Tensor:
        """A plain tensor on the same memory, outside autograd."""
        return self._adopt(self._values_to_be.get()) if self._plain is None else self._plain

    @property
    def _is_real(self) -> bool:
        """The compiler's copy of this tensor has a fake one inside."""
        return type(self.computed) is Tensor

    def _adopt(self, values: Tensor) -> Tensor:
        """From now on this tensor has real memory too, for C++ code that reads it without an operator."""
        self._plain = values
        if self._is_real:
            with no_dispatch(), torch.inference_mode(False):
                self._plain = values.data
                _DATA.__set__(self, self._plain)
        return self._plain

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if is_unread(first) and not torch.is_inference_mode_enabled():
            if op is aten.detach.default:
                return cls(first._values_to_be, first.shape, first.dtype, first.device)
            if op in (aten.clone.default, aten._to_copy.default) and _is_plain_copy(first, **kwargs):
                return _copy(first, kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.computed, (args, kwargs))
        result = op(*args, **kwargs)
        if op.is_view and op is not aten.alias.default and not torch.is_inference_mode_enabled():
            # PyTorch expects `detach` to keep a subclass, and `alias` to drop it. For the others, see `_base`.
            return tree_map_only(Tensor, _around, result) if op is aten.detach.default or first._is_real else result
        if torch.Tag.inplace_view in op.tags and isinstance(first, cls):
            first._adopt(args[0])
        return result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """`torch.compile` takes this tensor for its values."""
        return ["computed"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, size: Any, stride: Any) -> LazyTensor:
        return _around(inner["computed"])

    # It cannot replay a subclass's views under dynamic shapes, so it is shown each view as a tensor of its own.
    _base = None

    def _is_view(self) -> bool:
        return False

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        self._adopt(values.computed if isinstance(values, LazyTensor) else values.data)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """It reaches no operator, and is what comes before a call of a C++ extension."""
        _ = self.computed
        return super().contiguous(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """Before torch 2.10, PyTorch's own fails on an alias that has been through Python."""
        return aten.alias(self).as_subclass(cls)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The compiler cannot take a wrapper that shares a storage, so it gets another one on the same memory."""
        if not self._is_real:
            return super().untyped_storage()
        storage = self.computed.untyped_storage()
        return storage[:] if TracingContext.try_get() else storage

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.computed.clone().requires_grad_(self.requires_grad)


def _on_plain_tensor(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Tensor, name))
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        plain = self.computed.detach().requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    return method


# These read memory without an operator, or refuse a subclass.
for _name in (
    "numpy", "tolist", "data_ptr", "const_data_ptr", "apply_", "map_", "map2_", "__dlpack__",
    "__reduce_ex__", "__repr__",
):  # fmt: skip
    if hasattr(Tensor, _name):
        setattr(LazyTensor, _name, _on_plain_tensor(_name))


def _around(plain: Tensor) -> LazyTensor:
    layout = {"strides": plain.stride(), "storage_offset": plain.storage_offset()}
    tensor = LazyTensor(None, plain.shape, plain.dtype, plain.device, **layout)
    tensor._adopt(plain)
    return tensor


def _is_plain_copy(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None, layout: Any = None,
    pin_memory: bool | None = None, non_blocking: bool = False, memory_format: Any = None,
) -> bool:  # fmt: skip
    """A move to the host is meant to free the device, or to be read."""
    return (
        (dtype is None or dtype.is_floating_point)
        and (device is None or device.type == tensor.device.type)
        and layout in (None, torch.strided)
        and memory_format in (None, torch.preserve_format, torch.contiguous_format)
        and not pin_memory
    )


def _copy(tensor: LazyTensor, dtype: torch.dtype, device: torch.device) -> LazyTensor:
    theirs = tensor._values_to_be
    note = None if theirs.is_copy else theirs.note
    copy = derived(tensor, lambda values: values.to(device, dtype), tensor.shape, dtype, device, note)
    copy._values_to_be.is_copy = True
    return copy
