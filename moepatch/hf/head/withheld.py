"""What a model's output holds in place of the logits."""

from __future__ import annotations

from typing import Any, NoReturn

from moepatch.errors import MoepatchError

_MESSAGE = (
    "moepatch's `loss` group computed this training step without the logits, so they cannot be read. Leave `loss` out "
    "of enable= or MOEPATCH_ENABLE, or get logits from a call in eval mode, under torch.no_grad() or without labels."
)


class WithheldLogitsError(MoepatchError, AttributeError):
    """Also an `AttributeError`: accelerate and FSDP probe every output with `hasattr`, and must pass this one by."""


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise WithheldLogitsError(_MESSAGE)


class WithheldLogits:
    """Not `None`, which would drop out of a tuple and shift its other fields, and would not say why it is there."""

    def __repr__(self) -> str:
        return "<logits withheld by moepatch's loss group>"

    def __getattr__(self, name: str) -> Any:
        _refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse()


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul")
_PROTOCOLS = ("getitem", "setitem", "len", "float", "array", "neg", "abs", "lt", "le", "gt", "ge")
for _name in (*_OPERATORS, *(f"r{operator}" for operator in _OPERATORS), *_PROTOCOLS):
    setattr(WithheldLogits, f"__{_name}__", _refuse)
