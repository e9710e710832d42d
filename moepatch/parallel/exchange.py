"""Move rows between tokens and ranks. Every move is linear, and its backward is the opposite move.

Nothing here adds with atomics: a token gathers its own rows and sums them in a fixed order, so results repeat bitwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from moepatch.ops.backward import incoming
from moepatch.ops.dispatch import FLOATS, _unreadable, is_pending

Move = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """The moves are kept on the node, and no tensor is saved: a recompute can then stop before the last exchange."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, move: Move, adjoint: Move) -> Tensor:
        ctx.moves = adjoint, move
        return move(ready(tensor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(incoming(grad), *ctx.moves), None, None


def linear(tensor: Tensor, move: Move, adjoint: Move) -> Tensor:
    return _Linear.apply(tensor, move, adjoint)


def ready(tensor: Tensor) -> Tensor:
    """For the result of someone else's functional collective."""
    return tensor.trigger_wait() if is_pending(tensor) else tensor  # type: ignore[attr-defined]


def start_all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """The functional collective, without the tensor subclass that defers its wait and that kernels cannot read.

    It has no gradient. torch's own is written in Python, and takes half of a call's time even where none is wanted.
    """
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops._c10d_functional.all_to_all_single.default(rows, received, sent, group.group_name)


def wait_for(rows: Tensor) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops._c10d_functional.wait_tensor.default(rows)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    return wait_for(start_all_to_all(rows.contiguous(), sent, received, group))


def swap_counts(counts: Tensor, group: ProcessGroup) -> Tensor:
    """counts [ranks, ...] for each rank -> [2, ranks, ...]: the same, and what each rank has for this one."""
    ones = [1] * len(counts)
    return torch.stack([counts, all_to_all(counts, ones, ones, group)])


def gradients_wanted(*tensors: Tensor) -> int:
    """A bit for each, to send along with the counts."""
    return sum(tensor.requires_grad << bit for bit, tensor in enumerate(tensors)) if torch.is_grad_enabled() else 0


def as_others_want(wanted: Sequence[int], *tensors: Tensor) -> list[Tensor]:
    """Given each rank's `gradients_wanted`. If any rank wants a gradient, all must take part in its exchange."""
    return [
        tensor.detach().clone().requires_grad_()
        if not tensor.requires_grad and any(bits >> bit & 1 for bits in wanted)
        else tensor
        for bit, tensor in enumerate(tensors)
    ]


def read_later(counts: Tensor) -> Callable[[], list[Any]]:
    """`counts.tolist`, which on a GPU does not wait for the work that is queued between this call and its own."""
    if counts.device.type != "cuda":
        return counts.tolist
    on_host = counts.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(counts.device).record_event()

    def read() -> list[Any]:
        copied.synchronize()
        return on_host.tolist()

    return read


class Link(NamedTuple):
    """An all-to-all whose sizes are known on the host."""

    group: ProcessGroup
    sent: list[int]
    received: list[int]

    def there(self, rows: Tensor) -> Tensor:
        return linear(rows, self._there, self._back)

    def back(self, rows: Tensor) -> Tensor:
        return linear(rows, self._back, self._there)

    def _there(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.sent, self.received, self.group)

    def _back(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self.received, self.sent, self.group)


class RowMap(NamedTuple):
    """Which token each row copies. With token 0 in rows 0 and 2, token 1 in none and token 2 in row 1:

    token_of_row   [0, 2, 0]
    rows_of_token  [[0, 2], [-1, -1], [1, -1]]
    """

    token_of_row: Tensor
    rows_of_token: Tensor
    """int32, contiguous."""
    triton: bool = False
    """Copy and sum with kernels that read each token or row once."""

    def spread(self, tokens: Tensor) -> Tensor:
        """[T, D] -> [rows, D]"""
        return linear(tokens, self.copied, self.summed)

    def collect(self, rows: Tensor) -> Tensor:
        """[rows, D] -> [T, D], summed in fp32."""
        return linear(rows, self.summed, self.copied)

    def copied(self, tokens: Tensor) -> Tensor:
        """`spread`, for use inside an autograd function."""
        if self.triton and _unreadable([tokens]) is None and len(self.token_of_row):
            from moepatch.cuda.destinations import spread_tokens

            return spread_tokens(tokens.contiguous(), self.rows_of_token, len(self.token_of_row))
        return tokens.index_select(0, self.token_of_row)

    def summed(self, rows: Tensor) -> Tensor:
        """`collect`, for use inside an autograd function."""
        if self.triton and rows.dtype in FLOATS and len(rows):
            from moepatch.cuda.destinations import sum_rows

            return sum_rows(rows.contiguous(), self.rows_of_token)
        padded, columns = F.pad(rows, (0, 0, 1, 0)), (self.rows_of_token + 1).T.contiguous()
        total = padded.index_select(0, columns[0]).to(torch.promote_types(rows.dtype, torch.float32))
        for column in columns[1:]:
            total += padded.index_select(0, column)
        return total.to(rows.dtype)


def number(chosen: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Count off the true entries of `chosen`, of which there are at most `most`, without a host sync.

    Returns each entry's number as int32, or -1; and each number's flat index, followed by zeros up to `most`.
    """
    flat = chosen.flatten()
    from_one = flat.cumsum(0) * flat
    index = from_one.new_zeros(most + 1).scatter_(0, from_one, torch.arange(len(flat), device=flat.device))
    return (from_one - 1).int().view(chosen.shape), index[1:]
