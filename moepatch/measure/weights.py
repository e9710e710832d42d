"""Make sure that a loaded model holds its checkpoint's weights, and that they are numbers.

transformers only logs the weights that it could not load, and draws them at random.
"""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_CHANGES_A_PRODUCT = re.compile(r"\.(bias|weight_scale|weight_scale_inv)$")
_REPORT = re.compile(r"LOAD REPORT|Some weights of")
_UNCONVERTED = re.compile(r"^(\S.*?) *\| \S*CONVERSION", re.MULTILINE)


@contextlib.contextmanager
def named_in_one_line() -> Iterator[None]:
    """Hold back transformers' table of the keys. Only it names the experts that could not be stacked."""
    reports = []

    def keep(record: logging.LogRecord) -> bool:
        if _REPORT.search(record.getMessage()):
            reports.append(record.getMessage())
            return False
        return True

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keep)
    try:
        yield
    except RuntimeError as error:
        report = "\n".join(reports)
        if keys := _UNCONVERTED.findall(report):
            if "out of memory" in report or "allocate memory" in report:
                raise MemoryError from error
            raise ValueError(f"parts of {_some(keys)} are missing from the checkpoint, or differ in shape") from error
        raise
    finally:
        logger.removeFilter(keep)


def problem(model: nn.Module, loading: dict[str, Any], part: str) -> str | None:
    """`loading` is `from_pretrained`'s loading info. Only the submodule named `part` counts."""
    prefix = f"{part}." if part else ""
    unused = sorted(loading["unexpected_keys"])
    if missing := [key for key in loading["missing_keys"] if key.startswith(prefix)]:
        instead = f"; it has unknown keys, such as {_like(min(missing), unused)}" if unused else ""
        return f"the checkpoint lacks {_some(missing)}, which would be random{instead}"
    # transformers 4 gives the names alone.
    mismatched = sorted((entry,) if isinstance(entry, str) else entry for entry in loading["mismatched_keys"])
    if mismatched := [entry for entry in mismatched if entry[0].startswith(prefix)]:
        key, *shapes = mismatched[0]
        sizes = f" ({list(shapes[0])} against {list(shapes[1])})" if shapes else ""
        more = f", as do {len(mismatched) - 1} more" if mismatched[1:] else ""
        return f"{key} has another shape in the checkpoint than the config gives it{sizes}{more}"
    # Whole modules that the model lacks, such as layers for multi-token prediction, change nothing in the others.
    modules = {name for name, module in model.named_modules() if hasattr(module, "weight") and name.startswith(prefix)}
    if dropped := [key for key in unused if _CHANGES_A_PRODUCT.search(key) and key.rpartition(".")[0] in modules]:
        return f"the config has no place for the checkpoint's {_some(dropped)}, so the model would compute otherwise"
    return _not_finite(model.get_submodule(part), part)


def _not_finite(module: nn.Module, name: str) -> str | None:
    # A buffer of one number may be a bound, for which infinity means none.
    buffers = [(key, buffer) for key, buffer in module.named_buffers(name) if buffer.ndim]
    bad = {key: tensor for key, tensor in (*module.named_parameters(name), *buffers) if not _finite(tensor)}
    if not bad:
        return None
    return f"there is NaN or infinity in {_some(bad)}{overflow_hint(next(iter(bad.values())).dtype)}"


def _finite(tensor: Tensor) -> bool:
    """By its extremes, which take no memory. Quantised and offloaded weights show in the activations instead."""
    if not tensor.is_floating_point() or tensor.element_size() < 2 or tensor.is_meta or not tensor.numel():
        return True
    return bool(tensor.detach().amin().isfinite() & tensor.detach().amax().isfinite())


def overflow_hint(dtype: torch.dtype) -> str:
    return "; fp16 ends at 65504, so try --dtype bf16 or fp32" if dtype == torch.float16 else ""


def _some(keys: Iterable[str]) -> str:
    first, *others = sorted(keys)
    return f"{first} and {len(others)} more" if others else first


def _like(key: str, others: list[str]) -> str:
    """Shows the prefix that a wrapper such as torch.compile or DDP left on the names."""
    return next((other for other in others if other.endswith(key)), others[0])
