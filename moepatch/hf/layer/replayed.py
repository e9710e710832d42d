"""A replayed part as one autograd function, for layers under either kind of checkpointing.

Some backward passes cannot be replayed, such as one under `create_graph=True`. They run the part's statements again,
so the function holds on to its inputs. Only under checkpointing is that brief enough to cost no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moepatch.hf import interception
from moepatch.hf.layer.capturing import RECORDERS
from moepatch.hf.layer.plan import Plan
from moepatch.hf.recompute import Phase
from moepatch.ops.backward import incoming, needs_definition
from moepatch.ops.saving import held

# The one tensor that a non-reentrant checkpoint sees saved: each costs three of its Python hooks.
with torch.inference_mode(False):  # this module is imported with a model's, wherever that happens
    _TOKEN = torch.empty(0, device="cpu")
_NOT_TENSORS = (None,) * 5
"""The gradients of the arguments that come before the tensors."""


class Saved(NamedTuple):
    tensors: list[Tensor]
    aliases: list[Tensor]
    """The memory of each of those, even if its `data` has been swapped since."""
    addresses: list[int]
    random_state: Tensor | None
    kept: list[Tensor]
    """Empty if the backward cannot be replayed."""


class Call:
    """One call of a part. A non-reentrant checkpoint's recomputation gets the same object, and fills in `saved`."""

    __slots__ = ("modules", "plan", "saved", "steering", "supplied")

    def __init__(self, plan: Plan, modules: list[Any], steering: Sequence[Tensor] = ()) -> None:
        self.plan, self.modules = plan, modules
        self.steering = steering
        """The routing tools' tensors."""
        self.saved: list[Saved] = []
        """One for each backward that is under way. A hook may start another, which then ends first."""
        self.supplied: tuple[int, Callable[[], Tensor]] | None = None
        """The index of a result that nothing reads, and what gives its gradient."""


def replay(call: Call, tensors: list[Tensor], addresses: list[int], phase: Phase) -> Sequence[Tensor]:
    recording = call.plan.recording
    if not recording.differentiated:
        return recording.forward(tensors, addresses)
    inputs, spare = [tensors[index] for index in recording.differentiated], tensors
    if phase is not Phase.FORWARD:
        tensors, spare = _guarded(call, tensors)
    return _apply(call, tensors, spare, addresses, phase, *inputs)


def supply_gradient(result: Tensor, gradient: Callable[[], Tensor]) -> bool:
    """If `result` is a replay's, have each backward of that replay ask `gradient` for the result's, and say so."""
    node: Any = result.grad_fn
    if type(node) is not _Replayed._backward_cls:
        return False
    node.call.supplied = result.output_nr, gradient
    return True


def _guarded(call: Call, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Before the backward, foreign code may overwrite the part's inputs, and swap its weights' data.

    The inputs are in reach of the block's own code for the experts, and else of a hook or a `forward` on the part's
    owner. The weights are in reach of any code inside the checkpoint.
    Returns the tensors to replay on, and those for a backward that runs the statements again.
    """
    owner, count = call.modules[0], len(tensors) - len(call.plan.blueprint.slots)
    if not (
        call.plan.is_inside_call
        or (owner._forward_hooks and interception.is_hooked(owner, RECORDERS))
        or ("forward" in owner.__dict__ and interception.has_own_forward(owner, owner.__dict__))
    ):
        return [*tensors[:count], *map(Tensor.detach, tensors[count:])], tensors
    inputs, weights = tensors[:count], [held(weight) for weight in tensors[count:]]
    return inputs + weights, [tensor.clone() for tensor in inputs] + weights


def recompute_by_definition(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """For inputs that are not laid out as the forward's were, as after offloading."""
    if call.plan.recording.differentiated:
        aliases, spare = _guarded(call, tensors)
        _hand_to_forward(call, Saved(spare, aliases, [], _random_state(call, tensors[0]), []))
    # These hooks hide the checkpoint, whose forward did not run the statements.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        return call.plan.results_by_definition(tensors)


def _hand_to_forward(call: Call, saved: Saved) -> None:
    """In a recomputation. The checkpoint raises here if it needs nothing more."""
    call.saved.append(saved)
    torch._C._autograd._top_saved_tensors_default_hooks(True)[0](_TOKEN)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, tensors: list[Tensor], spare: list[Tensor], addresses: list[int], phase: Phase, *_: Tensor
    ) -> tuple[Tensor, ...]:
        recording = call.plan.recording
        if phase is Phase.FORWARD:
            ctx.save_for_backward(_TOKEN)
            ctx.call, ctx.saved = call, None
            results = recording.forward(tensors, addresses)
        else:
            random_state = _random_state(call, tensors[0])
            frame = recording.start(tensors, addresses)
            if phase is Phase.RECOMPUTATION:
                _hand_to_forward(call, Saved(spare, tensors, addresses, random_state, recording.kept(frame)))
            else:  # a reentrant checkpoint's, which is itself differentiated
                ctx.save_for_backward(*recording.kept(frame))
            # A backward under `create_graph=True` may reach this node. With `call` itself it would keep itself alive.
            ctx.call, ctx.saved = Call(call.plan, []), Saved(spare, tensors, addresses, random_state, [])
            results = recording.finish(frame, tensors[0])
        ctx.set_materialize_grads(False)
        if recording.floats_without_grad:
            ctx.mark_non_differentiable(*map(results.__getitem__, recording.floats_without_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        if call.supplied is not None:
            index, gradient = call.supplied
            grads = *grads[:index], gradient(), *grads[index + 1 :]
        unpacked, saved = list(ctx.saved_tensors), ctx.saved  # unpacking may start the recomputation
        if saved is None:
            saved = call.saved.pop()
            kept = saved.kept
        else:
            kept = unpacked
            ctx.maybe_clear_saved_tensors()
        grads, plan = tuple(map(incoming, grads)), call.plan
        if (
            needs_definition(None, *grads)
            or torch._C._len_torch_dispatch_stack()
            or not kept
            or any(grad is None and needed for grad, needed in zip(grads, plan.recording.has_grad, strict=True))
            or plan.recording.has_moved(kept, saved.addresses)
        ):
            return *_NOT_TENSORS, *_by_definition(call, saved, grads)
        like = saved.tensors[-1]
        del saved
        return *_NOT_TENSORS, *plan.recording.backward(kept, grads, like)


_apply = super(torch.autograd.Function, _Replayed).apply  # without the Python that only `torch.func` needs


def _random_state(call: Call, like: Tensor) -> Tensor | None:
    return _generator(like.device).get_state() if call.plan.recording.is_random else None


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _as_in_forward(call: Call, saved: Saved) -> list[Tensor]:
    count = len(saved.tensors) - len(call.plan.blueprint.slots)
    weights = zip(saved.tensors[count:], saved.aliases[count:], strict=True)
    return [*saved.tensors[:count], *[now if now.data_ptr() == then.data_ptr() else then for now, then in weights]]


def _by_definition(call: Call, saved: Saved, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    create_graph, device, wanted = torch.is_grad_enabled(), saved.tensors[0].device, call.plan.recording.differentiated
    autocast = call.plan.signature.autocast
    with (
        _disable_current_modes(),  # a mode is not to see the forward a second time
        torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=saved.random_state is not None),
        torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        torch.enable_grad(),
    ):
        if saved.random_state is not None:
            _generator(device).set_state(saved.random_state)
        # One input may depend on another. A view of each takes only this part's gradient.
        tensors = [tensor.view_as(tensor) if tensor.requires_grad else tensor for tensor in _as_in_forward(call, saved)]
        for index in wanted:
            tensors[index] = (
                tensors[index] if tensors[index].requires_grad else tensors[index].detach().requires_grad_()
            )
        results = call.plan.results_by_definition(tensors)
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if grad is not None and y.requires_grad]
    if not pairs:
        return [None] * len(wanted)
    roots, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(
        roots, [tensors[i] for i in wanted], upstream, create_graph=create_graph, allow_unused=True
    )
