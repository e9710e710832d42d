"""The part of Gluon that moepatch uses, in PyTorch. See `gluon_emulator` for what it can show."""

import functools
import math
import threading
from types import SimpleNamespace

import torch

thread = threading.local()
_changed = threading.Condition()
_PATIENCE = 60


class Value(torch.Tensor):
    """A tensor in registers. It has no layout, and never changes in place."""

    __iadd__, __imul__, __isub__, __iand__ = (getattr(torch.Tensor, f"__{n}__") for n in ("add", "mul", "sub", "and"))
    type = SimpleNamespace(layout=None)

    def to(self, dtype, bitcast=False):
        dtype = {torch.uint32: torch.int32, torch.uint16: torch.int16}.get(dtype, dtype)
        return self.view(dtype) if bitcast else super().to(dtype)

    def split(self):
        return self[..., 0], self[..., 1]


def value(data, dtype=None):
    if isinstance(data, int) and dtype is None:
        dtype = torch.int32
    return torch.as_tensor(data, dtype=dtype).as_subclass(Value)


class Pointer:
    def __init__(self, tensor, offsets=0):
        self.flat, self.offsets = tensor.detach().view(-1), value(offsets).long()
        self.dtype = SimpleNamespace(element_ty=tensor.dtype)

    def __add__(self, offsets):
        return Pointer(self.flat, self.offsets + offsets)

    def __getitem__(self, axes):
        return Pointer(self.flat, self.offsets[axes])

    def checked(self, mask):
        offsets, mask = torch.broadcast_tensors(self.offsets, value(mask, torch.bool))
        assert ((offsets >= 0) & (offsets < len(self.flat)) | ~mask).all(), "an access outside its tensor"
        return offsets * mask, mask


def _load(pointer, mask=True, other=0):
    offsets, mask = pointer.checked(mask)
    return torch.where(mask, pointer.flat[offsets], other)


def _store(pointer, values, mask=True):
    offsets, mask = pointer.checked(mask)
    pointer.flat[offsets[mask]] = values[mask]


class Shared:
    """`places` holds each element's index in `memory`. A swizzled matrix is stored as strips of the swizzle's width."""

    def __init__(self, memory, places):
        self.memory, self.places, self.dtype, self.shape = memory, places, memory.dtype, places.shape

    numel = property(lambda self: self.places.numel())

    def index(self, i):
        assert 0 <= i < len(self.places)
        return Shared(self.memory, self.places[int(i)])

    def slice(self, start, length, axis):
        return Shared(self.memory, self.places.narrow(axis, start, length))

    def permute(self, axes):
        return Shared(self.memory, self.places.permute(axes))

    def load(self, layout=None):
        return value(self.memory[self.places])

    def store(self, values):
        assert (values.dtype, values.shape) == (self.dtype, self.shape)
        self.memory[self.places] = values


@functools.cache
def _places(shape, strip):
    places = torch.arange(math.prod(shape))
    return places.view(shape[0], -1, shape[1], strip).transpose(1, 2).reshape(shape) if strip else places.view(shape)


def _view(memory, dtype, shape, layout):
    strip = getattr(layout, "swizzle_byte_width", 0) // dtype.itemsize
    return Shared(memory.view(dtype), _places(tuple(shape), strip))


class Barrier:
    def init(self, count):
        self.count, self.missing, self.bytes, self.parity = count, count, 0, 0

    def arrive(self, count=1, pred=True, size=0):
        with _changed:
            self.missing, self.bytes = self.missing - count * bool(pred), self.bytes + size
            assert self.missing >= 0
            if self.missing == self.bytes == 0:
                self.missing, self.parity = self.count, self.parity ^ 1
                _changed.notify_all()

    def wait(self, parity):
        errors, parity = thread.errors, int(parity)
        with _changed:
            assert _changed.wait_for(lambda: self.parity != parity or errors, _PATIENCE) and not errors, "a deadlock"


class Barriers:
    """One of them may hold a number instead."""

    def __init__(self, count):
        self.shape, self.all = [count, 1], [Barrier() for _ in range(count)]

    def index(self, i):
        return self.all[int(i)]


def _allocate(dtype, shape, layout):
    allocations = thread.allocations[thread.program[0] & 1]
    if layout is Barrier:
        barriers = Barriers(shape[0])
        allocations += barriers.all
        return barriers
    allocations.append(torch.full([math.prod(shape) * dtype.itemsize], 255, dtype=torch.uint8))  # NaN, or -1
    return _view(allocations[-1], dtype, shape, layout)


def _partners(own, further=0):
    """The other program's copy of a barrier or of a block of memory; or the barrier so many places after that."""
    assert thread.meetings == 1, "the partner may not be running"
    rank, place_of = thread.program[0] & 1, lambda one: one.data_ptr() if torch.is_tensor(one) else id(one)
    return thread.allocations[rank ^ 1][list(map(place_of, thread.allocations[rank])).index(place_of(own)) + further]


def _meet():
    thread.meeting.arrive()
    thread.meeting.wait(thread.meetings & 1)
    thread.meetings += 1


def _arrive(barrier, count=1, pred=True):
    thread.last_arrive = barrier, pred
    if pred:
        barrier.arrive(count)


def _arrive_again(paired):
    barrier, pred = thread.last_arrive
    (_partners(barrier) if paired else barrier).arrive(pred=pred)


def _address():
    """Each thread takes that of one block of memory at most, so it can count from there."""
    thread.addressed = thread.last_arrive[0].memory.view(torch.uint8)
    return value(0)


def _copy(address, size, pred):
    if pred:
        _partners(thread.addressed)[address : address + size] = thread.addressed[address : address + size]
        _partners(thread.last_arrive[0]).arrive(0, size=-size)


def _post(number):
    barrier, pred = thread.last_arrive
    if pred:
        _partners(barrier, 8).load = lambda layout: value(number)[None]
        _partners(barrier).arrive(0, size=-8)


class Descriptor:
    def __init__(self, described):
        self.matrix = described.base.detach().as_strided(described.shape, described.strides)
        self.dtype, self.block_shape, self.layout = self.matrix.dtype, described.block_shape, described.layout

    def overlap(self, at, block):
        """The part of the matrix that a block covers, and the same part of the block."""
        assert list(block.shape) == self.block_shape and at[1] * self.dtype.itemsize % 16 == 0
        for axis, start in enumerate(map(int, at)):
            block = block.narrow(
                axis, min(max(-start, 0), block.shape[axis]), max(block.shape[axis] + min(start, 0), 0)
            )
        inside = self.matrix[max(at[0], 0) :, max(at[1], 0) :][: block.shape[0], : block.shape[1]]
        return inside, block[: inside.shape[0], : inside.shape[1]]


def _tma_load(source, at, barrier, target, pred=True):
    if not pred:
        return
    block = torch.zeros(source.block_shape, dtype=source.dtype)
    inside, part = source.overlap(at, block)
    part.copy_(inside)
    target.store(block)
    barrier.arrive(0, size=-block.nbytes)
    if thread.multicast:
        Shared(_partners(target.memory).view(target.dtype), target.places).store(block)
        _partners(barrier).arrive(0, size=-block.nbytes)


def _store_wait(pending):
    """A TMA store reads its buffer as late as it may, so one that is overwritten too early gives a wrong result."""
    while len(thread.stores) > pending:
        target, at, buffer = thread.stores.pop(0)
        inside, part = target.overlap(at, buffer.load())
        inside.copy_(part)


def _mma(a, b, acc, use_acc, is_async):
    product = a.load().float() @ b.load().float()
    return acc + product if use_acc else product


def _claim(counter, last, lanes):
    with _changed:  # the instruction is atomic
        claimed = _load(counter)
        _store(counter, value(0) if claimed >= last else claimed + 1)
    return claimed[None]


def _permute(low, high, selector):
    both = (low.long() & 0xFFFFFFFF) | high.long() << 32
    return sum((both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4)).int()


def _pair(low, high, dtype):
    return torch.stack([low.to(dtype), high.to(dtype)], -1).view(torch.int32)[..., 0]


_ASSEMBLY = {
    "mov.u32 $0, LAST_BARRIER": _address,
    "cp.async.bulk": _copy,
    "MULTICAST_BEGIN": lambda: setattr(thread, "multicast", True),
    "MULTICAST_END": lambda: setattr(thread, "multicast", False),
    "barrier.cluster": _meet,
    "cluster_ctarank": _arrive_again,
    "st.async": _post,
    "atom.relaxed": _claim,
    "cvt.rn.bf16x2.f32": functools.partial(_pair, dtype=torch.bfloat16),
    "cvt.rn.f16x2.f32": functools.partial(_pair, dtype=torch.float16),
    "e4m3x2": lambda codes: codes[..., None].view(torch.float8_e4m3fn).half().view(torch.int32)[..., 0],
    "ex2.approx": lambda x: 1 / (1 + x.exp2()),
    "lop3": lambda x: x & 0x44444444 | 0x32103210,
    "mov.b32": value,
    "mul.hi": lambda x, factor: ((x.long() & 0xFFFFFFFF) * factor >> 32).int(),
    "prmt": _permute,
}


def _assemble(code, constraints, operands, *args, **kwargs):
    return next(function for word, function in _ASSEMBLY.items() if word in code)(*operands)


def _run_together(jobs, errors):
    """Each job is a function, and what its thread knows of itself."""

    def run(function, facts):
        vars(thread).update(facts, errors=errors, stores=[], multicast=False)
        try:
            function()
            assert not thread.stores
        except BaseException as error:
            with _changed:
                errors.append(error)
                _changed.notify_all()

    workers = [threading.Thread(target=run, args=job) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if errors:
        raise errors[0]


def run_cluster(kernel, first, programs):
    """`allocations` has a list for each of the two programs."""
    shared = {"allocations": ([], []), "meeting": Barrier()}
    _run_together([(kernel, {"program": (first + rank, programs), **shared}) for rank in range(2)], [])


def _run_roles(roles, worker_num_warps, worker_num_regs):
    with _changed:
        if not hasattr(thread.meeting, "count"):
            thread.meeting.init(2 * len(roles))
    jobs = [
        (functools.partial(role, *args), {**vars(thread), "warps": warps, "meetings": 0})
        for (role, args), warps in zip(roles, [4, *worker_num_warps], strict=True)
    ]
    _run_together(jobs, thread.errors)


def _nothing(*args, **kwargs):
    pass


_DTYPES = ("int16", "int32", "int64", "uint16", "uint32", "float16", "bfloat16", "float32")
_LANGUAGE = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*_DTYPES, "abs", "erf", "exp", "zeros_like")},
    **dict.fromkeys(("assume", "static_assert", "BlockedLayout", "SliceLayout"), _nothing),
    NVMMASharedLayout=SimpleNamespace,
    allocate_shared_memory=_allocate,
    arange=lambda start, end, layout: value(torch.arange(start, end, dtype=torch.int32)),
    convert_layout=lambda values, layout, assert_trivial=False: values,
    fma=lambda a, b, c: a * b + c,
    full=lambda shape, number, dtype, layout: value(number, dtype).expand(shape),
    inline_asm_elementwise=_assemble,
    join=lambda first, second: torch.stack([first, second], -1),
    load=_load,
    max=lambda values, axis: value(values.max(), torch.int32),
    maximum=max,
    minimum=min,
    num_programs=lambda axis: thread.program[1],
    num_warps=lambda: thread.warps,
    program_id=lambda axis: thread.program[0],
    static_range=range,
    store=_store,
    sum=torch.sum,
    to_tensor=value,
    warp_specialize=_run_roles,
    where=lambda condition, first, second: torch.where(value(condition, torch.bool), first, second),
    zeros=lambda shape, dtype, layout: value(torch.zeros(shape, dtype=dtype)),
)
GLOBALS = {
    "gl": _LANGUAGE,
    "tl": _LANGUAGE,
    "async_copy": SimpleNamespace(mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(32 * thread.warps)),
    "async_load": lambda target, pointers, mask=True: target.store(_load(pointers, mask)),
    "barrier": _nothing,
    "fence_async_shared": _nothing,
    "mbarrier": SimpleNamespace(
        MBarrierLayout=lambda: Barrier,
        init=Barrier.init,
        arrive=_arrive,
        expect=lambda barrier, size: barrier.arrive(size=size),
        wait=Barrier.wait,
        invalidate=_nothing,
    ),
    "reinterpret": lambda shared, *args: _view(shared.memory, *args),
    "tma": SimpleNamespace(store_wait=_store_wait),
    "tma_load": _tma_load,
    "tma_store": lambda *args: thread.stores.append(args),
    "warpgroup_mma": _mma,
    "warpgroup_mma_wait": lambda pending, accumulators: accumulators[0],
}
"""By the names under which the kernels' modules import them."""
