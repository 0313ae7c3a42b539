"""A score against the speed-up."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from typing import Any

from token_adapter.io.writing import Outputs
from token_adapter.setting import SMALLER_INPUT, UNREDUCED
from token_adapter.study.table import wrap_name
from token_adapter.study.trial import Measurement

MARKERS, FILLS, LABEL_WIDTH = "os^Dv<>PXph", ("full", "none", "left", "top"), 52
_COLOURS = {UNREDUCED: "black", SMALLER_INPUT: "grey"}
_OTHER_COLOURS = [f"C{index}" for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # C7 is grey


def plot_score(
    rows: Sequence[Measurement], score: str, outputs: Outputs, names: Sequence[str]
) -> None:
    """Save the plot under each name, in the format of its suffix.

    The legend names each row, since labels beside the points would collide near 1x. A vertical
    bar is the interval of the change, drawn around the score.
    """
    from matplotlib import rc_context  # the rest of a study needs only torch
    from matplotlib.figure import Figure

    rows = [r for r in rows if score in r.scores and math.isfinite(r.speed_up.median)]
    labels = ["\n".join(wrap_name(row.name, LABEL_WIDTH)) for row in rows]
    height = max(3.6, 0.5 + sum(0.2 + 0.14 * text.count("\n") for text in labels))
    # Names stay text, even with a $, and journals refuse Type 3 fonts.
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        figure = Figure(figsize=(8.5, height), layout="constrained")
        axes = figure.add_subplot(xlabel="measured speed-up", ylabel=score)
        handles = []
        for row, style in zip(rows, _styles(rows), strict=True):
            (median, low, high), change = row.speed_up, row.scores[score]
            across = [[median - low], [high - median]]
            down = change.margin if math.isfinite(change.margin) else 0
            bars = axes.errorbar(median, change.score, down, across, elinewidth=0.7, **style)
            handles.append(bars[0])
        controls = [row for row in rows if row.family in _COLOURS]
        curve = sorted((row.speed_up.median, row.scores[score].score) for row in controls)
        if any(row.family == SMALLER_INPUT for row in rows):
            axes.plot(*zip(*curve, strict=True), color="grey", linestyle="--", linewidth=1)
        axes.grid(alpha=0.3)
        figure.legend(handles, labels, loc="outside right upper", fontsize=8, frameon=False)
        for name in names:
            with outputs.writing(name) as scratch:
                figure.savefig(scratch, dpi=150)


def _styles(rows: Sequence[Measurement]) -> Iterator[dict[str, Any]]:
    """A family in one stage has a colour, and each row of a colour has its own marker."""
    colours = defaultdict[object, str](cycle(_OTHER_COLOURS).__next__)
    shapes = defaultdict[str, Any](lambda: cycle(product(FILLS, MARKERS)))
    for row in rows:
        colour = _COLOURS.get(row.family) or colours[row.family, row.columns.get("STAGE")]
        fill, marker = next(shapes[colour])
        yield {"color": colour, "marker": marker, "fillstyle": fill, "ls": ""}
