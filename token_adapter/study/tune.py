"""From a goal to a proven setting: calibrate, search, and confirm on images kept aside."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NoReturn

from token_adapter.calibration.file import Calibration
from token_adapter.errors import InputError
from token_adapter.measure import timer
from token_adapter.patch.apply import Model, apply_setting
from token_adapter.reduction.methods import METHODS, is_calibrated
from token_adapter.setting import Setting
from token_adapter.study.candidates import AXES, SearchSpace
from token_adapter.study.screening import Screening, shown
from token_adapter.study.search import ROUNDS, AtSpeed, Search, WithinBudget
from token_adapter.study.trial import Measurement

logger = logging.getLogger(__name__)

FASTER = 1.01  # the least speed-up, timed afresh, that is worth changing a model for
KEPT_ASIDE = 0.4  # of the images
CALIBRATION_IMAGES, TIMED_IMAGES, FEWEST_TIMINGS, ENOUGH_IMAGES = 48, 12, 5, 20
FULL_SEARCH_PASSES = 1000  # about what a search costs, in passes of the unreduced model
SEARCH_SHARE, MOST_TIMED = 0.7, 6  # of the time limit; settings whose speed is checked


@dataclass(frozen=True)
class Goal:
    """A `max_drop`, a speed or both, and what may be searched. The time limit is in seconds."""

    max_drop: float | None = None
    speedup: float | None = None
    latency_ms: float | None = None
    time_limit: float | None = None
    axes: Collection[str] = AXES
    methods: Sequence[str] | None = None  # all
    left_out: Collection[str] = ()  # axes and precisions that the model cannot have

    def __post_init__(self) -> None:
        speeds = sum(speed is not None for speed in (self.speedup, self.latency_ms))
        if speeds > 1 or (not speeds and self.max_drop is None):
            raise InputError("give --max-drop, or one of --speedup and --latency-ms")
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"--max-drop must be 0 or more, got {self.max_drop}")
        for name, least in {"speedup": 1, "latency_ms": 0, "time_limit": 0}.items():
            if (value := getattr(self, name)) is not None and not least < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above {least}, got {value}")
        for given, known in ((self.axes, AXES), (self.methods or (), METHODS)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"{unknown[0]!r} is not one of {', '.join(known)}")

    def is_fast_enough(self, timed: Measurement) -> bool:
        if self.latency_ms:
            return 1000 * timed.seconds <= self.latency_ms
        return timed.speed_up.median >= (self.speedup or 1)

    def refuse(self, best: Measurement, condition: str = "") -> NoReturn:
        asked = f"{self.speedup:g}x" if self.speedup else f"{self.latency_ms:g} ms"
        raise InputError(
            f"{asked} is out of reach here: the fastest setting{condition} gives "
            f"{best.speed_up.median:.2f}x, or {1000 * best.seconds:.0f} ms ({best.name})"
        )


@dataclass(frozen=True)
class Tuned:
    choice: Setting
    calibration: Calibration | None  # what that setting needs
    confirmed: Measurement  # its score on images that the search did not see, and its time in turns
    frontier: list[Measurement]  # what lasted in the search, slowest first
    tried: list[Measurement]  # all that it ran, in that order
    warnings: list[str]
    is_searched: bool = True  # else time ran out, and `choice` is only the best so far
    is_confirmed: bool = True  # else the unseen images were too few to tell
    worst: Sequence[int] = ()  # those images, the most harmed first

    def apply(self, model: Model) -> Model:
        """Give `model` the setting, in place. Scaling its inputs by `choice.scale` is up to you."""
        return apply_setting(model, self.choice, self.calibration)


def split_images(count: int) -> tuple[list[int], list[int]]:
    """Return the images for the search, and those that are kept aside."""
    images = random.Random(0).sample(range(count), count)
    aside = math.ceil(KEPT_ASIDE * count) if count > 1 else 0
    return images[aside:], images[:aside]


def find_setting(
    trial: Screening, goal: Goal, stage: int, suggested: Sequence[Setting] = ()
) -> Tuned:
    """Spans are searched in `stage`. `suggested` are tried beside the search's own candidates."""
    if not len(trial.inputs):
        raise InputError("tuning needs at least one input")
    start, limit, warnings = timer.clock(), goal.time_limit or math.inf, list[str]()
    searched, unseen = split_images(len(trial.inputs))
    trial.screened = searched[: ROUNDS[-1][0]]
    seconds = trial.median_seconds(searched[:3])
    effort = min(1.0, limit / seconds / FULL_SEARCH_PASSES) ** 0.75  # some costs go by its square
    trial.deadline = start + SEARCH_SHARE * limit
    _require_a_score(trial, searched)

    methods = list(goal.methods or METHODS)
    space = SearchSpace(trial.variants, stage, {*goal.axes} - {*goal.left_out}, methods)
    space.precisions = [name for name in space.precisions if name not in goal.left_out]
    calibrated = [name for name in space.methods if is_calibrated(name)]
    if trial.variants.calibration is None and calibrated:
        # The last images, which the screening reaches least. Their labels play no part.
        count = 8 * math.ceil(CALIBRATION_IMAGES * effort / 8)
        loaded = (trial.load(trial.inputs, [i]) for i in shown(searched[-count:], "Calibrating"))
        try:
            trial.variants.calibrate((source for read in loaded for source in read.values()), stage)
        except InputError as error:
            warnings.append(f"{' and '.join(calibrated)} was not tried: {error}")
            space.methods = [name for name in space.methods if name not in calibrated]
    suggested = [
        setting
        for setting in space.covered(suggested)
        if all(span.method in space.methods for span in setting.spans)
        and (not setting.encoder_r or space.encoder_ratios)
        and (not setting.dec_layers or space.decoder_layers)
    ]

    confirming = unseen or searched
    timed_on = list(islice(cycle(confirming), max(FEWEST_TIMINGS, round(TIMED_IMAGES * effort))))
    needed = goal.speedup or math.inf
    if goal.latency_ms:
        needed = 1000 * trial.median_seconds(searched[:TIMED_IMAGES]) / goal.latency_ms
    search: Search
    if goal.max_drop is not None:
        search = WithinBudget(trial, space, searched, effort)
        ranked = search.run(goal.max_drop, needed, suggested)
        is_searched, trial.deadline = not trial.ran_out, start + limit
        choice, timed, used = _first_in_budget(trial, goal, ranked, confirming, timed_on, warnings)
        if not goal.is_fast_enough(timed):
            in_time = "" if is_searched else ", of those that there was time for,"
            goal.refuse(
                timed, f" that loses at most {goal.max_drop:g} of {trial.metric.name}{in_time}"
            )
    else:
        search = AtSpeed(trial, space, searched, effort)
        ranked = search.run(needed, suggested) if needed > 1 else [trial.base]
        is_searched, trial.deadline = not trial.ran_out, start + limit
        choice, timed = _first_fast_enough(search, goal, ranked, timed_on)
        used = trial.measure([choice], confirming, f"Confirming {choice.name}")
        if trial.has_bursts(choice, used):
            warnings.append(f"{choice.name} adds bursts of objects")

    confirmed = trial.measurement_of(choice, used)._replace(
        seconds=timed.seconds, speed_up=timed.speed_up
    )
    doubts = _doubts(trial, goal, choice, used, bool(unseen))
    if not is_searched:
        warnings.append(_unreached(search))
    warnings += doubts
    for warning in warnings:
        logger.warning("%s", warning)
    lasting = sorted(dict.fromkeys(search.scored), key=search.speed)
    tried = {setting: trial.measurement_of(setting, seen) for setting, seen in search.seen.items()}
    calibration = trial.variants.calibration_for(choice)
    calibration = calibration and calibration.for_setting(choice)
    worst = trial.worst_images(trial.key(choice), trial.key(trial.base), trial.metric.name, used)
    return Tuned(
        choice,
        calibration,
        confirmed,
        [tried[setting] for setting in lasting],
        list(tried.values()),
        warnings,
        is_searched,
        not doubts,
        worst,
    )


def _unreached(search: Search) -> str:
    """Say which kinds of setting a search that ran out of time never scored."""
    space, scored = search.space, search.scored
    kinds = {
        "fewer tokens": space.methods and not any(setting.spans for setting in scored),
        "the encoder": space.encoder_ratios and not any(setting.encoder_r for setting in scored),
        "the decoder": space.decoder_layers and not any(setting.dec_layers for setting in scored),
        "a smaller input": space.scales
        and all(setting.scale == search.base.scale for setting in scored),
    }
    missed = " or ".join(name for name, is_missed in kinds.items() if is_missed)
    milestone = f"any setting of {missed} was scored" if missed else "the end"
    return f"time ran out before {milestone}"


def _require_a_score(trial: Screening, images: Sequence[int]) -> None:
    for count in (3, ROUNDS[-1][0], len(images)):
        seen = trial.measure([], images[:count], "Running the model")
        if not math.isnan(trial.drop(trial.base, seen)[0]):
            return
    cause = "they have no labels" if trial.label else "the model finds nothing in them"
    raise InputError(f"{len(seen)} images give no {trial.metric.name} to tune by: {cause}")


def _first_in_budget(
    trial: Screening,
    goal: Goal,
    ranked: Sequence[Setting],
    images: Sequence[int],
    timed_on: Sequence[int],
    warnings: list[str],
) -> tuple[Setting, Measurement, Sequence[int]]:
    for choice in ranked:
        timed = trial.timed_afresh(choice, timed_on)
        if choice != trial.base and timed.speed_up.median < FASTER:
            warnings.append(f"{choice.name} was no faster when timed in turns")
            continue
        used = trial.measure([choice], images, f"Confirming {choice.name}")
        drop, _ = trial.drop(choice, used)
        is_over, has_bursts = drop > (goal.max_drop or 0), trial.has_bursts(choice, used)
        if choice == trial.base or not (is_over or has_bursts):
            return choice, timed, used
        harm = f"lost {drop:.2f}" if is_over else "added bursts of objects"
        warnings.append(f"{choice.name} {harm} on the unseen images, so they picked a gentler one")
    raise AssertionError("the unreduced model ends the list")


def _first_fast_enough(
    search: Search, goal: Goal, ranked: Sequence[Setting], timed_on: Sequence[int]
) -> tuple[Setting, Measurement]:
    """After one that falls short, only those that seemed faster than it are worth timing."""
    fastest = max(search.seen, key=search.speed, default=search.base)
    least, tried = 0.0, list[Measurement]()
    for choice in dict.fromkeys([*ranked, fastest]):
        if search.speed(choice) > least and (len(tried) < MOST_TIMED or choice == fastest):
            tried.append(search.trial.timed_afresh(choice, timed_on))
            if goal.is_fast_enough(tried[-1]):
                return choice, tried[-1]
            least = search.speed(choice)
    goal.refuse(min(tried, key=lambda timed: timed.seconds))


def _doubts(
    trial: Screening, goal: Goal, choice: Setting, used: Sequence[int], unseen: bool
) -> list[str]:
    doubts, (_, margin) = [], trial.drop(choice, used)
    if not unseen:
        doubts.append("one image is too few to tell: nothing was confirmed on unseen images")
    elif len(used) < ENOUGH_IMAGES or not math.isfinite(margin):
        doubts.append(f"{len(used)} unseen images are too few to tell what a setting loses")
    elif goal.max_drop and margin > goal.max_drop:
        needed = len(used) * (margin / goal.max_drop) ** 2 / KEPT_ASIDE
        doubts.append(
            f"{len(used)} unseen images are too few to tell a drop of {goal.max_drop:g} from none: "
            f"that takes about {math.ceil(needed)} images in all"
        )
    return doubts
