"""Write a report to Weights & Biases, TensorBoard or files. Each library is imported by whoever made its logger."""

from __future__ import annotations

import io
import json
import numbers
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from moepatch.errors import MoepatchWarning, OptionError
from moepatch.routing import heatmap, ranks

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(Protocol):
    """What is written of a `LoadReport`."""

    def scalars(self, *, prefix: str, per_layer: bool) -> dict[str, float]: ...

    def heatmap(self, title: str) -> Figure: ...

    def to_dict(self) -> dict[str, Any]: ...


def write(report: Report, sinks: Sequence[Any], step: int, prefix: str, *, step_key: str | None = None) -> None:
    """With `step_key`, Weights & Biases gets the step as a value, and counts its rows itself."""
    if not isinstance(step, numbers.Integral) or step < 0:
        raise OptionError(f"step must be a whole number, 0 or more, not {step!r}")
    if not ranks.is_first():  # the other ranks usually have no logger
        return
    kinds = [kind_of(sink) for sink in sinks]
    scalars, step = report.scalars(prefix=prefix, per_layer=True), int(step)
    if not scalars:
        return
    png = _picture(report, f"{prefix}, step {step}")
    for sink, kind in zip(sinks, kinds, strict=True):
        if kind == "files":
            _to_files(Path(sink).expanduser(), f"{prefix.replace('/', '-')}-{step:08d}", report, step, png)
        elif kind == "tensorboard":
            for key, value in scalars.items():
                sink.add_scalar(key, value, step)
            if png is not None:
                sink.add_image(f"{prefix}/heatmap", _pixels(png), step, dataformats="HWC")
            sink.flush()
        else:
            row = {} if png is None else {f"{prefix}/heatmap": sys.modules["wandb"].Image(_pixels(png))}
            if step_key is None:
                sink.log({**scalars, **row}, step=step)
            else:
                sink.log({**scalars, **row, step_key: step})


def kind_of(sink: Any) -> str:
    if isinstance(sink, str) and sink in ("wandb", "tensorboard"):
        raise OptionError(f"pass the {sink} logger itself; for a folder of that name, write './{sink}'")
    if isinstance(sink, str | os.PathLike):
        return "files"
    if hasattr(sink, "add_scalar"):
        return "tensorboard"
    if getattr(sink, "__name__", type(sink).__module__).partition(".")[0] == "wandb":  # the module, or a run
        return "wandb"
    raise OptionError(f"cannot log to {sink!r}; pass a Weights & Biases run, a SummaryWriter or a folder")


def _picture(report: Report, title: str) -> bytes | None:
    if not heatmap.available():  # no reason to stop a training job
        warnings.warn(
            f"moepatch: only the numbers are logged; {heatmap.NEEDS_MATPLOTLIB}", MoepatchWarning, stacklevel=2
        )
        return None
    buffer = io.BytesIO()
    report.heatmap(title).savefig(buffer, format="png", dpi="figure")
    return buffer.getvalue()


def _pixels(png: bytes) -> Any:
    import numpy
    from PIL import Image  # matplotlib depends on it

    return numpy.array(Image.open(io.BytesIO(png)).convert("RGB"))


def _to_files(folder: Path, stem: str, report: Report, step: int, png: bytes | None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.json").write_text(json.dumps({**report.to_dict(), "step": step}) + "\n", encoding="utf-8")
        if png is not None:
            (folder / f"{stem}.png").write_bytes(png)
    except OSError as error:
        raise OptionError(f"cannot write to the folder {str(folder)!r}: {error.strerror}") from error
