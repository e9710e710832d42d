"""Draw the load of every expert. matplotlib is an extra, and pyplot, with its global state, is not used."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moepatch.errors import MoepatchError, OptionError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from moepatch.routing.load import Load

NEEDS_MATPLOTLIB = "the heatmap needs matplotlib: pip install 'moepatch[plots]'"
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_DPI = 100
_OCTAVES = 3
"""The colours run from 1/8 to 8 times an even load in every picture, so that pictures can be compared."""


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(loads: Mapping[str, Load], title: str) -> Figure:
    if not available():
        raise OptionError(NEEDS_MATPLOTLIB)
    if not loads:
        raise MoepatchError(
            "no token has been counted, so there is nothing to draw. Forwards in eval mode or without gradients "
            "are under read(evaluation=True)."
        )
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    # In pixels: a cell is never narrower than 3, so that one dead expert among 512 shows.
    width = max(max(3, 640 // load.counts.shape[1] + 1) * load.counts.shape[1] for load in loads.values())
    heights = [max(150, min(26 * len(load.layers), max(420, 8 * len(load.layers)))) + 90 for load in loads.values()]
    figure = Figure(((width + 420) / _DPI, (sum(heights) + 30 * bool(title)) / _DPI), _DPI, layout="constrained")
    FigureCanvasAgg(figure)
    rows = figure.subplots(len(loads), 2, squeeze=False, sharey="row", width_ratios=[width, 110], height_ratios=heights)
    for (name, load), (cells, bars) in zip(loads.items(), rows, strict=True):
        _draw_tower(figure, cells, bars, name, load)
    if title:
        # A folder's name may hold bytes that are no text, which the fonts refuse.
        figure.suptitle(title.encode(errors="replace").decode(), **_VERBATIM)
    return figure


def _draw_tower(figure: Figure, cells: Any, bars: Any, name: str, load: Load) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    count, experts = load.counts.shape
    octaves = (load.table * experts / load.top_k).log2().clamp(-_OCTAVES, _OCTAVES)
    octaves = octaves.masked_fill(load.counts == 0, float("nan"))
    colours = colormaps["coolwarm"].with_extremes(bad="black")
    image = cells.imshow(
        octaves.numpy(), colours, vmin=-_OCTAVES, vmax=_OCTAVES, aspect="auto", interpolation="nearest"
    )
    summary = f"{name}: top-{load.top_k} of {experts} experts, {int(load.tokens.max()):,} tokens"
    cells.set_title(summary, loc="left", fontsize=10, **_VERBATIM)
    dead = Patch(color="black", label=f"no tokens ({int(load.dead_experts.sum())})")
    cells.legend(handles=[dead], loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0, fontsize=9)
    cells.set(xlabel="expert", ylabel="layer")
    cells.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    ticks = range(0, count, -(-count // 16))
    cells.set_yticks(ticks, [str(load.layers[row]) for row in ticks])

    bars.barh(range(count), load.peak_to_mean.tolist(), color="0.45", height=0.75)
    bars.axvline(1, color="black", linewidth=0.8)
    bars.set(xlabel="peak / mean", ylim=(count - 0.5, -0.5))
    bars.spines[["top", "right"]].set_visible(False)

    steps = range(-_OCTAVES, _OCTAVES + 1)
    scale = figure.colorbar(image, ax=bars, fraction=0.2, aspect=25, extend="both", label="load / even load")
    scale.set_ticks(steps, labels=[str(2**step) if step >= 0 else f"1/{2**-step}" for step in steps])
