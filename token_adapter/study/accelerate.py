"""Timing a model's ladder of settings until one is just fast enough."""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from token_adapter.calibration.file import (
    PACKAGED,
    Calibration,
    check_weights,
    first_difference,
    load_calibration,
)
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.measure.timer import time_in_turns
from token_adapter.patch.apply import Model, applied_to, apply_setting
from token_adapter.patch.calibrate import calibrate, evaluating
from token_adapter.setting import Setting
from token_adapter.study.examples import call, noise_pass
from token_adapter.study.ladders import ladder, main_stage, nearest_loss

logger = logging.getLogger(__name__)


def accelerate(
    model: Model,
    speedup: float,
    photos: Sequence[Any] = (),
    importance: Callable[[Any], Tensor] | None = None,
    precision: str = "fp32",
    calibration: Calibration | str | Path | None = None,
) -> Model:
    """Make `model` `speedup` times as fast here, reducing no more than that needs. Works in place.

    `photos` are inputs of the model. The first is timed, and with an `importance` (see `calibrate`)
    all of them calibrate `focus`. A wish that is out of reach raises, and changes nothing.
    """
    if isinstance(speedup, bool) or not isinstance(speedup, Real) or not 1 <= speedup < math.inf:
        raise InputError(f"speedup must be a number, 1 or more, got {speedup!r}")
    if precision not in ("fp32", "int8"):
        raise InputError(f"precision must be fp32 (as it is) or int8, got {precision!r}")
    backbone, before = find_backbone(model), applied_to(model)
    try:
        with evaluating(model):
            _choose(model, backbone, speedup, list(photos), importance, precision, calibration)
    except BaseException:
        apply_setting(model, *before)
        raise
    return model


def _choose(
    model: nn.Module,
    backbone: Backbone,
    speedup: float,
    photos: list[Any],
    importance: Callable[[Any], Tensor] | None,
    precision: str,
    given: Calibration | str | Path | None,
) -> None:
    run, timed = (
        (partial(call, model, photos[0]), "the first photo")
        if photos
        else noise_pass(model, backbone)
    )
    calibration = load_calibration(given) if isinstance(given, str | Path) else given
    if calibration is not None:
        check_weights(model, calibration)
    elif photos and (importance or hasattr(model, "importance")):
        calibration = calibrate(model, photos, importance, main_stage(backbone))
    else:
        calibration = _packaged(model)
    spans = ladder(backbone, calibration is not None)
    rungs = [[], *([span] for span in spans if not calibration or calibration.serves(span))]
    apply_setting(model, Setting(every_block=getattr(model, "borrows_blocks", False)))
    as_it_came = _seconds(run)

    @cache
    def gain(rung: int) -> float:
        apply_setting(
            model, Setting(tuple(rungs[rung]), 0.0, precision, every_block=True), calibration
        )
        return as_it_came / _seconds(run)

    rung = 0 if gain(0) >= speedup else bisect_left(range(len(rungs)), speedup, lo=1, key=gain)
    if rung == len(rungs):
        advice = 'precision="int8" on a CPU, ' * (precision != "int8")
        advice += "photos and an importance to calibrate on, " * (not photos)
        raise InputError(
            f"{speedup:g}x is out of reach here: the fastest setting gives {gain(rung - 1):.2f}x. "
            f"Try {advice}a smaller input, or `tune`, which searches more"
        )
    reached, cost = gain(rung), "no token is removed"
    apply_setting(model, Setting(tuple(rungs[rung]), 0.0, precision, every_block=True), calibration)
    for span in rungs[rung]:
        loss = nearest_loss(backbone.host.layout, span.method, reached / gain(0))
        cost = f"{reached / gain(0):.2f}x from {span}. Check it on your data: {loss}"
    # A loss of accuracy is worth a warning, which Python shows without any logging set up.
    logger.log(
        logging.WARNING if rung else logging.INFO,
        "%.2fx, timed on %s: %.2fx from the tuned blocks in %s, and %s",
        *(reached, timed, gain(0), precision, cost),
    )


def _packaged(model: nn.Module) -> Calibration | None:
    known = map(load_calibration, sorted(PACKAGED.rglob("*.calibration.safetensors")))
    return next((one for one in known if not first_difference(model, one.signatures)), None)


def _seconds(run: Callable[[], object]) -> float:
    return time_in_turns({"": run}, 5)[""].median
