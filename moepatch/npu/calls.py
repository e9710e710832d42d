"""What every op does around torch_npu's operators: count the call, and guard the way back."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from moepatch.ops import dispatch
from moepatch.patching.site import site_of


def count(target: str) -> None:
    site_of(target).count_call("npu")


def guarded(result: Tensor) -> Tensor:
    """For the result of an operator that torch_npu differentiates. Its backward then gets a contiguous gradient."""
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(_before_backward)
    return result


def _before_backward(grads: tuple[Any, ...]) -> tuple[Any, ...]:
    refuse_second_order()
    return tuple(None if grad is None else grad.contiguous() for grad in grads)


def refuse_second_order() -> None:
    """Call first in a backward. torch_npu's backward operators have no derivatives, and torch would only warn."""
    dispatch.refuse_second_order("the npu backend")
