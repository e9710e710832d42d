"""Draw what `benchmarks.job` has printed: tokens per second, and the loss curves if there are any.

usage: python -m benchmarks.job_chart JOB.jsonl [CURVES.jsonl] docs/images/job.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.chart import COLOURS

NAMES = {"stock": "stock", "liger": "Liger", "moepatch": "moepatch"}
Row = dict[str, Any]


def label_of(row: Row) -> str:
    if "tokens_per_s" in row:
        return f"{row['tokens_per_s']:,.0f}"
    return "does\nnot fit" if row.get("out_of_memory") else "no\nresult"


def draw_speeds(axes: Axes, rows: list[Row]) -> None:
    cases = list(dict.fromkeys(row.get("tokens", "Always new") for row in rows))
    sides = [side for side in NAMES if any(row["side"] == side for row in rows)]
    width = 0.88 / len(sides)
    for place, side in enumerate(sides):
        own, name = [row for row in rows if row["side"] == side], NAMES[side]
        middles = [cases.index(row.get("tokens", "Always new")) + (place - (len(sides) - 1) / 2) * width for row in own]
        speeds = [row.get("tokens_per_s", 0) for row in own]
        bars = axes.bar(middles, speeds, width, label=name, color=COLOURS[name], edgecolor="#444444", linewidth=0.6)
        axes.bar_label(bars, [label_of(row) for row in own], fontsize=8)
    axes.set_xticks(range(len(cases)), map(str, cases))
    axes.set(xlabel="Tokens in a step", ylabel="Tokens per second")


def draw_curves(axes: Axes, rows: list[Row]) -> None:
    for row in {(row["part"], row["side"]): row for row in rows}.values():  # a side may have run twice
        name = NAMES[row["side"]]
        if row["part"] == "exact":
            axes.plot(row["losses"], label="stock in fp32", color="black", linewidth=0.8, linestyle=":")
        else:
            axes.plot(row["losses"], label=name, color=COLOURS[name], linewidth=3 if name == "stock" else 1)
    axes.set(xlabel="Step", ylabel="Loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    panels = []
    for path in args.figures:
        setup, *rows = map(json.loads, path.read_text().splitlines())
        for draw, parts in ((draw_speeds, ("steps", "varying")), (draw_curves, ("curves", "exact"))):
            if chosen := [row for row in rows if row["part"] in parts and row["side"] in NAMES]:
                panels.append((draw, chosen, f"{setup['layers']} layers of {setup['model']}, on one {setup['device']}"))
    if not panels:
        parser.error("the files have no steps and no curves")
    figure = Figure((6 * len(panels), 4), layout="constrained")
    for axes, (draw, rows, title) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, rows)
        axes.set_title(title, fontsize=11)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    args.image.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
