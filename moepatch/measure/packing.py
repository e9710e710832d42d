"""Pack a model's experts in any format, so that it can be measured without a quantised checkpoint.

These quantisers round to nearest, which is enough for that. NF4 is bitsandbytes' own.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moepatch.errors import OptionError
from moepatch.hf.quantized import loaded, schemes
from moepatch.hf.quantized.bnb import quantise
from moepatch.hf.quantized.weight import PackedWeight, as_parameter, stacked
from moepatch.measure.failures import blamed
from moepatch.ops import formats
from moepatch.ops.dispatch import expanded
from moepatch.ops.packed import Encoding, Packed

_FP8_BLOCK, _INT4_GROUP, _LARGEST_E4M3, _LARGEST_E2M1 = 128, 32, 448.0, 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _packed(form: formats.Format, matrix: Tensor, *parts: Tensor) -> Packed:
    return Packed(Encoding(form, (1, *matrix.shape), 1, matrix.dtype), parts, matrix.dtype)  # type: ignore[arg-type]


def _groups(matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """In fp32, and each one's largest magnitude."""
    groups = matrix.float().reshape(-1, size)
    return groups, groups.abs().amax(1, keepdim=True).clamp(min=2**-60)


def _two_a_byte(nibbles: Tensor) -> Tensor:
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8)


def _e2m1(values: Tensor) -> Tensor:
    return _two_a_byte(torch.bucketize(values.abs(), values.new_tensor(_E2M1_MIDPOINTS)) | (values < 0) * 8)


def _fp8(matrix: Tensor) -> Packed:
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % _FP8_BLOCK, 0, -rows % _FP8_BLOCK))
    blocks = padded.unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=2**-60) / _LARGEST_E4M3
    codes = (blocks / scales).reshape(padded.shape)[:rows, :columns].to(torch.float8_e4m3fn).contiguous()
    return _packed(formats.Fp8Block(columns, _FP8_BLOCK, _FP8_BLOCK), matrix, codes.view(torch.uint8), scales)


def _mxfp4(matrix: Tensor) -> Packed:
    groups, largest = _groups(matrix, formats.Mxfp4.group)
    exponents = (largest / _LARGEST_E2M1).log2().ceil()
    return _packed(formats.Mxfp4(), matrix, _e2m1(groups / exponents.exp2()), (exponents + 127).to(torch.uint8))


def _nvfp4(matrix: Tensor) -> Packed:
    groups, largest = _groups(matrix, formats.Nvfp4.group)
    divisor = _LARGEST_E4M3 * _LARGEST_E2M1 / largest.max()
    scales = (largest / _LARGEST_E2M1 * divisor).clamp(2**-9, _LARGEST_E4M3).to(torch.float8_e4m3fn)
    return _packed(formats.Nvfp4(), matrix, _e2m1(groups * divisor / scales.float()), scales.view(torch.uint8), divisor)


def _int4(matrix: Tensor) -> Packed:
    groups, largest = _groups(matrix, _INT4_GROUP)
    nibbles = (groups * 7 / largest).round().int() + 8
    return _packed(formats.Int4(_INT4_GROUP), matrix, _two_a_byte(nibbles), (largest / 7).to(matrix.dtype))


def _nf4(matrix: Tensor) -> Packed:
    with blamed("NF4 needs bitsandbytes, which cannot be imported", "; try `pip install bitsandbytes`"):
        importlib.import_module("bitsandbytes")
    return quantise(matrix, "nf4", nested=True)


_QUANTISERS: dict[str, tuple[Callable[[Tensor], Packed], int]] = {
    "nf4": (_nf4, 64),
    "fp8": (_fp8, 8),
    "mxfp4": (_mxfp4, formats.Mxfp4.group),
    "int4": (_int4, _INT4_GROUP),
    "nvfp4": (_nvfp4, formats.Nvfp4.group),
}
"""With the number that a matrix's inputs must be a multiple of."""


def format_of(config: Any) -> str | None:
    """That of a checkpoint that the `quantized` group would keep packed."""
    settings = schemes.settings_of(config)
    return None if settings is None else schemes.scheme_of(settings).name


def pack(matrices: Tensor, name: str, device: torch.device, *, transposed: bool = False) -> PackedWeight:
    """[E, outputs, inputs], or its transpose. Matrices on the meta device are drawn at random."""
    quantiser, multiple = _QUANTISERS[name]
    matrices = matrices.detach().mT if transposed else matrices.detach()
    if matrices.shape[2] % multiple:
        raise OptionError(f"{name} needs a multiple of {multiple} inputs, and a matrix has {matrices.shape[2]}")
    values = (0.02 * torch.randn_like(m, device=device) if m.is_meta else m.to(device) for m in matrices)
    weight: Any = stacked([quantiser(matrix) for matrix in values])
    return weight.mT if transposed else weight


def pack_experts(model: nn.Module, name: str, device: torch.device) -> None:
    found = list(loaded.stacked_experts(model))
    if not found:
        raise OptionError("--quantize needs stacked experts, as transformers 5 has them, and this model has none")
    for key in found:
        path, _, attribute = key.rpartition(".")
        module = model.get_submodule(path)
        weight = pack(getattr(module, attribute), name, device, transposed=getattr(module, "is_transposed", False))
        setattr(module, attribute, as_parameter(weight))


@contextlib.contextmanager
def experts_left_empty() -> Iterator[None]:
    """A model that is built meanwhile has its experts' matrices on the meta device. They might not fit unpacked."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return nn.Parameter(parameter.to("meta")) if name in loaded.MATRICES and parameter.ndim == 3 else None

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        yield


def wrongly_expanded(model: nn.Module) -> list[str]:
    """The weights whose kernel does not give the bits of the format's definition. Stock's side uses the kernel too."""
    weights = [(name, weight.packed()) for name, weight in model.named_parameters() if isinstance(weight, PackedWeight)]
    return [name for name, packed in weights if packed and not torch.equal(expanded(packed), packed.stacked())]
