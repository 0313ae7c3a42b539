"""The control that every method has to beat: a smaller input that takes the same time."""

from __future__ import annotations

from collections.abc import Sequence

from token_adapter.setting import SMALLER_INPUT
from token_adapter.study.trial import Measurement

ANCHORS, SMALLEST_SCALE = (0.85, 0.7, 0.5), 0.2
ALIKE, COMPARABLE = 1.04, 1.1  # ratios of time: to share a control, and to be held against one


def equal_time_scales(pilot: Sequence[Measurement]) -> list[float]:
    """Return the shares of the input's sides that make the first row as fast as each other row.

    `pilot` ends with the first row's model at each of `ANCHORS`. Time is about linear in the area.
    """
    times = [1 / row.speed_up.median for row in pilot]
    slope = sum(1 - time for time in times[-len(ANCHORS) :]) / sum(1 - a**2 for a in ANCHORS)
    targets = [1.0]
    for time in sorted(times[1 : -len(ANCHORS)], reverse=True):
        if time * ALIKE <= targets[-1]:
            targets.append(time)
    areas = [max(1 - (1 - time) / slope, SMALLEST_SCALE**2) for time in targets[1:] if slope > 0]
    return [round(area**0.5, 2) for area in areas] or [ANCHORS[0]]


def control_of(index: int, rows: Sequence[Measurement]) -> int | None:
    """Return the index of the smaller input that took about as long as `rows[index]`, if any."""

    def time_ratio(control: int) -> float:
        ratio = rows[control].speed_up.median / rows[index].speed_up.median
        return max(ratio, 1 / ratio)

    controls = [control for control, row in enumerate(rows) if row.family == SMALLER_INPUT]
    if index == 0 or index in controls:
        return None
    near = [control for control in controls if time_ratio(control) <= COMPARABLE]
    return min(near, key=time_ratio, default=None)
