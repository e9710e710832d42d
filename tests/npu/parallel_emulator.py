"""torch_npu's fused all-to-all and matmul operators on CPU ranks, in the manner of `emulator`. gloo stands in for HCCL.

Importing this installs all the kernels for good, and has the backend take the CPU for an Atlas A3. Only ranks do so.
"""

import importlib

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch.utils.checkpoint import DefaultDeviceType

from moepatch.npu import limits, mc2
from tests.npu import emulator

importlib.import_module("tests.parallel.harness")
CALLS = []
SCALE = 16
"""A byte here stands for so many, or eight ranks would take minutes to reach the least size."""


def check(x, weight, hcom, ranks, sent, received):
    emulator.require_dense(x, weight)
    group = dist.distributed_c10d._resolve_process_group(hcom)
    assert x.dtype in (torch.float16, torch.bfloat16) and (x.ndim, weight.ndim) == (2, 3)
    assert ranks == group.size() and ranks in (8, 16, 32, 64, 128), "past the documented sizes"
    assert len(weight) <= 32 and len(weight) * ranks <= 256 and max(weight.shape) < 65536, "past the documented sizes"
    assert len(sent) == len(received) == len(weight) * ranks and sum(sent) == len(x)
    assert min(*sent, *received) > 0, "nothing is documented for an empty group"
    theirs = torch.empty(len(sent), dtype=torch.int64)
    dist.all_to_all_single(theirs, torch.tensor(sent), group=group)
    assert theirs.tolist() == list(received), "the ranks disagree on the counts"
    return group


def exchange(rows, sent, received, group):
    """The counts go by rank and then by local expert."""
    out = rows.new_empty(sum(received), rows.shape[1])
    sizes = [torch.tensor(counts).view(group.size(), -1).sum(1).tolist() for counts in (received, sent)]
    for count in (*sizes[0], *sizes[1]):
        assert 2 * 2**20 <= count * rows[0].nbytes * SCALE <= 100 * 2**20, "a peer gets too little or too much"
    dist.all_to_all_single(out, rows, *sizes, group=group)
    return out


def by_expert(counts, experts):
    """For rows that go by rank and then by expert: their order when they go by expert, and each expert's count."""
    expert_of_row = (torch.arange(len(counts)) % experts).repeat_interleave(torch.tensor(counts))
    return expert_of_row.argsort(stable=True), expert_of_row.bincount().tolist()


def multiply(rows, sizes, weight, transposed):
    pairs = zip(rows.float().split(sizes), (weight.mT if transposed else weight).float(), strict=True)
    return torch.cat([part @ matrix for part, matrix in pairs]).to(rows.dtype)


@emulator.kernel
def npu_alltoallv_gmm(x, weight, hcom, ranks, sent, received, *, trans_gmm_weight=False, permute_out_flag=False):
    CALLS.append("npu_alltoallv_gmm")
    order, sizes = by_expert(received, len(weight))
    grouped = exchange(x, sent, received, check(x, weight, hcom, ranks, sent, received))[order]
    return multiply(grouped, sizes, weight, trans_gmm_weight), None, grouped if permute_out_flag else None


@emulator.kernel
def npu_gmm_alltoallv(x, weight, hcom, ranks, sent, received, *, trans_gmm_weight=False):
    CALLS.append("npu_gmm_alltoallv")
    group, (order, sizes) = check(x, weight, hcom, ranks, sent, received), by_expert(sent, len(weight))
    return exchange(multiply(x, sizes, weight, trans_gmm_weight)[order.argsort()], sent, received, group), None


DefaultDeviceType.set_device_type("cpu")
_library = emulator.install()
_device_problem = limits.device_problem.__wrapped__
limits.device_problem = lambda kind, index: _device_problem(kind.replace("cpu", "npu"), index)
torch.npu.get_device_name = lambda device=None: "Ascend910_9392"
mc2.PEER_BYTES = range(mc2.PEER_BYTES[0] // SCALE, mc2.PEER_BYTES[-1] // SCALE + 1)
mc2.communicator = lambda group: group.group_name
