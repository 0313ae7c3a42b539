"""The control that every method has to beat: a smaller input that takes the same time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count, cycle, islice, pairwise
from typing import Any

from token_adapter.study.trial import Entrant, Result, Trial

ANCHORS, SMALLEST_SCALE = (0.85, 0.7, 0.5), 0.2
PILOT_PASSES = 3
ALIKE, COMPARABLE = 1.04, 1.1  # ratios of time: to share a control, and to be held against one


def equal_time_scales(
    entrants: Sequence[Entrant],
    smaller: Callable[[float], Entrant],
    batches: Sequence[Sequence[Any]],
) -> list[float]:
    """Time a few passes, and return the scales at which the first entrant is as fast as the others.

    `smaller(scale)` is the first entrant on an input with that share of each side.
    """
    numbers = count()
    numbered = ({next(numbers): one for one in own} for own in islice(cycle(batches), PILOT_PASSES))
    pilot = Trial().run_batches([*entrants, *map(smaller, ANCHORS)], numbered)
    times = [1 / result.speed_up.median for result in pilot]
    curve = list(zip((1.0, *ANCHORS), (1.0, *times[len(entrants) :]), strict=True))
    targets = [1.0]
    for time in sorted(times[1 : len(entrants)], reverse=True):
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


def control_of(index: int, results: Sequence[Result], controls: Sequence[int]) -> int | None:
    """Return the one of `controls` that took about as long as `results[index]`, if any did."""

    def apart(control: int) -> float:
        ratio = results[control].speed_up.median / results[index].speed_up.median
        return max(ratio, 1 / ratio)

    near = [control for control in controls if apart(control) <= COMPARABLE]
    return min(near, key=apart, default=None) if index and index not in controls else None
