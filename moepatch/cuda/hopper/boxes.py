"""The box: 64 x 64 values of 16 bits. Its rows are 128 bytes, the width of the swizzle that TMA and wgmma share."""

from __future__ import annotations

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(2 * 64 * 64)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
FP32_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32))

TILE_ROWS = gl.constexpr(2 * 64)
TILE_COLS = gl.constexpr(4 * 64)


class TmaArray(TensorDescriptor):
    """The TMA descriptor of a contiguous tensor, seen as a matrix of this width.

    Outside the matrix, loads read zeros and stores are dropped. Triton's checks are left out, since they cost time at
    every launch and the CUDA driver repeats them.
    """

    def __init__(self, tensor: Tensor, width: int, block_shape: list[int], layout: gl.NVMMASharedLayout) -> None:
        self.base, self.shape, self.strides = tensor, [tensor.numel() // width, width], [width, 1]
        self.block_shape, self.layout = block_shape, layout


class TmaMatrix(TmaArray):
    """All axes but the last are its rows, and one copy moves `down` x `across` boxes."""

    def __init__(self, tensor: Tensor, down: int = 1, across: int = 1) -> None:
        super().__init__(tensor, tensor.shape[-1], [down * BOX.value, across * BOX.value], BOX_LAYOUT.value)
