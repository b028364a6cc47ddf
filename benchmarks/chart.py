"""The charts: fine-tuning for the README, and the loss curves of fp8."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import HEADLINE, select_headline_rows

_COLORS = ("#c9ced6", "#8b95a3", "#d9a441", "#b5651d", "#6fbf9f", "#0b6e4f")
"""For each implementation in `HEADLINE`."""


def _save_figure(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "twinact"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_finetune(suite: dict[str, Any], path: Path) -> None:
    """The wall time of each fine-tuning job, and the part of it in which the GPU is busy."""
    jobs = select_headline_rows(suite["results"])
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True).flat
    labels = [label.strip("`") for label in HEADLINE.values()]
    for axes, (job, rows) in zip(panels, jobs.items(), strict=True):
        wall, gpu = (
            [rows.get(name, {}).get(key, math.nan) / 1000 for name in HEADLINE]
            for key in ("time", "kernel_time")
        )
        bars = axes.barh(labels, wall, color=_COLORS, alpha=0.45)
        axes.barh(labels, gpu, color=_COLORS)
        axes.bar_label(bars, fmt="%.0f", fontsize=8, padding=2)
        axes.set_title(job, size=10)
    axes.invert_yaxis()
    figure.supxlabel("milliseconds per step; the darker part is GPU time", size=10)
    figure.suptitle(f"Fine-tuning on an {suite['environment']['device']}", size=11)
    _save_figure(figure, path)


def draw_fp8_training(suite: dict[str, Any], path: Path) -> None:
    """The held-out losses, and their relative differences from that of the first run."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, distances = figure.subplots(1, 2)
    first = suite["results"][0]["held_out_loss"]
    for row in suite["results"]:
        curve = row["held_out_loss"]
        dtype, color = ("fp8", "#0b6e4f") if row["fp8"] else ("bfloat16", "#8b95a3")
        style = {"color": color, "linestyle": "--" if row["seed"] else "-"}
        steps = list(map(int, curve))
        losses.plot(steps, list(curve.values()), label=f"{dtype}, seed {row['seed']}", **style)
        distances.plot(steps, [100 * (curve[step] / first[step] - 1) for step in curve], **style)
    losses.set(xlabel="step", ylabel="held-out loss, nats a byte")
    distances.set(xlabel="step", ylabel="% above bfloat16 with seed 0")
    losses.legend(frameon=False)
    _save_figure(figure, path)


CHARTS = {"speed.svg": ("finetune", draw_finetune), "fp8.svg": ("fp8_training", draw_fp8_training)}
"""For each file: the suite that it shows, and the function that draws it."""
