"""DBRX, whose experts loop over slices of three flat tensors, and call a child module with each."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch.hf import interception
from moepatch.hf.experts import gates
from moepatch.hf.experts.description import Description
from moepatch.hf.experts.stacked import Batched
from moepatch.hf.forwards import Forward
from moepatch.hf.handover import Handover
from moepatch.hf.recognise import identify
from moepatch.patching.site import Fallback

_CHILD = ("d06ab8f934", "f24f864a13")
"""From transformers 5.0 to 5.14 it multiplies by the matrices' transposes, which no checkpoint fits."""


def describe(module: Any) -> Description | Fallback:
    child = module.mlp
    digest, key = identify(type(child).forward)
    if digest not in _CHILD:
        return Fallback("the code of its mlp is not one that moepatch knows", False)
    gate = gates.of_own_loop(module, child.activation_fn)
    reason = gate.reason or interception.code_of(key).why_replaced()
    # ZeRO-3 and FSDP may gather the child's weights only when it is called.
    if interception.is_intercepted(child, child.__dict__) or interception.all_modules_are_hooked():
        reason = "its mlp is wrapped or hooked (sharded, offloaded or partitioned by ZeRO-3?)"
    declined = None if reason is None else Fallback(reason, False)
    return Description(gate.activation, flat_width=child.ffn_hidden_size, declined=declined)


class _Version4(Batched):
    """It is called with all the experts' scores, which it does not read, and then the chosen ones' and their ids."""

    def choices(
        self, module: Any, x: Tensor, routing: tuple[Any, ...], handover: Handover | None
    ) -> tuple[Tensor, Tensor] | Fallback:
        return super().choices(module, x, routing[:0:-1], handover)


KNOWN: dict[Forward, str] = {Batched(describe): "7da19cc7b9 c634eca0a7", _Version4(describe): "a995a16354"}
