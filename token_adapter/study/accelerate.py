"""`accelerate`: `tune`'s search, on whatever the user has, judged by the unreduced answers."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from torch import Tensor, nn

from token_adapter.calibration.file import PACKAGED, Calibration, first_difference, load_calibration
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import backbone_of
from token_adapter.io.photos import find_photos
from token_adapter.ops.precision import PRECISIONS
from token_adapter.patch.apply import apply_setting, checked_calibration, setting_of
from token_adapter.patch.calibrate import calibrate
from token_adapter.patch.copies import twin
from token_adapter.setting import Setting
from token_adapter.study.agreement import judge_of
from token_adapter.study.inputs import Feeder, packaged_photos
from token_adapter.study.screening import Screening, say
from token_adapter.study.search import WORTHWHILE
from token_adapter.study.trial import Measurement, Trial
from token_adapter.study.tune import Goal, Tuned, find_setting, split_images
from token_adapter.study.variants import Variants

logger = logging.getLogger(__name__)

Given = TypeVar("Given")
FEWEST_GIVEN, CALIBRATION_PHOTOS, USUAL_STAGE = 8, 40, 3


def accelerate(
    model: Given,
    speedup: float | None = None,
    photos: Sequence[Any] = (),
    importance: Callable[[Any], Tensor] | None = None,
    precision: str | None = None,
    calibration: Calibration | str | Path | None = None,
    max_drop: float | None = None,
    time_limit: float = 600,
    processor: Any = None,
) -> Given:
    """Make a model or a transformers pipeline faster here, in place, and check its answers.

    It takes the fastest setting that changes them by at most `max_drop`, or the gentlest such
    setting that reaches `speedup`. If there is none it raises, and changes nothing.
    `photos` are paths, PIL images or the model's inputs. With an `importance` (see `calibrate`)
    they calibrate `focus`. `precision` is the only one to try. `time_limit` is in seconds.
    `processor` prepares photos for a model that names none. Progress goes to standard error.
    """
    pipeline = None if isinstance(model, nn.Module) else model
    module = getattr(pipeline, "model", model)
    if not isinstance(module, nn.Module):
        raise InputError(f"pass a torch module or a transformers pipeline, not {type(model)}")
    if speedup is not None and not (isinstance(speedup, Real) and 1 <= speedup < math.inf):
        raise InputError(f"speedup must be a number, 1 or more, got {speedup!r}")
    backbone, feeder = backbone_of(module), Feeder(module, pipeline, processor)
    stage = min(USUAL_STAGE, len(backbone.stages)) if backbone else USUAL_STAGE
    inputs, given = _inputs(feeder, photos), checked_calibration(module, calibration)

    # Our own models scale their inputs as they prepare them.
    base = Setting(every_block=getattr(module, "borrows_blocks", False))
    unreduced = apply_setting(twin(module, castable=setting_of(module) != base), base).eval()
    say(f"Accelerating {type(module).__name__} on {len(inputs)} photos")
    variants = Variants(unreduced, feeder.call, finish=feeder.finish)
    variants.calibration = given or _calibration(module, inputs, importance, stage)
    judge = judge_of(module, inputs[0], variants.candidate(base).timed(inputs[0])[0])
    only = Setting(precision=precision).precision if precision else None
    goal = Goal(
        judge.max_drop if max_drop is None else max_drop,
        speedup if speedup != 1 else None,
        time_limit=time_limit,
        methods=["adaptive"] + ["focus"] * (variants.calibration is not None),
        left_out=[name for name in PRECISIONS if only not in (None, name)],
    )
    say(f"A setting may lose {goal.max_drop:g} of 100 in the {judge.metric.name}")
    trial = Screening(variants, inputs, judge.metric, changes=judge.changes)
    tuned = find_setting(trial, goal, stage)
    _explain(tuned, goal, base)
    present = setting_of(module)
    has_other_setting = replace(present, scale=1.0) not in (base, tuned.choice)
    if has_other_setting and _present_setting_stays(module, trial, tuned, goal):
        return model
    apply_setting(module, replace(tuned.choice, scale=present.scale), tuned.calibration)
    chosen, score = tuned.confirmed, tuned.confirmed.scores[judge.metric.name].score
    # Changed answers are worth a warning, which Python shows without any logging set up.
    logger.log(
        logging.WARNING if score < 99.99 or tuned.choice == base else logging.INFO,
        "%s: %.2fx as fast. The %s is %.1f of 100, on %d photos",
        *(chosen.name, chosen.speed_up.median, judge.metric.name, score, chosen.images),
    )
    return model


def _inputs(feeder: Feeder, photos: Any) -> list[Any]:
    """A folder stands for its photos. Too few photos are joined by ours, where it can take them."""
    listed = [photos] if isinstance(photos, str | os.PathLike | Image.Image) else list(photos)
    given: list[Any] = []
    for photo in listed:
        given += find_photos([Path(photo)]) if isinstance(photo, str | os.PathLike) else [photo]
    are_inputs = any(isinstance(photo, Tensor | tuple | Mapping) for photo in given)
    if len(given) < FEWEST_GIVEN and not are_inputs:
        given += packaged_photos()
    return [feeder.input_of(photo) for photo in given]


def _calibration(
    model: nn.Module, inputs: list[Any], importance: Any, stage: int
) -> Calibration | None:
    """Return one that is made of enough photos, or the packaged one for these weights."""
    if importance or (hasattr(model, "importance") and len(inputs) >= CALIBRATION_PHOTOS):
        searched, _ = split_images(len(inputs))
        return calibrate(model, (inputs[image] for image in searched), importance, stage)
    packaged = map(load_calibration, sorted(PACKAGED.rglob("*.calibration.safetensors")))
    return next(
        (fitted for fitted in packaged if not first_difference(model, fitted.signatures)), None
    )


def _present_setting_stays(model: nn.Module, trial: Screening, tuned: Tuned, goal: Goal) -> bool:
    """Whether the setting that `model` came with is faster than the new one. Then it must hold."""
    variants, present = trial.variants, setting_of(model)
    candidates = [*map(variants.candidate, (trial.base, tuned.choice))]
    candidates.append(
        variants.candidate(replace(present, scale=trial.base.scale), twin(model).eval())
    )
    metrics = [*trial.metrics.values()]
    _, new, earlier = Trial(metrics).run(candidates, (trial.inputs[image] for image in tuned.worst))
    drop = -earlier.scores[trial.metric.name].change
    if earlier.seconds >= new.seconds:
        return False
    if drop > (goal.max_drop or 0) or (earlier.objects and earlier.objects.bursts):
        raise InputError(
            f"the model's present setting ({present.name}) is faster than any that holds, but "
            f"loses {drop:.1f} of the {trial.metric.name}: call token_adapter.remove(model) first"
        )
    say(f"The model keeps its present setting ({present.name}), which is faster and holds too.")
    return True


def _explain(tuned: Tuned, goal: Goal, base: Setting) -> None:
    """Print a line for each setting that the search ran, and then the reason for its choice."""
    chosen, budget = tuned.confirmed, goal.max_drop or 0
    say("speed-up    loss  photos  setting: verdict")
    for tried in tuned.tried:
        figures = f"{tried.speed_up.median:7.2f}x {_loss(tried):7.2f} {tried.images:7d}"
        say(f"{figures}  {tried.name}: {_verdict(tried, tuned, budget)}")
    if tuned.choice == base:
        say(f"Nothing is changed, since no setting that loses at most {budget:g} was faster.")
        return
    kind = f"gentlest setting that reaches {goal.speedup:g}x and" if goal.speedup else ""
    say(
        f"Chose {chosen.name}, the {kind or 'fastest setting that'} loses at most {budget:g}. "
        f"Checked again on {chosen.images} photos, it is {chosen.speed_up.median:.2f}x as fast "
        f"and loses {_loss(chosen):.2f}."
    )


def _loss(measurement: Measurement) -> float:
    (score,) = measurement.scores.values()
    return 0.0 - score.change  # never -0.0


def _verdict(tried: Measurement, tuned: Tuned, budget: float) -> str:
    speeds = {other.name: other.speed_up.median for other in tuned.tried}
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
    if tried.speed_up.median <= speeds.get(tuned.confirmed.name, 1.0):
        return "slower than the choice"
    return "too close to the choice, or to the bound, to be sure of"
