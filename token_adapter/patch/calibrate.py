"""Running an unreduced model on a few photos, to learn what `focus` needs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.calibration.collecting import BlockCollector, Collector, EncoderCollector
from token_adapter.calibration.file import Calibration, signatures_of
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import Backbone, backbone_of, find_encoders
from token_adapter.patch.apply import applied_to, apply_setting
from token_adapter.patch.forwards import evaluating
from token_adapter.patch.taps import plain

logger = logging.getLogger(__name__)

FEWEST_PHOTOS = 40


def calibrate(
    model: nn.Module,
    inputs: Iterable[Any],
    importance: Callable[[Any], Tensor] | None = None,
    stage: int | Iterable[int] = 3,
    run: Callable[[Callable[[Any], Tensor], Iterable[Any]], Iterable[Tensor]] = map,
) -> Calibration:
    """Fit, with no labels and no gradients, what every span of `stage` needs.

    `importance` takes one of `inputs`, runs the model on it once, and maps how much of the result
    depends on each pixel: (h, w) or (B, h, w), 0 or more, over the whole of the backbone's input.
    By default it is the model's own method of that name. `run` maps a function over the inputs,
    and may repeat or skip an input.
    """
    importance = importance or getattr(model, "importance", None)
    if not callable(importance):
        raise InputError(
            f"say what in the output of {type(model).__name__} matters: pass importance"
        )
    backbone, photos, has_importance = backbone_of(model), 0, False
    collectors = _collectors(model, backbone, [stage] if isinstance(stage, int) else stage)

    def observed(item: Any) -> Tensor:
        for collector in collectors:
            collector.activations.clear()  # a pass that failed half way has left some
        return importance(item)

    with ExitStack() as context:
        before = applied_to(model)
        context.callback(apply_setting, model, before.setting, before.calibration)
        unreduced = replace(before.setting.unreduced(), every_block=backbone is not None)
        context.enter_context(evaluating(apply_setting(model, unreduced)))
        for collector in collectors:
            collector.watch(context)
        for maps in run(observed, inputs):
            maps = plain(maps).float()
            if maps.dim() not in (2, 3) or not (maps.isfinite().all() and maps.min() >= 0):
                raise InputError("an importance is a map (h, w) of finite values, 0 or more")
            maps = maps.reshape(-1, 1, *maps.shape[-2:])
            photos, has_importance = photos + len(maps), has_importance or bool(maps.any())
            for collector in collectors:
                collector.learn(maps)
    if not photos:
        raise InputError("there is no photo to calibrate on")
    if not has_importance:
        raise InputError(f"the model finds nothing in these {photos} photos: calibrate on others")
    if photos < FEWEST_PHOTOS:
        logger.warning("calibrated on %d photos; %d to 100 lose less", photos, FEWEST_PHOTOS)
    fitted = {name: value for collector in collectors for name, value in collector.solve()}
    if not all(value.isfinite().all() for value in fitted.values()):
        raise InputError("the model's features are not finite: calibrate in fp32")
    signatures = signatures_of(model)
    staged = backbone is not None and backbone.host.is_staged
    return Calibration(fitted, signatures, photos, staged)


def _collectors(
    model: nn.Module, backbone: Backbone | None, stages: Iterable[int]
) -> list[Collector]:
    collectors: list[Collector] = []
    if backbone is not None:
        by_index = {backbone.stack_index(stage): backbone.stack(stage) for stage in stages}
        for index, blocks in by_index.items():
            collectors.append(BlockCollector(f"stack{index}", blocks, backbone))
    for encoder in find_encoders(model):
        if not encoder.host.is_interleaved:
            collectors.append(EncoderCollector(encoder))
    return collectors


def random_calibration(
    model: nn.Module, one_pass: Callable[[], object], stages: Iterable[int]
) -> Calibration:
    """Fit one pass of `model` over one image to a random importance."""

    def importance(_: None) -> Tensor:
        one_pass()
        return torch.rand(8, 8, generator=torch.Generator().manual_seed(0))

    level = logger.level
    logger.setLevel(logging.ERROR)  # more photos would not help
    try:
        return calibrate(model, [None], importance, stages)
    finally:
        logger.setLevel(level)
