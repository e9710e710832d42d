"""Wrap the `forward` of a model with a vocabulary head. The original runs, on a view of the model."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from moepatch import ops
from moepatch.hf import recompute
from moepatch.hf.families import FUSE_THE_HEAD, NEWEST_TESTED
from moepatch.hf.head import checks
from moepatch.hf.head.call import HeadCall
from moepatch.hf.head.flow import Flow, follow
from moepatch.hf.head.pending import PendingLogits
from moepatch.hf.recognise import as_written
from moepatch.ops.modes import why_mode_intercepts
from moepatch.patching.changes import BodyChange, ForwardChange, owner_of
from moepatch.patching.fingerprint import definitions
from moepatch.patching.gates import Refusal
from moepatch.patching.patch import Change
from moepatch.patching.site import Site

READER = "moepatch_reader"
"""A keyword for trainers that want something other than a loss: a function from the output, whose logits are pending,
to the output that the model is to return. It runs inside the model's call, where FSDP has gathered the weights."""

_UNKNOWN = (
    f"Leave loss out of enable. For a model of transformers' own, upgrade moepatch or use {NEWEST_TESTED} or older."
)


_sites: weakref.WeakKeyDictionary[Callable[..., Any], Site] = weakref.WeakKeyDictionary()


def is_served(forward: Any) -> bool:
    """Whether this function is a patched forward that is switched on, and so takes `READER`."""
    return isinstance(forward, FunctionType) and forward in _sites and _sites[forward].enabled


class HeadChange(ForwardChange):
    def __init__(self, module: ModuleType, name: str, site: Site, written: FunctionType, flow: Flow) -> None:
        super().__init__(
            module, name, getattr(module, name), "forward", lambda original: _wrap(original, site, written, flow)
        )
        self.callees = flow.callees
        _sites[self.replacement] = site


def wrap_head(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    name = attribute.partition(".")[0]
    kind = getattr(module, name, None)
    if kind is None or "forward" not in vars(kind):
        return Refusal("the module no longer defines it", _UNKNOWN)
    if (owner := owner_of(kind.forward)).partition(".")[0] in FUSE_THE_HEAD:
        return Refusal(f"{owner} has replaced it, and runs the head")
    found = _read(module, attribute)
    if isinstance(found, Refusal):
        return found
    written, flow = found
    if not flow.callees:
        return Refusal("it makes no loss of labels and lm_head's logits", _UNKNOWN)
    return HeadChange(module, name, site, written, flow)


def wrap_trainers_forward(module: ModuleType, name: str, site: Site) -> Change | Refusal:
    """For a function that a trainer makes the forward of model classes, and that returns the logits."""
    if not hasattr(module, name):
        return Refusal("this release of the trainer lacks it")
    found = _read(module, name)
    if isinstance(found, Refusal):
        return found
    written, flow = found
    _sites[written] = site
    return BodyChange(module, name, lambda original: _wrap(original, site, written, flow))


def _read(module: ModuleType, attribute: str) -> tuple[FunctionType, Flow] | Refusal:
    written = as_written(module, attribute)
    if isinstance(written, Refusal):
        return written
    try:
        flow = _flow(inspect.getsource(module), attribute)
    except (OSError, TypeError):
        return Refusal("its source is not available to check", "Install the package with its .py files.")
    if flow.unknown:
        return Refusal(f"it needs the logits or the head for `{flow.unknown}`", _UNKNOWN)
    if "labels" not in inspect.signature(written).parameters:
        return Refusal("it takes no labels", _UNKNOWN)
    return written, flow


@functools.lru_cache(maxsize=512)
def _flow(source: str, attribute: str) -> Flow:
    return follow(definitions(source), attribute)


def _wrap(original: Callable[..., Any], site: Site, written: FunctionType, flow: Flow) -> Callable[..., Any]:
    position = list(inspect.signature(written).parameters).index("labels") - 1
    home, callees = written.__globals__["__name__"], flow.callees
    passage = checks.Passage(written.__globals__, flow)

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reader = kwargs.pop(READER, None)
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if not site.enabled or not (reader or _wants_loss(site, self, labels)):
            return original(self, *args, **kwargs)
        head = _Head(site, self, passage, home, callees if labels is not None else ())
        output = original(_View(self, head), *args, **kwargs)
        return _settled(reader(output)) if reader else _settled_eagerly(output)

    return forward


def _wants_loss(site: Site, model: Any, labels: object) -> bool:
    if not torch.is_grad_enabled() or (labels is None and not model.training):
        return False  # evaluation or generation, which is no fallback
    if not model.training:
        reason: str | None = "the model is in eval mode, which returns the logits"
    elif labels is None:
        reason = "it was called without labels, so its caller gets the logits"
    else:
        reason = checks.why_caller_needs_logits(model, not site.optional)
    if reason:
        ops.decline(site, reason, expected=True)
    return reason is None


class _Head:
    """Stands in for `lm_head`."""

    def __init__(self, site: Site, model: Any, passage: checks.Passage, home: str, callees: tuple[str, ...]) -> None:
        self._site, self._model, self._passage, self._home, self._callees = site, model, passage, home, callees

    @property
    def weight(self) -> Any:
        return self._model.lm_head.weight

    def __call__(self, hidden: Tensor) -> Any:
        head = self._model.lm_head
        if ops.backend_for(self._site, hidden) is None:
            return head(hidden)
        reason = (
            why_mode_intercepts()
            or checks.why_head_must_run(head)
            or self._passage.why_needs_logits(self._model)
            or checks.why_loss_needs_logits(self._model, self._home, self._callees)
        )
        expected = reason is None
        if expected and self._callees:
            reason = checks.why_logits_are_better(head, hidden, not self._site.optional)
        if recompute.declines(self._site, reason, expected=expected):
            return head(hidden)
        return PendingLogits(HeadCall(self._site, head, hidden))


class _View:
    """The model, with another `lm_head`. The model itself is not touched, so hooks and other threads see its own."""

    def __init__(self, model: Any, head: _Head) -> None:
        object.__setattr__(self, "_viewed", model)
        object.__setattr__(self, "lm_head", head)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """transformers' decorators look up by class which outputs to record."""
        return type(self.__dict__.get("_viewed", self))  # torch.compile asks an empty one, too

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)


def _settled(output: Any) -> Any:
    """Nothing pending leaves the call: the weight may be sharded again, or updated, before anyone reads it."""
    if isinstance(output, PendingLogits):
        return output.real()
    if isinstance(output, tuple):
        return tuple(_settled(value) if isinstance(value, PendingLogits) else value for value in output)
    if isinstance(output, dict) and isinstance(output.get("logits"), PendingLogits):
        output["logits"] = _settled(output["logits"])
    return output


_settled_eagerly = torch.compiler.disable(_settled)
"""The compiler would compute any lazy tensor that it is shown."""
