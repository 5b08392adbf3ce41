"""Lines with a band across seeds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.ticker import LogFormatter

from cas_lstm_plugins.analysis.pictures.canvas import canvas


def draw_curves(plot: Mapping[str, Any], path: Path, log: bool) -> None:
    """`plot` comes from `learning_curves` or `length_curves` in `experiments.curves`."""
    with canvas(path, (7.5, 4.5), (curve["name"] for curve in plot["curves"])) as (figure, label):
        axes = figure.subplots()
        lines = []
        for n, curve in enumerate(plot["curves"]):
            style: dict[str, Any] = {"color": f"C{n % 10}", "linestyle": ("-", "--", ":")[n // 10 % 3]}
            lines += axes.plot(curve["x"], curve["mean"], marker="." if len(curve["x"]) < 30 else None, **style)
            axes.fill_between(curve["x"], curve["least"], curve["most"], color=style["color"], alpha=0.2, linewidth=0)
        counts = [len(curve["runs"]) for curve in plot["curves"]]
        names = [
            f"{label(curve['name'])} ({n} run{'s' * (n > 1)})" for curve, n in zip(plot["curves"], counts, strict=True)
        ]
        axes.legend(lines, names, frameon=False)
        axes.set(xlabel=plot["x"], ylabel=plot["y"], yscale="log" if log else "linear")
        if log:  # the usual labels are TeX, which is turned off
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        if max(counts) > 1:
            axes.set_title("Mean over seeds; the band runs from the least to the most", loc="left")
        axes.grid(alpha=0.3)
