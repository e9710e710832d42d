"""A packed weight, as a model's parameter.

It has the shape and the dtype of the weight that it stands for, so PEFT sizes adapters as on the 16-bit model. The
fused ops read its packed storage. All other code gets its values, expanded for one operator at a time, so the model
needs no patch to run. Its views and casts stay packed, which keeps autograd from saving an expanded copy.
"""

from __future__ import annotations

import copy
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from moepatch.errors import OptionError
from moepatch.ops.dispatch import FLOATS, expanded
from moepatch.ops.packed import Encoding, Packed

aten = torch.ops.aten
HOW_TO_MERGE = (
    "To merge an adapter, save it, load the base model in 16 bits, and merge there. For a quantised checkpoint, "
    "from_pretrained(...).dequantize() gives that model."
)
_READ_ONLY = (
    "a packed weight cannot be written to, as merging and initialisations such as PiSSA do: rounding would lose the "
    f"change. {HOW_TO_MERGE}"
)
_BETWEEN = (__name__, "torch._compile", "torch._dynamo.", "torch._ops", "torch._tensor")
_FROZEN = (
    "a packed weight cannot be trained. Put a LoRA adapter on it, or load the model in 16 bits, without the quantized "
    "group or with dequantize()."
)


class PackedWeight(Tensor):
    """Its shape, strides and offset are those of a view of the expanded [matrices, rows, columns]."""

    encoding: Encoding
    parts: tuple[Tensor, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: PackedWeight, requires_grad: bool = False) -> PackedWeight:
        """As `Parameter`, which is how accelerate calls the class of a weight that it has moved."""
        return as_parameter(_like(data, data.encoding, data.parts)).requires_grad_(requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def packed(self, transposed: bool = False) -> Packed | None:
        """Its storage, unless this is a view of only some of it. `transposed` says that its rows are the inputs."""
        (count, rows, columns), layout = self.encoding.size, (self.shape[-2:], self.stride()[-2:])
        if self.shape[:-2] not in ((count,), ()) or self.numel() != count * rows * columns:
            return None
        if self.ndim == 3 and count > 1 and self.stride(0) != rows * columns:
            return None
        if layout == ((rows, columns), (columns, 1)):
            return Packed(self.encoding, self.parts, self.dtype, transposed)
        if layout == ((columns, rows), (1, columns)):
            return Packed(self.encoding, self.parts, self.dtype, not transposed)
        return None

    def values_now(self) -> Tensor:
        """A plain tensor. Only the matrices that this view reaches are expanded, as far as pieces allow."""
        encoding, parts, offset = self.encoding, self.parts, int(self.storage_offset())
        count, rows, columns = encoding.size
        if self.numel() and count > 1 and encoding.pieces % count == 0:
            end = offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
            first, last = offset // (rows * columns), end // (rows * columns) + 1
            parts = tuple([part.view(count, -1)[first:last] for part in parts])
            pieces = encoding.pieces // count * (last - first)
            encoding = encoding._replace(size=(last - first, rows, columns), pieces=pieces)
            offset -= first * rows * columns
        return expanded(Packed(encoding, parts, self.dtype)).as_strided(self.shape, self.stride(), offset)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if function._can_decompose():  # under inference mode, operators such as `linear` arrive whole
            return function.decompose(*args, **kwargs)
        if isinstance(first, PackedWeight):
            if function.is_view and function is not aten.view.dtype:
                return _view(function, first, args[1:], kwargs)
            if function is aten._to_copy.default and (moved := _moved(first, **kwargs)) is not None:
                return moved
            if function.overloadpacket in (aten.copy_, aten.set_) and _holds_already(first, args[1]):
                return first  # as by `load_state_dict` or DDP's broadcast; and a parametrization sets one to itself
        for argument, value in zip(function._schema.arguments, args, strict=False):
            if argument.is_write and any(isinstance(leaf, PackedWeight) for leaf in tree_leaves(value)):
                raise OptionError(_READ_ONLY)
        if isinstance(kwargs.get("out"), PackedWeight):
            raise OptionError(_READ_ONLY)
        _refuse_fsdp()
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.values_now, (args, kwargs))
        return function(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """This is how a module moves or casts its parameters."""
        if not isinstance(other, PackedWeight):
            raise OptionError(_READ_ONLY)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.encoding, self.parts = other.encoding, other.parts

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> PackedWeight:
        if requires_grad:
            raise OptionError(_FROZEN)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        twin = _like(self, self.encoding, self.parts)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.encoding.format}, shape={list(self.shape)}, {self.dtype}, {self.device})"


def weight_of(encoding: Encoding, parts: tuple[Tensor, ...], dtype: torch.dtype, layout: Any = None) -> PackedWeight:
    """`layout` is (shape, strides, offset), and by default that of the expanded matrices."""
    _, rows, columns = encoding.size
    shape, strides, offset = layout or (encoding.size, (rows * columns, columns, 1), 0)
    weight = Tensor._make_wrapper_subclass(PackedWeight, shape, strides, offset, dtype=dtype, device=parts[0].device)
    weight.encoding, weight.parts = encoding, parts
    return weight


def stacked(matrices: list[Packed]) -> PackedWeight:
    """Of matrices that were each quantised alone, in the same way."""
    first, count = matrices[0], len(matrices)
    encoding = first.encoding._replace(size=(count, *first.encoding.size[1:]), pieces=count)
    parts = [torch.stack(same) for same in zip(*[matrix.tensors for matrix in matrices], strict=True)]
    return weight_of(encoding, tuple(parts), first.dtype)


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def as_parameter(weight: Tensor) -> Any:
    return torch.nn.Parameter(weight, requires_grad=False)


def _like(view: Tensor, encoding: Encoding, parts: tuple[Tensor, ...]) -> PackedWeight:
    return weight_of(encoding, parts, view.dtype, layout_of(view))


def _view(function: Any, weight: PackedWeight, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator works out the view's layout on a tensor without memory. A view is as its base in inference mode."""
    with _disable_current_modes(), torch.inference_mode(weight.is_inference()):
        if function is aten.detach.default:
            return _like(weight, weight.encoding, weight.parts)
        shell = torch.empty(weight.encoding.size, dtype=weight.dtype, device="meta").as_strided(*layout_of(weight))
        views = function(shell, *args, **kwargs)
        return tree_map_only(Tensor, lambda view: _like(view, weight.encoding, weight.parts), views)


def _moved(weight: PackedWeight, **to: Any) -> PackedWeight | None:
    """On another device, or standing for another float dtype. It may share its parts, which nobody writes to."""
    dtype, keeps_strides = to.get("dtype") or weight.dtype, to.get("memory_format") in (None, torch.preserve_format)
    if dtype not in FLOATS or not keeps_strides or to.get("layout") not in (None, torch.strided):
        return None
    parts = tuple([part.to(to.get("device") or weight.device) for part in weight.parts])
    return weight_of(weight.encoding, parts, dtype, layout_of(weight))


def _refuse_fsdp() -> None:
    """It would copy the values into shards of full width, and so unpack the model without a word."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    if frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp."):
        raise OptionError("FSDP cannot shard packed weights. Use DDP, or load the model without the quantized group.")


def _holds_already(weight: PackedWeight, source: object) -> bool:
    if not isinstance(source, Tensor) or source.shape != weight.shape:
        return False
    if isinstance(source, PackedWeight) and source.parts is weight.parts and layout_of(source) == layout_of(weight):
        return True
    return torch.equal(weight, source.to(weight.device, weight.dtype))
