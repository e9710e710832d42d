"""An all-to-all in two autograd nodes, its start and its end, so that other work can run while the rows travel.

Autograd runs a device's nodes in the reverse of the order in which they were made. So the opposite exchange starts in
the backward of the end, and is waited for in the backward of the start: it overlaps the backward of the same work.

Rows under way are never handed to autograd, which might read them. An empty tensor joins the two nodes instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moepatch.errors import KernelError
from moepatch.ops.backward import incoming
from moepatch.ops.dispatch import _unreadable
from moepatch.parallel.destinations import SplitLabels
from moepatch.parallel.exchange import Link, RowMap, ready, start_all_to_all, wait_for


class Route(NamedTuple):
    """Outward, each token's copies go to their ranks. Otherwise rows come back, and each token sums its own."""

    link: Link
    row_map: RowMap


class _Flight:
    """One tensor's rows under way, outside autograd."""

    def __init__(self, rows: Tensor, route: Route, *, outward: bool) -> None:
        (group, sent, received), self._row_map = route
        if not outward:
            rows, sent, received = rows.contiguous(), received, sent
        self._outward = outward
        self._buffers: tuple[Tensor, Tensor] | None = rows, start_all_to_all(rows, sent, received, group)
        """Sent and received. Neither is freed, read or written until the wait."""

    def land(self) -> Tensor | None:
        buffers, self._buffers = self._buffers, None
        return None if buffers is None else wait_for(buffers[1])

    def result(self) -> Tensor:
        rows = self.land()
        assert rows is not None
        return rows if self._outward else self._row_map.summed(rows)


def _send_gradient(grad: Tensor, route: Route, *, outward: bool) -> Callable[[], Tensor]:
    """Starts the exchange, and gives the function that ends it. Only `create_graph=True` pays for autograd nodes."""
    (link, row_map), grad = route, incoming(grad)
    if not torch.is_grad_enabled():
        return _Flight(row_map.copied(grad) if outward else grad, route, outward=outward).result
    moved = link.there(row_map.spread(grad)) if outward else row_map.collect(link.back(grad))
    return lambda: moved


class _State:
    """What the two nodes share. It does not hold them, which would make a cycle."""

    route: Route

    def __init__(self) -> None:
        self.flights: list[_Flight] = []
        self.gradients: list[Callable[[], Tensor] | None] = []
        """For each input of the start, the end of its gradient's exchange."""
        self.sent_early: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        """By backward pass: the rows' gradient if it has left already, and the end of that exchange."""


class _Transfer:
    _state: _State

    def land(self) -> None:
        """Every collective must be waited for, and a checkpoint ends its recomputation by raising."""
        for flight in self._state.flights:
            flight.land()


class Tokens(_Transfer):
    """x and its labels, on their way to the experts. The first node needs no sizes, so it is made before the sync."""

    def __init__(self, x: Tensor, scores: Tensor) -> None:
        self._state = _State()
        self._ticket = _Start.apply(self._state, x, scores)
        self._x = ready(x).detach()
        self._wanted = x.requires_grad, scores.requires_grad
        self._copies: Tensor | None = None

    def copy_now(self, rows_of_token: Tensor) -> None:
        """With a Triton kernel, which needs no sizes. It takes room for the most rows that there can be."""
        from moepatch.cuda.destinations import spread_tokens

        if _unreadable([self._x]) is None:
            self._copies = spread_tokens(self._x.contiguous(), rows_of_token, rows_of_token.numel())

    def start(self, route: Route, labels: Tensor) -> None:
        """`labels` has one for each row."""
        self._state.route, copies, self._copies = route, self._copies, None
        for rows in (route.row_map.copied(self._x) if copies is None else copies[: labels.shape[0]], labels):
            self._state.flights.append(_Flight(rows, route, outward=True))

    def result(self, split: SplitLabels, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, their scores, and their ids counted from the expert `first`. Call it once."""
        return _arrive(self._ticket, self._state, self._wanted, split, first)

    def sender_of_gradient(self, rows: Tensor) -> Callable[[Tensor], None] | None:
        """For the only node that reads `rows`: its backward may start the gradient's return before it has ended."""
        return None if rows.grad_fn is None else functools.partial(_send_early, self._state, rows.grad_fn)


class Results(_Transfer):
    """The experts' rows, on their way back. They start at once."""

    def __init__(self, rows: Tensor, route: Route) -> None:
        self._state = _State()
        self._state.route = route
        self._ticket = _start(self._state, rows)
        self._state.flights.append(_Flight(ready(rows).detach(), route, outward=False))

    def result(self) -> Tensor:
        """Call it once."""
        return _return(self._ticket, self._state)


def _send_early(state: _State, end: Any, grad: Tensor) -> None:
    if torch._C._will_engine_execute_node(end):  # not if `autograd.grad` asks for the weights' gradients alone
        state.sent_early = {torch._C._current_graph_task_id(): (grad, _send_gradient(grad, state.route, outward=False))}


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _State, *tensors: Tensor) -> Tensor:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return ready(tensors[0]).new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        gradients, ctx.state.gradients = ctx.state.gradients, []
        return None, *[None if end is None else end() for end in gradients]


class _Arrive(torch.autograd.Function):
    """The end of `Tokens`. `wanted` says whether x and the scores have gradients, which is the same on all ranks."""

    @staticmethod
    def forward(
        ctx: Any, ticket: Tensor, state: _State, wanted: tuple[bool, bool], split: SplitLabels, first: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        of_rows, of_labels = state.flights
        ids, scores = split(of_labels.result(), first)
        results = of_rows.result(), scores
        ctx.state, ctx.device = state, ids.device
        ctx.layouts = [(one.shape, one.dtype) if want else None for one, want in zip(results, wanted, strict=True)]
        ctx.mark_non_differentiable(*[one for one, want in zip(results, wanted, strict=True) if not want])
        ctx.set_materialize_grads(False)
        return *results, ids

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor | None, d_scores: Tensor | None, _: None) -> tuple[None, ...]:
        state = ctx.state

        def send(grad: Tensor | None, layout: tuple[torch.Size, torch.dtype] | None) -> Callable[[], Tensor] | None:
            if layout is None:
                return None
            if grad is None:  # the other ranks still wait for it
                grad = torch.zeros(layout[0], dtype=layout[1], device=ctx.device)
            return _send_gradient(grad, state.route, outward=False)

        sent, end = state.sent_early.pop(torch._C._current_graph_task_id(), (None, None))
        if sent is not None and (d_rows is None or sent.data_ptr() != d_rows.data_ptr()):
            raise KernelError("the gradient of the experts' input was changed after it had been sent to other ranks")
        state.gradients = [end or send(d_rows, ctx.layouts[0]), send(d_scores, ctx.layouts[1])]
        return None, None, None, None, None


class _Return(torch.autograd.Function):
    """The end of `Results`."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, state: _State) -> Tensor:
        ctx.state = state
        return state.flights[0].result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.state.gradients = [_send_gradient(grad, ctx.state.route, outward=True)]
        return None, None


# Without the Python that only `torch.func` needs, which the first node of `Tokens` has refused by then.
_start = super(torch.autograd.Function, _Start).apply
_arrive = super(torch.autograd.Function, _Arrive).apply
_return = super(torch.autograd.Function, _Return).apply
