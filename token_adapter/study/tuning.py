"""From a wish to a proven setting: calibrate, search, and confirm on images kept aside."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any

from token_adapter.errors import InputError
from token_adapter.measure import timing
from token_adapter.patching import Model
from token_adapter.reduction.table import METHODS
from token_adapter.study.candidates import AXES, Candidates
from token_adapter.study.choices import Choice
from token_adapter.study.lab import UNCHANGED, Lab
from token_adapter.study.searching import ROUNDS, AtSpeed, Search, WithinBudget
from token_adapter.study.subject import with_precision, with_spans
from token_adapter.study.trial import Result

logger = logging.getLogger(__name__)

KEPT_ASIDE = 0.4  # of the images
CALIBRATION_IMAGES, TIMED_IMAGES, FEWEST_TIMINGS, ENOUGH_IMAGES = 48, 12, 5, 20
FULL_SEARCH_PASSES = 1000  # about what a search costs, in passes of the unreduced model
SEARCH_SHARE, MOST_TIMED = 0.7, 6  # of the time limit; settings whose speed is checked


@dataclass(frozen=True)
class Wish:
    """One of the first three, and what may be searched. The time limit is in seconds."""

    max_drop: float | None = None
    speedup: float | None = None
    latency_ms: float | None = None
    time_limit: float | None = None
    axes: Collection[str] = AXES
    methods: Sequence[str] | None = None  # all

    def __post_init__(self) -> None:
        if [self.max_drop, self.speedup, self.latency_ms].count(None) != 2:
            raise InputError("give exactly one of --max-drop, --speedup and --latency-ms")
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"--max-drop must be 0 or more, got {self.max_drop}")
        for name, least in {"speedup": 1, "latency_ms": 0, "time_limit": 0}.items():
            if (value := getattr(self, name)) is not None and not least < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above {least}, got {value}")
        for given, known in ((self.axes, AXES), (self.methods or (), METHODS)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"{unknown[0]!r} is not one of {', '.join(known)}")

    def is_fast_enough(self, timed: Result) -> bool:
        if self.latency_ms:
            return 1000 * timed.seconds <= self.latency_ms
        return timed.speed_up.median >= (self.speedup or 1)


@dataclass(frozen=True)
class Tuned:
    choice: Choice
    calibration: Any  # for this choice, or None
    confirmed: Result  # its score on images that the search did not see, and its time in turns
    images: int  # that it was confirmed on
    frontier: list[tuple[Result, int]]  # what lasted in the search, and on how many images
    warnings: list[str]

    def apply(self, model: Model) -> Model:
        """Give `model` the setting, in place. Scaling its inputs by `choice.scale` is up to you."""
        return with_spans(with_precision(model, self.choice), self.choice, self.calibration)


def find_setting(lab: Lab, wish: Wish, suggested: Sequence[Choice] = ()) -> Tuned:
    """`suggested` are tried beside the search's own candidates."""
    if not len(lab.inputs):
        raise InputError("tuning needs at least one input")
    start, limit, warnings = timing.clock(), wish.time_limit or math.inf, list[str]()
    images = random.Random(0).sample(range(len(lab.inputs)), len(lab.inputs))
    aside = math.ceil(KEPT_ASIDE * len(images)) if len(images) > 1 else 0
    searched, unseen = images[aside:], images[:aside]
    lab.screened = searched[: ROUNDS[-1][0]]
    seconds = median(lab.seconds(UNCHANGED, lab.measure([], searched[:3], "Running the model")))
    effort = min(1.0, limit / seconds / FULL_SEARCH_PASSES) ** 0.75  # some costs go by its square
    lab.deadline = start + SEARCH_SHARE * limit
    _require_a_score(lab, searched)

    methods = list(wish.methods or METHODS)
    candidates = Candidates(lab.subject, wish.axes, methods)
    calibrated = [name for name in candidates.methods if METHODS[name].calibrated]
    if calibrated or "int8" in candidates.precisions:
        # The last images, which the screening reaches least. Their labels play no part.
        count = 8 * math.ceil(CALIBRATION_IMAGES * effort / 8)
        if (failure := _calibrate(lab, searched[-count:])) and calibrated:
            warnings.append(f"{' and '.join(calibrated)} was not tried: {failure}")
            candidates.methods = [name for name in candidates.methods if name not in calibrated]
    suggested = [
        one
        for one in suggested
        if all(span.method in candidates.methods for span in one.spans)
        and (not one.encoder_r or candidates.encoder_ratios)
        and not (one.needs_calibration and {s.stage for s in one.spans} != {lab.subject.stage})
    ]

    confirming = unseen or searched
    timed_on = list(islice(cycle(confirming), max(FEWEST_TIMINGS, round(TIMED_IMAGES * effort))))
    search: Search
    if wish.max_drop is not None:
        search = WithinBudget(lab, candidates, searched, effort)
        ranked = search.run(wish.max_drop, suggested)
        lab.deadline = start + limit
        choice, timed, used = _first_in_budget(lab, wish, ranked, confirming, timed_on, warnings)
    else:
        search = AtSpeed(lab, candidates, searched, effort)
        usual = lab.measure([], searched[:TIMED_IMAGES], "Running the model")
        milliseconds = 1000 * median(lab.seconds(UNCHANGED, usual))
        target = wish.speedup or milliseconds / (wish.latency_ms or 1)
        ranked = search.run(target, suggested) if target > 1 else [UNCHANGED]
        lab.deadline = start + limit
        choice, timed = _first_fast_enough(search, wish, ranked, timed_on)
        used = lab.measure([choice], confirming, f"Confirming {choice.name}")

    confirmed = timed._replace(scores={lab.metric.name: lab.change(choice, used)})
    warnings += _doubts(lab, wish, choice, used, bool(unseen))
    for warning in warnings:
        logger.warning("%s", warning)
    lasting = sorted(dict.fromkeys(search.scored), key=search.speed)
    frontier = [(lab.result(one, search.seen[one]), len(search.seen[one])) for one in lasting]
    calibration = lab.subject.calibration_for(choice)
    if calibration is not None:
        spans = [span for span in choice.spans if METHODS[span.method].calibrated]
        calibration = calibration.for_spans(spans, encoder=bool(spans and choice.encoder_r))
    return Tuned(choice, calibration, confirmed, len(used), frontier, warnings)


def _require_a_score(lab: Lab, images: Sequence[int]) -> None:
    for count in (3, ROUNDS[-1][0], len(images)):
        seen = lab.measure([], images[:count], "Running the model")
        if not math.isnan(lab.change(UNCHANGED, seen).score):
            return
    cause = "they have no labels" if lab.label else "the model finds nothing in them"
    raise InputError(f"{len(seen)} images give no {lab.metric.name} to tune by: {cause}")


def _calibrate(lab: Lab, images: Sequence[int]) -> str | None:
    """Return the reason if it fails."""
    if not lab.subject.can_calibrate:
        return "nothing says what in the output is important"
    try:
        lab.subject.calibrate(lab.inputs[i] for i in lab.progress(images, "Calibrating"))
    except InputError as error:
        return str(error)
    lab.calibrated_on = len(images)
    return None


def _first_in_budget(
    lab: Lab,
    wish: Wish,
    ranked: Sequence[Choice],
    images: Sequence[int],
    timed_on: Sequence[int],
    warnings: list[str],
) -> tuple[Choice, Result, Sequence[int]]:
    for choice in ranked:
        timed = lab.timed_in_turns(choice, timed_on)
        if not wish.is_fast_enough(timed):
            warnings.append(f"{choice.name} was no faster when timed in turns")
            continue
        used = lab.measure([choice], images, f"Confirming {choice.name}")
        drop, _ = lab.drop(choice, used)
        if choice == UNCHANGED or not drop > (wish.max_drop or 0):
            return choice, timed, used
        warnings.append(
            f"{choice.name} lost {drop:.2f} on the unseen images, so they picked a gentler setting"
        )
    raise AssertionError("the unreduced model ends the list")


def _first_fast_enough(
    search: Search, wish: Wish, ranked: Sequence[Choice], timed_on: Sequence[int]
) -> tuple[Choice, Result]:
    """After one that falls short, only those that seemed faster than it are worth timing."""
    fastest = max(search.seen, key=search.speed, default=UNCHANGED)
    least, tried = 0.0, list[Result]()
    for choice in dict.fromkeys([*ranked, fastest]):
        if search.speed(choice) > least and (len(tried) < MOST_TIMED or choice == fastest):
            tried.append(search.lab.timed_in_turns(choice, timed_on))
            if wish.is_fast_enough(tried[-1]):
                return choice, tried[-1]
            least = search.speed(choice)
    best = min(tried, key=lambda timed: timed.seconds)
    asked = f"{wish.speedup:g}x" if wish.speedup else f"{wish.latency_ms:g} ms"
    raise InputError(
        f"{asked} is out of reach here: the fastest setting gives {best.speed_up.median:.2f}x, "
        f"or {1000 * best.seconds:.0f} ms ({best.name})"
    )


def _doubts(lab: Lab, wish: Wish, choice: Choice, used: Sequence[int], unseen: bool) -> list[str]:
    doubts, (_, margin) = [], lab.drop(choice, used)
    if lab.ran_out:
        doubts.append("the time limit cut the work short; run it again to go on")
    if not unseen:
        doubts.append("one image is too few to tell: nothing was confirmed on unseen images")
    elif len(used) < ENOUGH_IMAGES or not math.isfinite(margin):
        doubts.append(f"{len(used)} unseen images are too few to tell what a setting loses")
    elif wish.max_drop and margin > wish.max_drop:
        needed = len(used) * (margin / wish.max_drop) ** 2 / KEPT_ASIDE
        doubts.append(
            f"{len(used)} unseen images are too few to tell a drop of {wish.max_drop:g} from none: "
            f"that takes about {math.ceil(needed)} images in all"
        )
    return doubts
