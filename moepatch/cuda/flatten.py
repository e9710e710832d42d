"""A `torch.library` op takes and gives only tensors and numbers, so named tuples cross it field by field."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from typing import Any, NamedTuple


class Shape(NamedTuple):
    """How a value of some type is taken apart."""

    kind: type | None
    """The named tuple's class, or `None` for a value that crosses as it is."""
    fields: tuple[Shape, ...]
    types: tuple[Any, ...]
    """Those of the values that it becomes."""
    optional: bool = False
    """It may be `None`, which crosses as `None` for each of those values."""


def shape_of(annotation: Any) -> Shape:
    choices = typing.get_args(annotation) if type(None) in typing.get_args(annotation) else (annotation,)
    kind, optional = choices[0], len(choices) > 1
    if not hasattr(kind, "_fields"):
        return Shape(None, (), (annotation,))
    fields = tuple(map(shape_of, typing.get_type_hints(kind).values()))
    types = tuple(leaf | None if optional else leaf for field in fields for leaf in field.types)
    return Shape(kind, fields, types, optional)


def flatten(value: Any, shape: Shape) -> list[Any]:
    if shape.kind is None:
        return [value]
    if value is None:
        return [None] * len(shape.types)
    return [leaf for item, field in zip(value, shape.fields, strict=True) for leaf in flatten(item, field)]


def rebuild(leaves: Iterator[Any], shape: Shape) -> Any:
    if shape.kind is None:
        return next(leaves)
    items = [rebuild(leaves, field) for field in shape.fields]
    return None if shape.optional and all(item is None for item in items) else shape.kind(*items)
