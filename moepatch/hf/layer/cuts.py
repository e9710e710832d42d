"""Cut a part at its MoE block, if it cannot be replayed whole.

A replay is one autograd node, so it has no place for a hook on the router, nor for router logits that a second loss
reads. The block then runs as ordinary code, and the bulk of the work is replayed around it and inside it:

    head: residual sum and norm  ->  the block: router, shared experts, [experts]  ->  residual sum
    `------- a replay --------'                                        `a replay'
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moepatch.hf import interception, offers
from moepatch.hf.layer.parts import Kind, Part, left_to_caller
from moepatch.hf.layer.plan import Statements
from moepatch.patching.rehearsal import NotReplayableError
from moepatch.patching.site import Site

_EXPERTS = "experts"


class PartWithBlock(Part):
    def __init__(self, site: Site, statements: Statements, head: Part, rest: Callable[..., Any], block: str) -> None:
        """`head` takes the same values as the whole, and `rest` takes its outputs. `block` names the layer's child."""
        super().__init__(site, statements)
        self.head, self._rest, self._block = head, rest, block
        self._experts = _Experts(site, block)

    def _refused(self, reason: str, owner: nn.Module, values: tuple[Any, ...]) -> Any:
        return self.finish(reason, owner, self.head.run(owner, values))

    def finish(self, reason: str, layer: nn.Module, values: tuple[Any, ...]) -> Any:
        """All that follows the head. `reason` is why the whole was not replayed."""
        block = layer._modules.get(self._block)
        offer = _Offer(self._experts, layer, None if block is None else block._modules.get(_EXPERTS))
        outer, offers.thread.offer = offers.thread.offer, offer
        try:
            return self._rest(layer, *values)
        finally:  # a checkpoint ends its recomputation by raising
            offers.thread.offer = outer
            if not offer.was_taken:  # as by a dense MLP, or by experts that are not patched
                self._report(reason, layer)


class _Experts(Part):
    """The `forward` of a block's experts, with their adapters. Its owner is the layer."""

    def __init__(self, site: Site, block: str) -> None:
        def call(layer: Any, *args: Any) -> tuple[Any]:
            return (layer._modules[block]._modules[_EXPERTS](*args),)

        super().__init__(site, Statements(call, (f"{block}.{_EXPERTS}",), (), 1, is_inside_call=True))
        self._block, self._unreplayed = block, left_to_caller

    def _kind_of(self, owner: Any) -> tuple[Kind, list[Any]]:
        if interception.has_listener(owner._modules[self._block]._modules[_EXPERTS]):
            raise NotReplayableError(f"its {_EXPERTS} have a hook")
        return super()._kind_of(owner)


class _Offer:
    __slots__ = ("_experts", "_layer", "_mode", "_part", "was_taken")

    def __init__(self, part: _Experts, layer: nn.Module, experts: nn.Module | None) -> None:
        self._part, self._layer, self._experts = part, layer, experts
        self._mode, self.was_taken = _autograd_mode(), False

    def __call__(self, module: Any, args: tuple[Any, ...]) -> Any:
        if module is not self._experts or _autograd_mode() != self._mode:
            return None
        self.was_taken = True
        outputs = self._part.run(self._layer, args)
        return None if outputs is None else outputs[0]


def _autograd_mode() -> tuple[bool, Any]:
    """A call in another mode than the layer's need not come again under an offer: a checkpoint inside the block repeats
    it by itself, and a hook may try the experts without gradients in one pass alone."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)
