"""Timing a model's ladder of settings until one is just fast enough."""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.accelerating.examples import call, noise_pass
from token_adapter.accelerating.ladders import ladder, main_stage, nearest_loss
from token_adapter.calibrating import calibrate, evaluating
from token_adapter.errors import InputError
from token_adapter.hosts.calibration import PACKAGED, Calibration, load_calibration
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.folding import check_weights
from token_adapter.hosts.modules import MergesQueries
from token_adapter.hosts.signatures import first_difference
from token_adapter.measure.timing import clock
from token_adapter.ops import int8
from token_adapter.ops.linear import set_precision
from token_adapter.patching import Model, apply_spans, remove, setting_of
from token_adapter.setting_file import OWN_INT8

logger = logging.getLogger(__name__)

FEWEST_PASSES, MOST_PASSES, ENOUGH_SECONDS = 3, 30, 1.0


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
    backbone, before = find_backbone(model), setting_of(model)
    was_int8 = [module for module in model.modules() if OWN_INT8 in vars(module)]
    try:
        with evaluating(remove(model)):
            _choose(model, backbone, speedup, list(photos), importance, precision, calibration)
    except BaseException:
        remove(model)
        _use_int8(was_int8)
        apply_spans(model, *before)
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
    apply_spans(model, [], every_block=getattr(model, "borrows_blocks", False))
    as_it_came = _seconds(run)
    if precision == "int8":
        _use_int8([part for part in _int8_parts(model, backbone) if not int8.is_enabled(part)])

    @cache
    def gain(rung: int) -> float:
        apply_spans(model, rungs[rung], 0.0, calibration, every_block=True)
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
    apply_spans(model, rungs[rung], 0.0, calibration, every_block=True)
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


def _int8_parts(model: nn.Module, backbone: Backbone) -> list[nn.Module]:
    encoders = [m.stack() for m in model.modules() if isinstance(m, MergesQueries)]
    return [block for stack in (*backbone.stages, *encoders) for block in stack]


def _use_int8(parts: Sequence[nn.Module]) -> None:
    for part in parts:
        if any(weight.dtype != torch.float32 for weight in part.parameters()):
            raise InputError("int8 needs a model in float32")
        set_precision(part, torch.int8)
        vars(part)[OWN_INT8] = True


def _seconds(run: Callable[[], object]) -> float:
    run()
    seconds: list[float] = []
    while len(seconds) < (FEWEST_PASSES if sum(seconds) > ENOUGH_SECONDS else MOST_PASSES):
        start = clock()
        run()
        seconds.append(clock() - start)
    return median(seconds)
