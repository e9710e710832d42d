"""How a block's router turns logits into weights: from the description of its code, or else by a guess."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from moepatch.hf import interception
from moepatch.hf.forwards.routers import Router
from moepatch.hf.known import KNOWN
from moepatch.hf.recognise import is_replacement
from moepatch.hf.v4 import blocks
from moepatch.ops import RouterSpec
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import satisfies
from moepatch.patching.site import Site
from moepatch.routing import stock_routers

# Until 5.6 most router modules return probabilities, or nothing like logits at all.
_RETURNS_LOGITS = satisfies(transformers.__version__, ">=5.6")
_LINEAR_CHILDREN = ("proj", "gate")


class Weighing(NamedTuple):
    description: Router
    holder: Any
    """The module whose settings the description reads: the router, or its block."""
    known: bool
    """If not, `why_wrong` must check the description against each call."""
    site: Site | None = None
    """That of the router's patch, if it has one."""

    def fused_site(self, like: Tensor) -> Site | None:
        """If the router has just run on the `triton` backend. A recomputation finds what its forward did."""
        site = self.site
        if site is None or not site.enabled:
            return None
        if site.backend != "triton" and (site.backend != "auto" or like.device.type != "cuda"):
            return None
        last = site.last_call(self.holder)
        return site if last is None or last.fallback is None else None

    def weigh(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that the router would give to `ids`, had it chosen them: [T, K] in fp32."""
        return self.description.weigh(self.holder, logits, ids)

    def probabilities(self, logits: Tensor) -> Tensor | None:
        """[T, E] in fp32: the scores, scaled to sum to 1. `None` if that is the softmax of the logits."""
        if self.description.scores is not None:
            given = self.description.scores(self.holder, logits.float())
            return given / given.sum(1, keepdim=True).clamp(min=1e-30)
        if self.description.spec(self.holder).score == "sigmoid":
            return F.logsigmoid(logits.float()).softmax(1)
        return None

    def renormalized(self, weights: Tensor, ids: Tensor, normalize: Callable[[Tensor], Tensor]) -> Tensor:
        """`weights` [T, K], as if `normalize` had come before the router's scale and any scale for each expert."""
        scale, finish = self.description.spec(self.holder).scale, self.description.finish
        if finish is None:
            return normalize(weights) * scale
        factors = finish(self.holder, torch.ones_like(weights), ids)
        return normalize(weights / factors.masked_fill(factors == 0, 1)) * scale * factors

    @property
    def returns_logits(self) -> bool:
        return self.description.logits is None or "logits" in self.description.returns

    @property
    def linear_child(self) -> nn.Module | None:
        """For a router that keeps its logits to itself, the child whose output they are, if there is one."""
        children = self.holder._modules if self.description.calls_children else {}
        return next((children[name] for name in _LINEAR_CHILDREN if name in children), None)

    def why_wrong(self, logits: Tensor, ids: Tensor, weights: Tensor) -> str | None:
        """This waits for the device."""
        trained = [(name, p) for name, p in self.holder.named_parameters() if p.requires_grad and p.ndim < 2]
        # A scale that is still 1 would pass the comparison, and then miss its gradient.
        if name := next((name for name, _ in trained if "scale" in name), None):
            return f"its router's code is not one that moepatch knows, and its weights may depend on {name}"
        rounding = max(8 * torch.finfo(logits.dtype).eps, 8 * torch.finfo(weights.dtype).eps, 1e-5)
        expected = self.weigh(logits.detach(), ids.long())
        if torch.allclose(weights.float(), expected, rtol=min(rounding, 0.02), atol=1e-6, equal_nan=True):
            return None
        return "its routing weights are not a softmax or a sigmoid of its logits"


def of(block: nn.Module, router: nn.Module, setting: Callable[..., Any]) -> Weighing:
    """`router` is without wrappers. `setting(*names)` gives the first of these attributes that either module has."""
    in_method = hasattr(block, "route_tokens_to_experts")
    if in_method and "route_tokens_to_experts" not in vars(block):
        method = type(block).route_tokens_to_experts  # type: ignore[attr-defined]
        if isinstance(found := known_code(method), Router):
            return Weighing(found, block, True, _site_of(method))
    elif not in_method and not interception.has_own_forward(router, vars(router)):
        if isinstance(found := known_code(type(router).forward), Router):
            return Weighing(found, router, True, _site_of(type(router).forward))
        if isinstance(found := known_code(type(block).forward), Router | blocks.Block):  # transformers 4
            return Weighing(Router(None, found.spec, "logits"), block, True)
    return Weighing(_guess(setting, returns_logits=_RETURNS_LOGITS or isinstance(router, nn.Linear)), router, False)


def _site_of(function: Any) -> Site | None:
    replaced = interception.noted_on(function, "_moepatch_replaced")
    return None if replaced is None else replaced.site


def _guess(setting: Callable[..., Any], *, returns_logits: bool) -> Router:
    """From the names that most routers give their settings."""
    sigmoid, renormalize = setting("e_score_correction_bias") is not None, setting("norm_topk_prob")
    spec = RouterSpec(
        setting("top_k"),
        "sigmoid" if sigmoid else "softmax",
        renormalize is None or bool(renormalize),
        eps=1e-20,
        scale=float(setting("routed_scaling_factor") or 1.0),
    )

    def logits(router: Any, x: Tensor) -> Tensor:
        if sigmoid:
            return F.linear(x.float(), router.weight.float())
        return F.linear(x, router.weight, getattr(router, "bias", None))

    return Router(None if returns_logits else logits, lambda _: spec, "logits", returns=("weights", "ids"))


def stock_function(function: Any) -> Any:
    return function.__wrapped__ if is_replacement(function) else function


def known_code(function: Any) -> Any:
    """The description or the fused forward of a method, whether or not it is patched now, or `None`."""
    return _known_code(stock_function(function))


@functools.lru_cache(maxsize=256)
def _known_code(function: Any) -> Any:
    if hasattr(function, "__wrapped__") or function.__module__.startswith("torch."):
        return None
    try:
        digest = fingerprint(_definitions_in(function.__module__), function.__qualname__).digest
        return stock_routers.BY_FINGERPRINT.get(digest) or KNOWN[digest].forward
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        return None


@functools.lru_cache(maxsize=1)
def _definitions_in(module: str) -> dict[str, Any]:
    return definitions(inspect.getsource(sys.modules[module]))
