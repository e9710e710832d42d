"""The steps of a decoder layer. Each runs fused if it can, and else calls the modules that it stands for.

Those have their own patches, so stepping down is quiet. `torch.compile` always steps down: it has no host time to
save, and fuses the sums and casts by itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import transformers
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from moepatch import ops
from moepatch.hf import interception, recompute
from moepatch.hf.layer import attention_plans, children, cuts, joins, last_sum, parts
from moepatch.hf.layer.capturing import RECORDERS
from moepatch.hf.layer.children import Skipped
from moepatch.hf.layer.plan import Statements
from moepatch.hf.layer.trusted import Source
from moepatch.ops.modes import why_mode_intercepts
from moepatch.patching.gates import satisfies
from moepatch.patching.site import Site

Found = TypeVar("Found")
_REPLAYS = satisfies(transformers.__version__, ">=5")
_FROM_NORM = "_moepatch_from_norm"
"""Marks the result of a fused norm. Only the layer's own code holds it, and that writes to nothing."""


class Steps:
    """Those of one class. Each takes the module whose `forward` is running."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def begin(self, module: Any) -> None:
        """`status(model)` gives the reason of any step that steps down after this."""
        if not is_dynamo_compiling():
            self._site.fallback = None
            self._site.note_call(module)

    def part(self, function: FunctionType, attributes: tuple[str, ...], names: tuple[str, ...], outputs: int) -> Any:
        """Before transformers 5, a block's own code decides on the host which experts get a gradient."""
        statements = Statements(function, attributes, (Source(function, names),), outputs)
        return parts.Part(self._site, statements) if _REPLAYS else None

    def with_cut(self, whole: Any, head: Any, rest: FunctionType, block: str) -> Any:
        """The part `whole`, which may also run as the part `head` and then `rest`, which calls the child `block`."""
        return cuts.PartWithBlock(self._site, whole.statements, head, rest, block) if _REPLAYS else None

    def run(self, part: Any, function: FunctionType, module: Any, values: tuple[Any, ...], later: bool = False) -> Any:
        """`function` is the part's statements, which is all that the compiler is to see. `later` puts the part off."""
        if is_dynamo_compiling() or part is None or _compiler_watches():
            return function(module, *values)
        return joins.put_off(part, module, values) if later else joins.run(part, module, values)

    def joins(self, layer: Any) -> bool:
        """Whether to put off the layer's first part."""
        if is_dynamo_compiling() or _compiler_watches() or not self._site.enabled:
            return False
        phase = recompute.phase()
        can = phase is not recompute.Phase.RECOMPUTATION and parts.can_replay(phase) and joins.can_join(layer.self_attn)
        return recompute.as_in_forward(self._site, can) is True

    def is_later(self, x: Any) -> bool:
        return not is_dynamo_compiling() and type(x) is joins.Later

    def attention(self, module: Any, x: Any) -> Callable[..., Any]:
        """What to call for the module, with the input `x`."""
        return functools.partial(joins.call_attention, module) if self.is_later(x) else module

    def attention_function(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        if is_dynamo_compiling() or _compiler_watches() or not self._site.enabled:
            return attend
        return attention_plans.planning_ahead(attend)

    def residual_norm(self, layer: Any, norm: Any, x: Any, addend: Any) -> tuple[Any, Any]:
        """x + addend, if there is one; and `norm` of that."""
        if not is_dynamo_compiling() and isinstance(x, Tensor) and (addend is None or isinstance(addend, Tensor)):
            if found := self._read(layer, x, children.read_norm, norm):
                results = ops.residual_norm(self._site, x, addend, found.weight, found.eps, found.style)
                if self._ran(layer, results, [found.skipped]) and results is not None:
                    results[1].__dict__[_FROM_NORM] = True
                    return results
        total = x if addend is None else x + addend
        return total, norm(total)

    def block_and_sum(self, block: Any, x: Any, residual: Any, paired: bool) -> Any:
        """residual + block(x). If the block's output is `paired` with another, that one follows."""
        if not is_dynamo_compiling() and self._site.enabled and not _compiler_watches():
            if last_sum.can_offer(block, x, residual):
                return last_sum.call_and_add(block, x, residual, paired)
        if not paired:
            return residual + block(x)
        y, other = block(x)
        return residual + y, other

    def stays(self, attention: Any, x: Any) -> bool | None:
        """Whether the attention's input is sure not to be overwritten before the backward. `None` if it is to come."""
        if is_dynamo_compiling() or not isinstance(x, Tensor):
            return None if self.is_later(x) else False
        return _FROM_NORM in x.__dict__ and not interception.is_hooked(attention, RECORDERS)

    def projections(self, attention: Any, x: Any, stays: bool | None) -> tuple[Callable[[Any], Any], ...]:
        """What to call in place of q_proj, k_proj and v_proj."""
        modules = attention.q_proj, attention.k_proj, attention.v_proj
        if is_dynamo_compiling() or not isinstance(x, Tensor):
            return modules
        results = self._linears(attention, modules, x, _FROM_NORM in x.__dict__ if stays is None else stays)
        return modules if results is None else tuple([functools.partial(_hand_over, [y]) for y in results])

    def heads(self, attention: Any, rope: Any) -> tuple[Callable[..., Any], ...]:
        """What to call in place of q_norm, k_norm and `rope`. If they are fused, all the work is in the last."""
        weight = None if is_dynamo_compiling() else getattr(attention.q_norm, "weight", None)
        if isinstance(weight, Tensor) and (
            found := self._read(attention, weight, children.read_heads, attention, rope)
        ):
            return _unchanged, _unchanged, functools.partial(self._norm_rope, attention, found, rope)
        return attention.q_norm, attention.k_norm, rope

    def output(self, attention: Any, x: Any) -> Any:
        module = attention.o_proj
        fusable = not is_dynamo_compiling() and isinstance(x, Tensor)
        results = self._linears(attention, (module,), x, True) if fusable else None
        return module(x) if results is None else results[0]

    def _linears(self, attention: Any, modules: tuple[Any, ...], x: Tensor, stays: bool) -> tuple[Tensor, ...] | None:
        """Without an adapter there is nothing to gain."""
        if all("base_layer" not in getattr(module, "_modules", ()) for module in modules):
            return None
        found = self._read(attention, x, children.read_projections, modules, x)
        if found is None or not found.adapters:
            return None
        results = ops.linears(self._site, x, found.layers, x_stays=stays)
        return results if self._ran(attention, results, found.adapters) else None

    def _norm_rope(
        self, attention: Any, found: children.Heads, rope: Any, q: Tensor, k: Tensor, cos: Any, sin: Any
    ) -> Any:
        """q and k have been transposed to [B, heads, S, D], and not yet normalised."""
        if isinstance(cos, Tensor) and isinstance(sin, Tensor) and (found.partial or cos.shape[-1:] == q.shape[-1:]):
            results = ops.norm_rope(self._site, q, k, found.q.weight, found.k.weight, cos, sin, found.spec)
        else:
            results = ops.decline(self._site, "cos and sin do not cover the head size")
        if self._ran(attention, results, [found.q.skipped, found.k.skipped, Skipped(found.rope_site, None)]):
            return results
        q, k = attention.q_norm(q.transpose(1, 2)), attention.k_norm(k.transpose(1, 2))
        return rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    def _read(self, module: Any, tensor: Tensor, read: Callable[..., Found | str], *arguments: Any) -> Found | None:
        """What `read` finds, or `None` for a step down. `tensor` is on the device that the step would run on."""
        site = self._site
        if not site.enabled or ops.backend_for(site, tensor) in (None, "npu"):  # which has none of these ops
            return None
        reason = why_mode_intercepts() or interception.why_not_skippable(interception.LINEAR)
        found = reason or read(*arguments, True)
        if recompute.declines(site, found if isinstance(found, str) else None):
            site.note_call(module)
            return None
        found = read(*arguments, False) if isinstance(found, str) else found
        return None if isinstance(found, str) else found

    def _ran(self, module: Any, results: tuple[Tensor, ...] | None, skipped: list[Skipped]) -> bool:
        """Given an op's results. The groups whose work it has done count that as their own calls."""
        backend = None if results is None else ops.backend_for(self._site, results[0])
        if backend is None:
            self._site.note_call(module)
            return results is not None
        for site, child in skipped:
            site.count_call(backend)
            if child is not None:
                site.fallback = None
                site.note_call(child)
        return True


def _hand_over(result: list[Tensor], x: Any) -> Tensor:
    """Holding on to it would keep its memory until the attention returns."""
    return result.pop()


def _unchanged(x: Any) -> Any:
    return x


def _compiler_watches() -> bool:
    """After a graph break, it may take over any function that eager code calls."""
    return get_eval_frame_callback() is not None
