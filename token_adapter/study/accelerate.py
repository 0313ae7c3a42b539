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

from token_adapter.calibration.file import (
    PACKAGED,
    Calibration,
    check_weights,
    first_difference,
    load_calibration,
)
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import find_backbone
from token_adapter.io.photos import find_photos
from token_adapter.ops.precision import PRECISIONS
from token_adapter.patch.apply import apply_setting, setting_of
from token_adapter.patch.calibrate import calibrate
from token_adapter.patch.copies import twin
from token_adapter.setting import Setting
from token_adapter.study.agreement import judge_of
from token_adapter.study.inputs import Feeder, packaged_photos
from token_adapter.study.screening import Screening
from token_adapter.study.trial import Trial
from token_adapter.study.tune import Goal, Tuned, find_setting, split_images
from token_adapter.study.variants import Variants

logger = logging.getLogger(__name__)

Given = TypeVar("Given")
FEWEST_GIVEN, CALIBRATION_PHOTOS = 8, 40
_LATE = ". Time ran out, so a faster setting may hold too: raise time_limit"


def accelerate(
    model: Given,
    speedup: float | None = None,
    photos: Sequence[Any] = (),
    importance: Callable[[Any], Tensor] | None = None,
    precision: str | None = None,
    calibration: Calibration | str | Path | None = None,
    max_drop: float | None = None,
    time_limit: float = 600,
) -> Given:
    """Make a model or a transformers pipeline faster here, in place, and check its answers.

    It takes the fastest setting that changes them by at most `max_drop`, or the gentlest such
    setting that reaches `speedup`. If there is none it raises, and changes nothing.
    `photos` are paths, PIL images or the model's inputs. With an `importance` (see `calibrate`)
    they calibrate `focus`. `precision` is the only one to try. `time_limit` is in seconds.
    """
    pipeline = None if isinstance(model, nn.Module) else model
    module = getattr(pipeline, "model", model)
    if not isinstance(module, nn.Module):
        raise InputError(f"pass a torch module or a transformers pipeline, not {type(model)}")
    if speedup is not None and not (isinstance(speedup, Real) and 1 <= speedup < math.inf):
        raise InputError(f"speedup must be a number, 1 or more, got {speedup!r}")
    stage, feeder = min(3, len(find_backbone(module).stages)), Feeder(module, pipeline)
    inputs = _inputs(feeder, photos)

    # Our own models scale their inputs as they prepare them.
    base = Setting(every_block=getattr(module, "borrows_blocks", False))
    unreduced = apply_setting(twin(module, castable=setting_of(module) != base), base).eval()
    variants = Variants(unreduced, feeder.call, finish=feeder.finish)
    variants.calibration = _calibration(module, calibration, inputs, importance, stage)
    judge = judge_of(module, inputs[0], variants.entrant(base).timed(inputs[0])[0])
    only = Setting(precision=precision).precision if precision else None
    goal = Goal(
        judge.max_drop if max_drop is None else max_drop,
        speedup if speedup != 1 else None,
        time_limit=time_limit,
        methods=["adaptive"] + ["focus"] * (variants.calibration is not None),
        left_out=[name for name in PRECISIONS if only not in (None, name)],
    )
    trial = Screening(variants, inputs, judge.metric, changes=judge.changes)
    tuned = find_setting(trial, goal, stage)
    if replace(setting_of(module), scale=1.0) not in (base, tuned.choice) and _stays(
        module, trial, tuned, goal
    ):
        return model
    apply_setting(module, replace(tuned.choice, scale=setting_of(module).scale), tuned.calibration)
    (score,) = tuned.confirmed.scores.values()
    # Changed answers are worth a warning, which Python shows without any logging set up.
    logger.log(
        logging.WARNING if score.score < 99.99 or tuned.choice == base else logging.INFO,
        "%s: %.2fx as fast. The %s is %.1f of 100, on %d photos%s",
        *(tuned.confirmed.name, tuned.confirmed.speed_up.median, judge.metric.name, score.score),
        *(tuned.images, "" if tuned.is_searched else _LATE),
    )
    return model


def _inputs(feeder: Feeder, photos: Any) -> list[Any]:
    """A folder stands for its photos. Too few photos are joined by ours, where it can take them."""
    listed = [photos] if isinstance(photos, str | os.PathLike | Image.Image) else list(photos)
    given: list[Any] = []
    for one in listed:
        given += find_photos([Path(one)]) if isinstance(one, str | os.PathLike) else [one]
    are_inputs = any(isinstance(one, Tensor | tuple | Mapping) for one in given)
    if len(given) < FEWEST_GIVEN and not are_inputs:
        given += packaged_photos()
    return [feeder.input_of(one) for one in given]


def _calibration(
    model: nn.Module,
    given: Calibration | str | Path | None,
    inputs: list[Any],
    importance: Any,
    stage: int,
) -> Calibration | None:
    """Return the user's, or one made of enough photos, or the packaged one for these weights."""
    if given is not None:
        calibration = load_calibration(given) if isinstance(given, str | Path) else given
        check_weights(model, calibration)
        return calibration
    if importance or (hasattr(model, "importance") and len(inputs) >= CALIBRATION_PHOTOS):
        searched, _ = split_images(len(inputs))
        return calibrate(model, (inputs[image] for image in searched), importance, stage)
    known = map(load_calibration, sorted(PACKAGED.rglob("*.calibration.safetensors")))
    return next((one for one in known if not first_difference(model, one.signatures)), None)


def _stays(model: nn.Module, trial: Screening, tuned: Tuned, goal: Goal) -> bool:
    """Whether the setting that `model` came with is faster than the new one. Then it must hold."""
    variants, own = trial.variants, setting_of(model)
    entrants = [*map(variants.entrant, (trial.base, tuned.choice))]
    entrants.append(variants.entrant(replace(own, scale=trial.base.scale), twin(model).eval()))
    metrics = [*trial.metrics.values()]
    _, new, earlier = Trial(metrics).run(entrants, (trial.inputs[image] for image in tuned.worst))
    drop = -earlier.scores[trial.metric.name].change
    if earlier.seconds >= new.seconds:
        return False
    if drop > (goal.max_drop or 0) or (earlier.objects and earlier.objects.bursts):
        raise InputError(
            f"the model's present setting ({own.name}) is faster than any that holds, but loses "
            f"{drop:.1f} of the {trial.metric.name}: call token_adapter.remove(model) first"
        )
    return True
