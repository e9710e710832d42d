"""The box: 64 x 64 values of 16 bits. Its rows are 128 bytes, the width of the swizzle that TMA and wgmma share."""

from __future__ import annotations

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(2 * 64 * 64)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))

TILE_ROWS = gl.constexpr(2 * 64)
TILE_COLS = gl.constexpr(4 * 64)


class TmaMatrix(TensorDescriptor):
    """The TMA descriptor of a contiguous tensor, seen as a matrix: all axes but the last are its rows.

    One copy moves `down` x `across` boxes. Outside the matrix, loads read zeros and stores are dropped.
    Triton's checks are left out, since they cost time at every launch and the CUDA driver repeats them.
    """

    def __init__(self, tensor: Tensor, down: int = 1, across: int = 1) -> None:
        width = tensor.shape[-1]
        self.base, self.shape, self.strides = tensor, [tensor.numel() // width, width], [width, 1]
        self.block_shape, self.layout = [down * BOX.value, across * BOX.value], BOX_LAYOUT.value
