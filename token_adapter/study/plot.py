"""Speed against a score, one series per method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from token_adapter.io.writing import Outputs
from token_adapter.setting import SMALLER_INPUT, UNREDUCED
from token_adapter.study.trial import Result

_MARKERS: dict[str, dict[str, Any]] = {
    UNREDUCED: {"marker": "*", "color": "black", "markersize": 11},
    SMALLER_INPUT: {"marker": "s", "color": "grey", "linestyle": "--"},
}


class Point(NamedTuple):
    series: str
    label: str
    speed_up: tuple[float, float, float]  # the value, then its bar's ends
    score: tuple[float, float, float]

    @classmethod
    def of(cls, result: Result, metric: str) -> Point:
        """The vertical bar is the interval of the change, drawn around the score."""
        own = result.scores[metric]
        margin = own.margin if math.isfinite(own.margin) else 0
        bar = own.score, own.score - margin, own.score + margin
        label = result.name.removeprefix(f"{result.family}, ") * (result.name != result.family)
        return cls(result.family, label, result.speed_up, bar)


def plot_points(
    points: Sequence[Point], score: str, outputs: Outputs, names: Sequence[str]
) -> None:
    """Save one plot under each name, in the format of its suffix."""
    from matplotlib import rc_context  # the rest of a study needs only torch
    from matplotlib.figure import Figure

    # Names stay text, even with a $, and journals refuse Type 3 fonts.
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.add_subplot(xlabel="measured speed-up", ylabel=score)
        series = list(dict.fromkeys(point.series for point in points))
        handles = []
        for name in series:
            own = sorted((p for p in points if p.series == name), key=lambda p: p.speed_up)
            (x, across), (y, down) = (
                (
                    [v for v, _, _ in bars],
                    [[v - a for v, a, _ in bars], [b - v for v, _, b in bars]],
                )
                for bars in ([p.speed_up for p in own], [p.score for p in own])
            )
            style = {"marker": "o", "linestyle": "none", **_MARKERS.get(name, {})}
            handles.append(axes.errorbar(x, y, down, across, elinewidth=0.7, capsize=2, **style))
        middle = sum(axes.get_xlim()) / 2
        for rank, point in enumerate(sorted(points, key=lambda p: p.speed_up)):
            side = 1 if point.speed_up[0] < middle else -1
            axes.annotate(
                point.label,
                (point.speed_up[0], point.score[0]),
                (5 * side, -9 if rank % 2 else 4),
                textcoords="offset points",
                horizontalalignment="left" if side > 0 else "right",
                fontsize=6,
            ).set_in_layout(False)
        axes.grid(alpha=0.3)
        axes.legend(handles, series, fontsize=8)
        for name in names:
            with outputs.writing(name) as scratch:
                figure.savefig(scratch, dpi=150)
