"""A patch that runs code of ours around a method or a function of verl."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moepatch.patching.changes import BodyChange, MethodChange
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change, Patch
from moepatch.patching.site import Site


def patch_around(
    module_name: str, target: str, around: Callable[..., Any], *, remedy: Callable[[], str | None] = lambda: None
) -> Patch:
    """`around` gets the original and then the call's arguments: by name, if the target is a plain function."""

    def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        return method

    def wrap_function(original: Callable[..., Any]) -> Callable[..., Any]:
        import inspect

        return lambda *args, **kwargs: around(original, **inspect.signature(original).bind(*args, **kwargs).arguments)

    def make(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
        name, _, method = attribute.partition(".")
        thing = getattr(module, name, None)
        if thing is None or (method and not hasattr(thing, method)):
            return Refusal("this release of verl lacks it", remedy())
        if method:
            return MethodChange(module, name, thing, method, wrap_method)
        return BodyChange(module, name, wrap_function)

    return Patch("compat", module_name, target, make, serves_all=True)
