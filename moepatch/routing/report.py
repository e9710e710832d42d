"""What a monitor has counted, as numbers, a picture or a log."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moepatch.routing import heatmap, sinks
from moepatch.routing.load import Load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


class LoadReport(Mapping[str, Load]):
    """A `Load` for each tower, by its name in the model. A dense model has none."""

    def __init__(self, loads: Mapping[str, Load]) -> None:
        self._loads = dict(loads)

    def __getitem__(self, tower: str) -> Load:
        return self._loads[tower]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loads)

    def __len__(self) -> int:
        return len(self._loads)

    def __repr__(self) -> str:
        return f"LoadReport({self.scalars(prefix='')})"

    def scalars(self, *, prefix: str = "routing", per_layer: bool = False) -> dict[str, float]:
        """For a logger, such as `routing/peak_to_mean_max`. With several towers, each one's name follows the prefix."""
        found = {}
        for name, load in self._counted().items():
            path = "".join(f"{part}/" for part in (prefix, name if len(self) > 1 else "") if part)
            seen, statistics = load.tokens > 0, _statistics(load)
            summary = {
                "tokens": load.tokens.max(),
                "peak_to_mean": load.peak_to_mean[seen].mean(),
                "peak_to_mean_max": load.peak_to_mean.max(),
                "entropy": load.entropy[seen].mean(),
                "entropy_min": load.entropy[seen].min(),
                "dead_experts": load.dead_experts.sum(),
                "dropped_share": load.dropped.sum().double() / load.counts.sum(),
            }
            found.update({f"{path}{key}": float(value) for key, value in summary.items()})
            for key, values in statistics.items() if per_layer else ():
                found.update({f"{path}{key}/layer_{n}": float(v) for n, v in zip(load.layers, values, strict=True)})
        return found

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as the JSON files hold it."""
        towers = {
            name: {
                "layers": list(load.layers),
                "experts": load.counts.shape[1],
                "top_k": load.top_k,
                "tokens": load.tokens.tolist(),
                **{key: values.tolist() for key, values in _statistics(load).items()},
                "counts": load.counts.tolist(),
            }
            for name, load in self.items()
        }
        return {"version": FORMAT_VERSION, "towers": towers}

    def heatmap(self, title: str = "") -> Figure:
        """A matplotlib figure, which needs no display: `report.heatmap().savefig("heat.png")`."""
        return heatmap.draw(self._counted(), title)

    def log(self, to: str | os.PathLike[str] | Any, step: int, *, prefix: str = "routing") -> None:
        """Write the scalars and the heatmap, on rank 0 only. A report without tokens writes nothing.

        Args:
            to: A Weights & Biases run, a TensorBoard `SummaryWriter`, or a folder for PNG and JSON files.
        """
        sinks.write(self, [to], step, prefix)

    def _counted(self) -> dict[str, Load]:
        return {name: load for name, load in self.items() if load.counts.any()}


def _statistics(load: Load) -> dict[str, Tensor]:
    return {name: getattr(load, name) for name in ("peak_to_mean", "entropy", "dead_experts", "dropped_share")}
