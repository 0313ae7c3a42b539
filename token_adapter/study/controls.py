"""The control that every method has to beat: a smaller input that takes the same time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count, cycle, islice, pairwise
from typing import Any

from token_adapter.setting import SMALLER_INPUT
from token_adapter.study.trial import Candidate, Measurement, Trial

ANCHORS, SMALLEST_SCALE = (0.85, 0.7, 0.5), 0.2
PILOT_PASSES = 3
ALIKE, COMPARABLE = 1.04, 1.1  # ratios of time: to share a control, and to be held against one


def equal_time_scales(
    candidates: Sequence[Candidate],
    smaller: Callable[[float], Candidate],
    batches: Sequence[Sequence[Any]],
) -> list[float]:
    """Time a few passes, and return the scales that make the first candidate as fast as each other.

    `smaller(scale)` is the first candidate on an input with that share of each side.
    """
    numbers, passes = count(), islice(cycle(batches), PILOT_PASSES)
    numbered = ({next(numbers): source for source in batch} for batch in passes)
    pilot = Trial().run_batches([*candidates, *map(smaller, ANCHORS)], numbered)
    times = [1 / row.speed_up.median for row in pilot]
    curve = list(zip((1.0, *ANCHORS), (1.0, *times[len(candidates) :]), strict=True))
    targets = [1.0]
    for time in sorted(times[1 : len(candidates)], reverse=True):
        if time * ALIKE <= targets[-1]:
            targets.append(time)
    scales = [scale for time in targets[1:] if (scale := _scale_for(time, curve))]
    return scales or [ANCHORS[0]]


def _scale_for(time: float, curve: Sequence[tuple[float, float]]) -> float | None:
    """Time is about linear in the area. Beyond the curve, its last piece goes on."""
    pieces = list(pairwise(curve))
    (large, slow), (small, fast) = next((p for p in pieces if p[1][1] <= time), pieces[-1])
    if slow <= fast:
        return None
    area = small**2 + (large**2 - small**2) * (time - fast) / (slow - fast)
    return round(max(area, SMALLEST_SCALE**2) ** 0.5, 2)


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
