"""Running several settings over the same images, in turns, for their speed and their damage."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from statistics import fmean, median
from typing import Any

import torch
from torch.nn import functional as F

from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.study.settings import Setting
from token_adapter.measure.timing import clock
from token_adapter.modeling.hook import attach
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.released.study_agreement import agreement, summarise
from token_adapter.study.feature_error import Features, Moments, mean_error


class Trial:
    """The first setting is the unreduced model, which the others are held against."""

    def __init__(self, model: MetaArch, settings: Sequence[Setting], whole_model: bool) -> None:
        self.model, self.settings, self.whole_model = model, settings, whole_model
        self._seconds: list[list[float]] = [[] for _ in settings]
        for setting in settings:  # a bad one stops the trial before it starts
            attach(model, setting.cfg)

    @torch.no_grad()
    def speed_alone(self, items: Iterable[Record]) -> list[Record]:
        for item in items:
            for index in self._turns(item):
                self._timed(index, item)
        return [self._speed(index) for index in range(len(self.settings))]

    @torch.no_grad()
    def with_labels(self, items: Iterable[Record], evaluators: Sequence[Any]) -> list[Record]:
        """Score each setting with its own one of `evaluators`."""
        for evaluator in evaluators:
            evaluator.reset()
        for item in items:
            for index in self._turns(item):
                evaluators[index].process([item], [self._timed(index, item)])
        with redirect_stdout(io.StringIO()):
            return [self._speed(i) | evaluator.evaluate() for i, evaluator in enumerate(evaluators)]

    @torch.no_grad()
    def without_labels(
        self, items: Iterable[Record], population: Iterable[Record] = ()
    ) -> list[Record]:
        """Measure the feature error and, for a whole model, the agreement of the predictions.

        Channels are standardised over `population`, or else over the items themselves.
        """
        unreduced: list[Moments] = []
        differences: list[list[Moments]] = [[] for _ in self.settings]
        agreements: list[list[float]] = [[] for _ in self.settings]
        for item in items:
            features, summaries = {}, {}
            for index in self._turns(item):
                features[index] = self._timed(index, item)
                if self.whole_model:
                    summaries[index] = summarise(features[index])
                    features[index] = self._features(self._scaled(index, item))
            reference = features[0].table()
            unreduced.append(Moments.of(reference))
            for index, own in features.items():
                differences[index].append(Moments.of(own.table(features[0]) - reference))
                if summaries:
                    agreements[index].append(agreement(summaries[0], summaries[index]))

        attach(self.model, self.settings[0].cfg)
        spread = [Moments.of(self._features(item).table()) for item in population] or unreduced
        return [
            self._speed(index)
            | {"feature_error": mean_error(differences[index], unreduced, spread)}
            | ({"agreement": fmean(agreements[index])} if self.whole_model else {})
            for index in range(len(self.settings))
        ]

    def _turns(self, item: Record) -> list[int]:
        """Order the settings for one image. A new image size costs its first user extra."""
        done, order = len(self._seconds[0]), list(range(len(self.settings)))
        if not done:  # warm up
            for index in order:
                self._timed(index, item)
                self._seconds[index].clear()
        return order[done % len(order) :] + order[: done % len(order)]

    def _timed(self, index: int, item: Record) -> Any:
        attach(self.model, self.settings[index].cfg)
        item, start = self._scaled(index, item), clock()
        result = self.model([item])[0] if self.whole_model else self._features(item)
        self._seconds[index].append(clock() - start)
        return result

    def _scaled(self, index: int, item: Record) -> Record:
        scale = self.settings[index].scale
        if scale == 1:
            return item
        size = [max(1, round(scale * side)) for side in item["image"].shape[1:]]
        image = F.interpolate(item["image"][None].float(), size, mode="bilinear", antialias=True)
        return {**item, "image": image[0], "scale": scale}

    def _features(self, item: Record) -> Features:
        images = self.model.preprocess([item]).tensor
        height, width = (item["image"].shape[axis] / images.shape[axis] for axis in (-2, -1))
        return Features(self.model.feature_maps(images), (height, width))

    def _speed(self, index: int) -> Record:
        setting, seconds = self.settings[index], self._seconds[index]
        return {
            "setting": setting.name,
            "family": setting.family,
            "TOKEN_ADAPTER": dict(setting.cfg.MODEL.TOKEN_ADAPTER),
            "input_scale": setting.scale,
            "seconds": median(seconds),
            "speed_up": median(a / b for a, b in zip(self._seconds[0], seconds, strict=True)),
        }
