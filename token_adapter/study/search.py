"""Searching for the least damaging setting that reaches a speed-up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from token_adapter.settings import METHODS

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
    whole = measure([Candidate(method, r, depth) for method in METHODS for r in RATIOS], True)
    fastest = max(whole, key=lambda outcome: outcome.speed_up)
    trying = [c for c in (_resized(outcome, target) for outcome in whole) if c.blocks <= depth]
    outcomes = measure(trying or [fastest.candidate], False)
    short = outcomes
    for _ in range(RETRIES):
        best = least_damaging(outcomes, target)
        # A longer span only does more damage, so it must start from less than the best's.
        short = [o for o in short if o.speed_up < target and (not best or o.error < best.error)]
        longer = [_resized(o, target) for o in short if o.candidate.blocks < depth]
        if not longer:
            break
        short = measure([c._replace(blocks=min(c.blocks, depth)) for c in longer], False)
        outcomes = outcomes + short
    return outcomes


def least_damaging(outcomes: Sequence[Outcome], target: float) -> Outcome | None:
    enough = [outcome for outcome in outcomes if outcome.speed_up >= target]
    return min(enough, key=lambda outcome: outcome.error, default=None)


def _resized(outcome: Outcome, target: float) -> Candidate:
    """Return the candidate with as many blocks as its measured saving says that it needs."""
    candidate, saved = outcome.candidate, 1 - 1 / outcome.speed_up
    # A span that saved next to nothing is mostly overhead, and says little about a longer one.
    growth = min(2.0, (1 - 1 / target) / saved) if saved > 0 else 2.0
    return candidate._replace(blocks=math.ceil(candidate.blocks * growth))
