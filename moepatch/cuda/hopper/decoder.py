"""The decoder: a warpgroup that turns packed weights into B, inside the pipeline's stages.

Whichever way B lies, each half of it is 128 rows of boxes. Such a row is 64 values with one scale, and one thread
decodes it. TMA puts a half's codes and scales into that half's own memory. The decoder reads them all, and then writes
the values over them. Two programs with the same B decode one half each, and copy it to the other.

    byte 0       the codes, [128, 32] or [128, 64] bytes
    byte 8192    the scales, fp32 [128]
    byte 9216    bitsandbytes' table, fp32 [16]
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from moepatch.cuda.hopper import pairs, pipeline, queues
from moepatch.cuda.hopper.aliases import barrier, reinterpret, tma_load
from moepatch.cuda.hopper.boxes import BOX, BOX_BYTES
from moepatch.cuda.hopper.registers import pack_pair, permute_bytes

_HALF_BYTES = gl.constexpr(2 * BOX_BYTES.value)
_ROWS = gl.constexpr(2 * BOX.value)
_SCALES_AT = gl.constexpr(8192)
_TABLE_AT = gl.constexpr(9216)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))
"""Each thread has all of its rows' columns."""


@gluon.jit
def _part(
    stages, half, AT: gl.constexpr, dtype: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr
):
    """The matrix, or with no ROWS the vector, that starts AT bytes into a half of B: a multiple of its size.

    The halves of all stages are numbered through.
    """
    SIZE: gl.constexpr = (1 if ROWS is None else ROWS) * COLS * dtype.itemsize
    COUNT: gl.constexpr = stages.b.shape[0] * BOX_BYTES // SIZE
    parts = reinterpret(stages.b, dtype, [COUNT, COLS] if ROWS is None else [COUNT, ROWS, COLS], LAYOUT)
    return parts.index(half * (_HALF_BYTES // SIZE) + AT // SIZE)


@gluon.jit
def _load(stages, stage, half, AT: gl.constexpr, source, position):
    LAYOUT: gl.constexpr = source.layout
    target = _part(stages, 2 * stage + half, AT, source.dtype, source.block_shape[0], source.block_shape[1], LAYOUT)
    tma_load(source, position, stages.landed.index(stage), target)


@gluon.jit
def _halves_of(duty):
    """The start and the end of those that this program decodes."""
    return duty & 1, gl.minimum(duty + 1, 2)


@gluon.jit
def load_packed(stages, count, packed, piece, row, col, duty, DEPTH_LAST: gl.constexpr, APART: gl.constexpr, a, a_at):
    """As `pipeline.load_by_tma`, for a B that starts at (row, col) of the matrices, and has its halves APART.

    `packed` is the descriptors of `packed.Descriptors`, and `piece` is the row of the table.
    """
    codes, scales, table = packed
    ROW_BYTES: gl.constexpr = codes.block_shape[1]
    SIZE: gl.constexpr = _ROWS * (ROW_BYTES + 4) + (0 if table is None else 64)
    stage = pipeline.wait_empty(stages, count)
    if duty == pairs.ALONE:
        mbarrier.expect(stages.landed.index(stage), 2 * SIZE)
    else:
        mbarrier.expect(stages.landed.index(stage), SIZE)
    first, end = _halves_of(duty)
    for half in range(first, end):
        for box in gl.static_range(2):
            down = row + (half * APART + box * BOX if DEPTH_LAST else 0)
            across = (col + (0 if DEPTH_LAST else half * APART + box * BOX)) >> 6
            _load(stages, stage, half, box * BOX * ROW_BYTES, codes, (down, across * ROW_BYTES))
            _load(stages, stage, half, _SCALES_AT + box * BOX * 4, scales, (across, down))
        if table is not None:
            _load(stages, stage, half, _TABLE_AT, table, (piece, 0))
    if duty == pairs.ALONE:
        pipeline.load_a(stages, stage, 0, a, a_at)
    else:
        pipeline.load_a(stages, stage, 2, a, a_at)  # the partner's half


@gluon.jit
def _columns(matrix):
    """[128, n] -> a tuple of n columns [128, 1]."""
    if matrix.shape[1] == 1:
        columns = (gl.convert_layout(matrix, _WHOLE_ROWS, assert_trivial=True),)
    else:
        left, right = matrix.reshape(_ROWS, 2, matrix.shape[1] // 2).permute(0, 2, 1).split()
        columns = _columns(left) + _columns(right)
    return columns


@gluon.jit
def _shifted(words, BITS: gl.constexpr):
    """To the right, by a product: the unit that shifts is the one that permutes, and that is the busiest."""
    code: gl.constexpr = "mul.hi.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [words, 1 << 32 - BITS], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _look_up(lows, highs, within, which):
    """Four values, as two words. bitsandbytes puts the first of two values into the high nibble."""
    low = permute_bytes(permute_bytes(lows[0], lows[1], within), permute_bytes(lows[2], lows[3], within), which)
    high = permute_bytes(permute_bytes(highs[0], highs[1], within), permute_bytes(highs[2], highs[3], within), which)
    return permute_bytes(low, high, 0x4051), permute_bytes(low, high, 0x6273)


@gluon.jit
def _from_nibbles(words, entries, dtype: gl.constexpr):
    """[128, 8] -> [128, 8, 2, 2] pairs of values.

    A row has only 16 different values, its fp32 `entries`. Their low and their high bytes fill four registers each,
    from which a byte permutation fetches four at a time. A lookup in shared memory would hold up the tensor cores.
    """
    values, lows, highs = _columns(entries), (), ()
    for i in gl.static_range(0, 16, 4):
        first, second = pack_pair(values[i], values[i + 1], dtype), pack_pair(values[i + 2], values[i + 3], dtype)
        lows += (gl.convert_layout(permute_bytes(first, second, 0x6420), words.type.layout, assert_trivial=True),)
        highs += (gl.convert_layout(permute_bytes(first, second, 0x7531), words.type.layout, assert_trivial=True),)
    # A nibble's low three bits pick among eight entries, and its top bit picks the eight.
    code: gl.constexpr = "lop3.b32 $0, $1, 0x44444444, 0x32103210, 0xEA;"  # a & b | c
    which = gl.inline_asm_elementwise(code, "=r,r", [_shifted(words, 1)], gl.int32, is_pure=True, pack=1)
    within = words & 0x77777777
    first, second = _look_up(lows, highs, within, which)
    third, fourth = _look_up(lows, highs, _shifted(within, 16), _shifted(which, 16))
    return gl.join(gl.join(first, third), gl.join(second, fourth))


@gluon.jit
def _fp8_pair(codes, scales, dtype: gl.constexpr):
    """Two E4M3 codes in an int16 -> their scaled values in one word."""
    code: gl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, $1;"
    halves = gl.inline_asm_elementwise(code, "=r,h", [codes], gl.int32, is_pure=True, pack=1)
    low = halves.to(gl.int16).to(gl.float16, bitcast=True)
    high = (halves >> 16).to(gl.int16).to(gl.float16, bitcast=True)
    return pack_pair(low.to(gl.float32) * scales, high.to(gl.float32) * scales, dtype)


@gluon.jit
def _from_fp8(words, scales, dtype: gl.constexpr):
    """[128, 16] -> [128, 16, 2] pairs of values."""
    return gl.join(_fp8_pair(words.to(gl.int16), scales, dtype), _fp8_pair((words >> 16).to(gl.int16), scales, dtype))


@gluon.jit
def _decode_half(stages, half, BITS: gl.constexpr):
    WORDS: gl.constexpr = BOX * BITS // 32
    CODES: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=4 * WORDS, element_bitwidth=32)
    PAIRS: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32)
    layout: gl.constexpr = gl.BlockedLayout([1, WORDS], [32, 1], [4, 1], [1, 0])
    words = _part(stages, half, 0, gl.int32, _ROWS, WORDS, CODES).load(layout)
    scales = _part(stages, half, _SCALES_AT, gl.float32, None, _ROWS, _UNSWIZZLED)
    scales = scales.load(gl.SliceLayout(1, _WHOLE_ROWS))[:, None]
    if BITS == 4:
        table = _part(stages, half, _TABLE_AT, gl.float32, None, 16, _UNSWIZZLED).load(gl.SliceLayout(0, _WHOLE_ROWS))
    barrier()  # Every thread has read its codes before any is overwritten.
    if BITS == 4:
        pairs = _from_nibbles(words, scales * table[None, :], stages.b.dtype)
    else:
        pairs = _from_fp8(words, gl.convert_layout(scales, layout, assert_trivial=True), stages.b.dtype)
    _part(stages, half, 0, gl.int32, _ROWS, BOX // 2, PAIRS).store(pairs.reshape(_ROWS, BOX // 2))


@gluon.jit
def decoder(stages, queue, STEPS: gl.constexpr, PACKED_STEPS: gl.constexpr, BITS: gl.constexpr):
    """It reads the consumers' queue. The steps after the packed ones are LoRA's, whose B comes ready by TMA."""
    count, address = 0, pairs.address_of(stages.b)
    steps, word = queues.receive(queue, 0, 2)
    while steps > 0:
        duty = word >> queues.DUTY_SHIFT & 3
        first, end = _halves_of(duty)
        for step in range(STEPS):
            stage = pipeline.wait_landed(stages, count)
            if step < PACKED_STEPS:
                for half in range(2 * stage + first, 2 * stage + end):
                    _decode_half(stages, half, BITS)
                fence_async_shared()
            barrier()  # One thread arrives for the whole warpgroup.
            for_both = (duty != pairs.ALONE) & (step < PACKED_STEPS)
            own = address + (2 * stage + first) * _HALF_BYTES
            pairs.arrive_and_copy(stages.full.index(stage), own, _HALF_BYTES, for_both)
            count += 1
        steps, word = queues.receive(queue, count // STEPS, 2)
