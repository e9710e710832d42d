"""Experts on Ascend's fused all-to-all and grouped matmul operators. Experimental: it has not run on hardware.

The operators have no derivatives, but each is the other's adjoint, and `npu_grouped_matmul` gives the weights'.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moepatch.errors import KernelError
from moepatch.npu import limits
from moepatch.npu.experts import activation
from moepatch.npu.products import _BY_DEPTH, _multiply, bias_by_row
from moepatch.ops import Experts

DEGREES = (8, 16, 32, 64, 128)
MAX_LOCAL_EXPERTS = 32
MAX_EXPERTS = 256
CHOICES = range(2, 9)
PEER_BYTES = range(2 * 2**20, 100 * 2**20 + 1)
"""What a rank may send to each rank, itself included. Outside that, the operator fails on those two ranks alone."""
_ATLAS_A3 = re.compile(r"Ascend910_93\w*")


def layout_problem(device: str, ranks: int, experts: int, longest_side: int) -> str | None:
    """What rules the operators out for every call."""
    if reason := limits.device_problem(device, None):
        return reason
    if not _ATLAS_A3.fullmatch(chip := torch.get_device_module("npu").get_device_name()):
        return f"the operators need an Atlas A3, and this is an {chip}"
    if ranks not in DEGREES:
        return f"the operators take {', '.join(map(str, DEGREES))} ranks, not {ranks}"
    if experts < ranks:
        return "the operators cannot split an expert's width"
    if experts > min(MAX_EXPERTS, MAX_LOCAL_EXPERTS * ranks):
        return f"the operators take at most {MAX_EXPERTS} experts, and {MAX_LOCAL_EXPERTS} on a rank"
    if longest_side > limits.MAX_MATRIX_SIDE:
        return f"an expert's matrix has a side longer than {limits.MAX_MATRIX_SIDE}"
    return None


def call_problem(x: Tensor, choices: int, layer: Experts) -> str | None:
    """What rules them out for one call, and is the same on every rank."""
    if x.dtype not in (torch.bfloat16, torch.float16):
        return f"mc2 takes bfloat16 or float16, not {x.dtype}"
    if reason := limits.why_own_code(layer):
        return reason
    dtype = layer.down.storage.tensors[0].dtype
    if dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
        return f"the input is {x.dtype} and the weights are {dtype}, without autocast"
    return None if choices in CHOICES else f"mc2 takes {CHOICES[0]} to {CHOICES[-1]} experts per token"


class Traffic(NamedTuple):
    """The rows of one call. No count is zero."""

    group: dist.ProcessGroup
    sent: list[int]
    """For each of the layer's experts."""
    received: list[int]
    """By rank, and then by local expert."""
    sent_ends: Tensor
    """int64 [E], on the device: where the rows for each expert end."""
    received_ends: Tensor
    """int64 [local experts], once the rows are grouped by expert."""

    def send_and_multiply(self, rows: Tensor, weight: Tensor, flip: bool, keep: bool) -> tuple[Tensor, Tensor | None]:
        """The product and, if `keep`, its left operand. `flip` says that the weight is [experts, out, in]."""
        product, _, grouped = torch.ops.npu.npu_alltoallv_gmm(
            rows.contiguous(), weight.to(rows.dtype).contiguous(), communicator(self.group), self.group.size(),
            self.sent, self.received, trans_gmm_weight=flip, permute_out_flag=keep,
        )  # fmt: skip
        return product, grouped if keep else None

    def multiply_and_return(self, rows: Tensor, weight: Tensor, flip: bool) -> Tensor:
        return torch.ops.npu.npu_gmm_alltoallv(
            rows.contiguous(), weight.to(rows.dtype).contiguous(), communicator(self.group), self.group.size(),
            self.received, self.sent, trans_gmm_weight=flip,
        )[0]  # fmt: skip


def communicator(group: dist.ProcessGroup) -> str:
    backend: Any = group._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(dist.get_rank())


def experts(rows: Tensor, layer: Experts, traffic: Traffic) -> Tensor:
    """This rank's rows [M, H], sorted by expert -> each one's output, [M, H].

    The down bias is added after the way back, so `layer` holds that of all E experts, and the rest of the local ones.
    """
    up, down = layer.up, layer.down
    z = _add_bias(_Up.apply(rows, up.storage.stacked(), up.storage.transposed, traffic), up.bias, traffic.received_ends)
    out = _Down.apply(activation(z, layer), down.storage.stacked(), down.storage.transposed, traffic)
    return _add_bias(out, down.bias, traffic.sent_ends)


def _add_bias(rows: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    return rows if bias is None else rows + bias_by_row(bias, ends, rows).to(rows.dtype)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, transposed: bool, traffic: Traffic) -> Tensor:
        z, grouped = traffic.send_and_multiply(rows, weight, not transposed, ctx.needs_input_grad[1])
        ctx.save_for_backward(grouped, weight)
        ctx.transposed, ctx.traffic = transposed, traffic
        return z

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        (grouped, weight), dz = ctx.saved_tensors, dz.contiguous()
        d_rows = ctx.traffic.multiply_and_return(dz, weight, ctx.transposed) if ctx.needs_input_grad[0] else None
        return d_rows, _weight_grad(ctx, grouped, dz) if ctx.needs_input_grad[1] else None, None, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, transposed: bool, traffic: Traffic) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed, ctx.traffic = transposed, traffic
        return traffic.multiply_and_return(rows, weight, not transposed)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        rows, weight = ctx.saved_tensors
        d_rows, grouped = ctx.traffic.send_and_multiply(d_out, weight, ctx.transposed, ctx.needs_input_grad[1])
        return d_rows, _weight_grad(ctx, rows, grouped) if ctx.needs_input_grad[1] else None, None, None


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise KernelError("the mc2 dispatcher has no second derivative, which create_graph=True asks for. Use `fused`.")


def _weight_grad(ctx: Any, inputs: Tensor, d_out: Tensor) -> Tensor:
    left, right = (inputs, d_out) if ctx.transposed else (d_out, inputs)
    return _multiply(left.mT, right, ctx.traffic.received_ends, _BY_DEPTH)
