"""Two programs that work as a pair, on two tiles with the same B. Each loads half of it, for both.

That takes a third off the traffic from L2, and the power that it saves raises the clock. The two then keep in step:
a stage is free only when the consumers of both have released it.

Programs 2n and 2n + 1 always form a cluster. `paired`, 1 or 0 at run time, says whether they work together or alone.
The assembly here has placeholders, which `cuda.clusters` fills in.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moepatch.cuda.device import Gpu
from moepatch.cuda.experts.blocks import place_of
from moepatch.cuda.hopper.aliases import reinterpret, tma_load
from moepatch.cuda.hopper.barriers import ring_position
from moepatch.cuda.hopper.queues import ONE_WARP, claim
from moepatch.cuda.hopper.registers import opaque_i32

ALONE = gl.constexpr(2)
"""A program's `duty` is the half of B that it loads for both, 0 or 1; or this, if the two need different ones."""
LETTERS = gl.constexpr(8)
"""The first of a pair claims at most six tiles more than the second has heard of, since the stages hold it back."""
_LEAST_ROWS = 512
"""For each expert, on average. With fewer, many tiles are half empty, and would wait for a full partner."""
_LEAST_DECODED_ROWS = 160
"""The decoder sets the pace, so any tiles that can share its work gain."""


class Team(NamedTuple):
    """What a scheduler needs to claim tiles."""

    paired: Any
    mailbox: Any
    """int64 [2 * LETTERS, 1]: a ring of barriers, and then the tile that each announces."""


def are_paired(rows_per_expert: float, decoded: bool = False) -> int:
    return int(rows_per_expert >= (_LEAST_DECODED_ROWS if decoded else _LEAST_ROWS))


def grid_for(gpu: Gpu, tiles: int) -> tuple[int]:
    return (min(gpu.processors, tiles + 1) // 2 * 2,)


@gluon.jit
def _run(CODE: gl.constexpr):
    gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _arrive(barrier, pred):
    """The arrival that the next assembly names. Triton 3.9 would drop it if it could see that `pred` is false."""
    mbarrier.arrive(barrier, pred=opaque_i32(gl.to_tensor(pred).to(gl.int32)) != 0)


@gluon.jit
def meet():
    """Wait for every thread of both programs. Between two calls, each may use the other's barriers."""
    _run("barrier.cluster.arrive; barrier.cluster.wait;")


@gluon.jit
def new_mailbox():
    mailbox = gl.allocate_shared_memory(gl.int64, [2 * LETTERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(LETTERS):
        mbarrier.init(mailbox.index(i), count=1)
    return mailbox


@gluon.jit
def arrive_twice(barrier, paired, pred):
    """Here, and at the partner's copy of this barrier. A program that works alone is its own partner."""
    code: gl.constexpr = """{
        .reg .b32 theirs;
        mov.u32 theirs, %cluster_ctarank;
        xor.b32 theirs, theirs, $1;
        mapa.shared::cluster.u32 theirs, LAST_BARRIER, theirs;
        @LAST_GUARD mbarrier.arrive.shared::cluster.b64 _, [theirs];
    }"""
    _arrive(barrier, pred)
    gl.inline_asm_elementwise(code, "=r,r", [paired], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_for_both(source, at, barrier, target, pred):
    """A TMA load that lands in both programs, and counts at the barrier of each."""
    _run("MULTICAST_BEGIN;")
    tma_load(source, at, barrier, target, pred)
    _run("MULTICAST_END;")


@gluon.jit
def address_of(memory):
    """That of an array in shared memory, which is named as a barrier in an arrival that never happens."""
    barriers = reinterpret(memory, gl.int64, [memory.numel * memory.dtype.itemsize // 8, 1], mbarrier.MBarrierLayout())
    _arrive(barriers.index(0), False)
    return gl.inline_asm_elementwise("mov.u32 $0, LAST_BARRIER;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def arrive_and_copy(barrier, address, SIZE: gl.constexpr, pred):
    """If `pred`, these bytes of shared memory go to the same place in the partner, and count at its barrier."""
    code: gl.constexpr = """{
        .reg .b32 rank, target, theirs;
        .reg .pred copies;
        mov.u32 rank, %cluster_ctarank;
        xor.b32 rank, rank, 1;
        mapa.shared::cluster.u32 target, $1, rank;
        mapa.shared::cluster.u32 theirs, LAST_BARRIER, rank;
        setp.ne.and.u32 copies, $3, 0, LAST_GUARD;
        @copies cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [target], [$1], $2, [theirs];
    }"""
    mbarrier.arrive(barrier)
    gl.inline_asm_elementwise(code, "=r,r,r,r", [address, SIZE, pred.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def own_and_partners(team, claimed, count):
    """The two tiles of a claim, among `count`; and whether this program has one. If not, it takes its partner's."""
    own = (claimed << team.paired) + (gl.program_id(0) & team.paired)
    return gl.minimum(own, count - 1), gl.minimum(own ^ team.paired, count - 1), own < count


@gluon.jit
def place_in_expert(tile, full_rows, ACROSS: gl.constexpr, GROUP: gl.constexpr):
    """How far down and across an expert's tile lies, if so many of its rows of tiles have work in both halves.

    Tiles 2n and 2n + 1 lie below each other, and so share B, in groups of GROUP such pairs as in `place_of`. The rows
    that are left over pair up sideways, so that a half-empty tile does not wait for a full one. With three full rows:

        0  2  4  6
        1  3  5  7
        8  9  10 11
        12 13 14 15
    """
    sharing = (full_rows >> 1) * ACROSS
    down, across = place_of(tile >> 1, 0, sharing, ACROSS, GROUP)
    shares = tile >> 1 < sharing
    return gl.where(shares, 2 * down + (tile & 1), tile // ACROSS), gl.where(shares, across, tile % ACROSS)


@gluon.jit
def duty_of(team, same_b):
    return gl.where(same_b & (team.paired == 1), gl.program_id(0) & 1, ALONE)


@gluon.jit
def next_claim(team, counter, claims, count):
    """A claim is a tile, or for a pair two; `claims` or more means that none is left.

    The first of a pair claims for both, and has done so `count` times. Not even the first claim is fixed: a program
    that had to wait for an SM would then hold up the kernel's end.
    """
    code: gl.constexpr = """{
        .reg .b32 theirs;
        mapa.shared::cluster.u32 theirs, LAST_BARRIER, 1;
        @LAST_GUARD st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [theirs + 64], $1, [theirs];
    }"""
    entry, parity = ring_position(count, LETTERS)
    barrier = team.mailbox.index(entry)
    if gl.program_id(0) & team.paired == 0:
        claimed = claim(counter, claims + (gl.num_programs(0) >> team.paired))
        _arrive(barrier, team.paired == 1)  # Nothing waits for it in this program.
        gl.inline_asm_elementwise(code, "=r,l", [claimed.to(gl.int64)], gl.int32, is_pure=False, pack=1)
    else:
        mbarrier.expect(barrier, 8)
        mbarrier.wait(barrier, parity)
        claimed = gl.max(team.mailbox.index(LETTERS + entry).load(ONE_WARP).to(gl.int32), 0)
    return claimed
