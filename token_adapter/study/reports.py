"""A measurement as JSON and as text, beside the paper's table."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from token_adapter.metrics.changes import BURST
from token_adapter.metrics.intervals import Change, Spread
from token_adapter.study.trial import Measurement

OBJECTS_LEGEND = (
    "Objects that the unreduced model finds and a setting loses (-), and new ones (+). A burst is "
    f"a photo\nthat gains over {BURST}, and half as many again as it had."
)


def as_json(measurement: Measurement, class_names: Sequence[str] = ()) -> dict[str, Any]:
    saved = {
        **measurement.details,
        "setting": measurement.name,
        "family": measurement.family,
        "images": measurement.images,
        "seconds": measurement.seconds,
        "speed_up": measurement.speed_up.median,
        "speed_up_quartiles": measurement.speed_up[1:],
        "scores": _changes_as_json(measurement.scores),
        "gflops": measurement.columns.get("GFLOPs"),
        "gflops_of": measurement.columns.get("GFLOPs of"),
        "control": measurement.control,
        "over_control": _changes_as_json(measurement.over_control),
    }
    if objects := measurement.objects:
        by_class = [
            {"name": class_names[index], "lost": lost, "gained": gained}
            for index, (lost, gained) in objects.by_class.items()
        ]
        by_size = {
            size: {"lost": lost, "gained": gained}
            for size, (lost, gained) in objects.by_size.items()
        }
        saved["objects"] = objects._asdict() | {"by_class": by_class, "by_size": by_size}
    return saved


def _changes_as_json(changes: Mapping[str, Change]) -> dict[str, Any]:
    return {
        score: change._asdict() | {"within_noise": change.within_noise}
        for score, change in changes.items()
    }


def object_rows(rows: Sequence[Measurement], class_names: Sequence[str]) -> list[dict[str, Any]]:
    """Return a table of the rows that have objects. `-2 +1` is two lost and one gained."""
    shown = "-{} +{}".format
    return [
        {
            "setting": row.name,
            f"of {objects.found} objects at {objects.threshold:g}": shown(
                objects.lost, objects.gained
            ),
            "bursts": objects.bursts,
            **{size: shown(*counts) for size, counts in objects.by_size.items()},
            "most changed": ", ".join(
                f"{class_names[index]} {shown(*counts)}"
                for index, counts in list(objects.by_class.items())[:3]
            ),
        }
        for row in rows
        if (objects := row.objects)
    ]


def show_change(change: Change) -> str:
    if math.isnan(change.change):
        return "-"
    value = f"{change.change + 0:+.2f}"  # adding 0 makes -0.0 positive
    if change.within_noise is None:
        return f"{value} ?"
    return f"{value} +/-{change.margin:.2f}{' ~' if change.within_noise else ''}"


def wrap_name(name: str, width: int) -> list[str]:
    """Break a setting's name into lines, after its commas and semicolons."""
    unbreakable = re.sub(r"(?<![,;]) ", "\N{NO-BREAK SPACE}", name)
    return textwrap.wrap(unbreakable, width, break_on_hyphens=False)


def show_spread(spread: Spread) -> str:
    if spread.low == spread.high:
        return f"{spread.median:.2f}"
    return "{:.2f} ({:.2f} to {:.2f})".format(*spread)
