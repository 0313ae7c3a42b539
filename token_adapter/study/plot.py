"""Speed against quality, one series per method."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from token_adapter.files import replacing


def plot_trade_off(points: Iterable[tuple[str, float, float]], quality: str, path: Path) -> None:
    """Draw (series, speed-up, quality) points."""
    series = defaultdict(list)
    for name, speed_up, value in points:
        series[name].append((speed_up, value))
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="measured speed-up", ylabel=quality)
    for name, values in series.items():
        style = "k*" if name == "unreduced" else "s--" if name == "smaller input" else "o-"
        axes.plot(*zip(*sorted(values), strict=True), style, label=name)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=130)
