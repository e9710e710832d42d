"""The benchmarks behind the headline figures, at a size that says only that they run."""

import json

import numpy
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from benchmarks.chart import COLOURS
from tests.forks import WARM
from tests.machine import ROOT, succeed

pytestmark = pytest.mark.slow
TINY = ["--model", "tiny", "--tokens", 64]


def height_of(pixels, colour):
    """Of the bar of this colour."""
    return int((abs(pixels - to_rgb(colour)).max(2) < 0.01).sum(0).max())


def test_the_peers_figures_become_a_chart(tmp_path):
    figures, chart = tmp_path / "peers.json", tmp_path / "new folder" / "peers.png"
    WARM.succeed("-m", "benchmarks.peers", *TINY, "--without", "Liger", "SonicMoE", "--json", figures, cwd=ROOT)
    run = json.loads(figures.read_text())
    assert run["version"] == 1
    assert [(row["backward"], *row["sides"]) for row in run["rows"]] == [
        (backward, "stock", "moepatch", "ceiling") for backward in (True, False)
    ]
    for row in run["rows"]:  # on a busy machine one side's time can dwarf the others
        assert all(side["ms"] > 0 for side in row["sides"].values())
        for side, ms in zip(row["sides"].values(), (6, 3 if row["backward"] else 2, 1.5), strict=True):
            side["ms"] = ms
    figures.write_text(json.dumps(run))
    succeed("benchmarks/chart.py", figures, chart, cwd=ROOT)
    pixels = imread(chart)[:-60, :, :3]  # without the legend
    for row, panel in zip(run["rows"], numpy.array_split(pixels, 2, axis=1), strict=True):
        stock, ours = (height_of(panel, COLOURS[side]) for side in ("stock", "moepatch"))
        speedup = row["sides"]["stock"]["ms"] / row["sides"]["moepatch"]["ms"]
        assert max(stock, ours) > 10 and abs(ours - speedup * stock) <= 3 * (1 + speedup)


def test_each_side_of_the_step_runs_the_groups_that_it_names():
    lines = WARM.succeed("-m", "benchmarks.step", *TINY, "--layers", 1, "--repeats", 1, "--kinds", "lora", cwd=ROOT)
    stock, default, with_loss = (set(line.partition("  loss ")[2].split()[1:]) for line in lines.splitlines())
    assert not stock
    assert {"lora", "router", "rms_norm", "rope"} <= default
    assert with_loss - default == {"loss"}


def test_all_six_products_are_timed():
    lines = WARM.succeed("benchmarks/products.py", *TINY, "--repeats", 1, cwd=ROOT).splitlines()
    assert len({line.split()[1] for line in lines}) == 6


def test_each_set_of_kernels_is_timed_beside_stock():
    options = ["--models", "tiny", "--sets", "chosen", "sm80", "--tokens", 8, "--repeats", 1]
    rows = map(json.loads, WARM.succeed("-m", "benchmarks.kernel_sets", *options, cwd=ROOT).splitlines())
    assert [row["set"] for row in rows if row["speedup"] > 0] == ["chosen", "sm80"]


def test_the_jobs_figures_become_a_chart(tmp_path):
    figures, chart = tmp_path / "job.jsonl", tmp_path / "job.png"
    options = ["--length", 32, "--layers", 1, "--repeats", 1, "--parts", "steps"]
    figures.write_text(WARM.succeed("-m", "benchmarks.job", *TINY, *options, cwd=ROOT))
    succeed("-m", "benchmarks.job_chart", figures, chart, cwd=ROOT)
    speedup = json.loads(figures.read_text().splitlines()[-1])["speedup"]
    stock, ours = (height_of(imread(chart)[:, :, :3], COLOURS[side]) for side in ("stock", "moepatch"))
    assert max(stock, ours) > 10 and abs(ours - speedup * stock) <= 15 * (1 + speedup)  # the legend may lie over a bar
