"""Searching for the least damaging setting that reaches a speed-up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

METHODS = ("paper", "lines", "adaptive")
RATIOS = (0.2, 0.3, 0.4, 0.5, 0.6)
RETRIES = 3


class Candidate(NamedTuple):
    """A span at the end of the stack, where reduction hurts least."""

    method: str
    ratio: float
    blocks: int


class Outcome(NamedTuple):
    candidate: Candidate
    speed_up: float
    error: float


# Takes candidates, and whether a rough timing will do.
Measure = Callable[[Sequence[Candidate], bool], list[Outcome]]


def search(measure: Measure, depth: int, target: float) -> list[Outcome]:
    """Return every candidate that was measured in full.

    The time saved is about proportional to the reduced blocks. So one rough timing of the whole
    stack predicts the shortest span for each method and ratio, and a span that falls short grows.
    """
    rough = measure([Candidate(method, r, depth) for method in METHODS for r in RATIOS], True)
    whole = {outcome.candidate[:2]: outcome for outcome in rough}
    starts = [Outcome(o.candidate._replace(blocks=0), 1, 0) for o in rough if o.speed_up >= target]
    trying = [_lengthened(start, whole[start.candidate[:2]], target) for start in starts]
    latest = measure(trying or [max(rough, key=lambda o: o.speed_up).candidate], False)
    outcomes = latest
    for _ in range(RETRIES):
        best = least_damaging(outcomes, target)
        # A longer span only does more damage, so it must start from less than the best's.
        short = [o for o in latest if o.speed_up < target and (not best or o.error < best.error)]
        trying = [
            _lengthened(o, whole[o.candidate[:2]], target)
            for o in short
            if o.candidate.blocks < depth
        ]
        if not trying:
            break
        latest = measure(trying, False)
        outcomes = outcomes + latest
    return outcomes


def least_damaging(outcomes: Sequence[Outcome], target: float) -> Outcome | None:
    enough = [outcome for outcome in outcomes if outcome.speed_up >= target]
    return min(enough, key=lambda outcome: outcome.error, default=None)


def _lengthened(short: Outcome, whole: Outcome, target: float) -> Candidate:
    """Interpolate the time between a span that falls short and the whole stack, which does not."""
    share = (1 / short.speed_up - 1 / target) / (1 / short.speed_up - 1 / whole.speed_up)
    more = math.ceil(share * (whole.candidate.blocks - short.candidate.blocks))
    return short.candidate._replace(blocks=short.candidate.blocks + more)
