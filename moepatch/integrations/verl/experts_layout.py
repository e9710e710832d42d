"""Name the cause when a checkpoint holds Qwen3-VL-MoE's experts the other way round.

On an NPU verl swaps in a class of its own, whose matrices are transposed, and the hook puts transformers' back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from moepatch.errors import OptionError

_FOR_VERLS_CLASS = (
    "It was saved with the class that verl swaps in on an NPU, and this job has transformers' class, which moepatch's "
    "`experts` group puts back. Resume it with MOEPATCH_DISABLE=experts and no MOEPATCH_EXPERT_PARALLEL, on an NPU."
)
_FOR_TRANSFORMERS_CLASS = (
    "It was saved with transformers' class, as under moepatch's `experts` group, and this job has the class that verl "
    "swaps in on an NPU. Resume it with the `experts` group on."
)


@contextlib.contextmanager
def explained(model: Any) -> Iterator[None]:
    """Inside, loading such a state dict raises `OptionError`, where torch would list a size mismatch for each layer."""
    with contextlib.ExitStack() as hooks:
        for module in () if model is None else model.modules():
            if type(module).__name__.endswith("Qwen3VLMoeTextExperts"):  # verl and FSDP2 each add a prefix
                hooks.enter_context(module.register_load_state_dict_pre_hook(_check))
        yield


def _check(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Both matrices, since either may be square."""
    for name in ("gate_up_proj", "down_proj"):
        saved, own = (list(getattr(t, "shape", ())) for t in (state.get(prefix + name), getattr(experts, name, None)))
        if len(own) == 3 and saved != own and saved == [own[0], own[2], own[1]]:
            is_verls = any(kind.__module__.startswith("verl.") for kind in type(experts).__mro__)
            raise OptionError(
                f"the checkpoint has the other layout of Qwen3-VL-MoE's experts: {prefix}{name} is {saved} there and "
                f"{own} here. {_FOR_TRANSFORMERS_CLASS if is_verls else _FOR_VERLS_CLASS}"
            )
