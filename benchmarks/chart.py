"""Draw what `benchmarks.peers --json` has measured.

usage: python benchmarks/chart.py PEERS.json docs/images/peers.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {"stock": "#bbbbbb", "Liger": "#e69f00", "SonicMoE": "#009e73", "moepatch": "#0072b2", "ceiling": "white"}


def draw(axes: Axes, rows: list[dict[str, Any]]) -> None:
    names = list(rows[0]["sides"])
    width = 0.88 / len(names)
    for place, name in enumerate(names):
        speedups = [row["sides"]["stock"]["ms"] / row["sides"][name]["ms"] for row in rows]
        middles = [i + (place - (len(names) - 1) / 2) * width for i in range(len(rows))]
        label = "cuBLAS, the products alone" if name == "ceiling" else name
        bars = axes.bar(middles, speedups, width, label=label, color=COLOURS[name], edgecolor="#444444", linewidth=0.6)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(rows)), [row["tokens"] for row in rows])
    axes.set_xlabel("Tokens")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    run = json.loads(args.figures.read_text())
    figure = Figure((11, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, backward in zip(panels, (True, False), strict=True):
        draw(axes, sorted((row for row in run["rows"] if row["backward"] == backward), key=lambda row: row["tokens"]))
        axes.set_title("Forward and backward" if backward else "Forward alone")
    panels[0].set_ylabel("Speedup over stock")
    figure.suptitle(f"Experts layer of {run['model']} in bf16, on one {run['device']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    args.image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
