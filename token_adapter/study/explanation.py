"""What `accelerate` prints: each step as it begins, and at the end what it tried and chose."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from token_adapter.study.search import WORTHWHILE
from token_adapter.study.trial import Measurement
from token_adapter.study.tune import Goal, Tuned


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_step(photos: Sequence[int], text: str) -> Iterable[int]:
    from token_adapter.io.progress import progress  # `apply` alone needs no tqdm

    say(f"{text}, on {len(photos)} photos")
    return progress(photos, unit="photo", leave=False)


def explain(tuned: Tuned, goal: Goal) -> str:
    """Return a line for each setting that the search ran, and then the reason for its choice."""
    chosen, budget = tuned.confirmed, goal.max_drop or 0
    lines = ["speed-up    loss  photos  setting: verdict"]
    for tried in tuned.tried:
        figures = f"{tried.speed_up.median:7.2f}x {_loss(tried):7.2f} {tried.images:7d}"
        lines.append(f"{figures}  {tried.name}: {_verdict(tried, tuned, budget)}")
    lines += [f"Note: {warning}" for warning in tuned.warnings]
    holds = f"loses at most {budget:g}"
    if chosen.speed_up.median == 1:
        lines.append(f"Nothing is changed, since no setting that {holds} was faster.")
    else:
        reason = f"the fastest setting that {holds}"
        if goal.speedup:
            reason = f"the gentlest setting that reaches {goal.speedup:g}x and {holds}"
        lines.append(
            f"Chose {chosen.name}, {reason}. Checked again on {chosen.images} photos, "
            f"it is {chosen.speed_up.median:.2f}x as fast and loses {_loss(chosen):.2f}."
        )
    return "\n".join(lines)


def _loss(measurement: Measurement) -> float:
    (score,) = measurement.scores.values()
    return 0.0 - score.change


def _verdict(tried: Measurement, tuned: Tuned, budget: float) -> str:
    if tried.name == tuned.confirmed.name:
        return "chosen"
    if _loss(tried) > budget:
        return "loses too much"
    if tried.objects and tried.objects.bursts:
        return "adds bursts of objects"
    if any(warning.startswith(f"{tried.name} ") for warning in tuned.warnings):
        return "failed the last check"
    if tried.speed_up.median <= WORTHWHILE:
        return "no faster"
    speeds = {other.name: other.speed_up.median for other in tuned.tried}
    if tried.speed_up.median <= speeds.get(tuned.confirmed.name, 1.0):
        return "slower than the choice"
    return "not scored in full, as it promised too little more"
