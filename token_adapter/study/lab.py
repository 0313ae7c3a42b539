"""Measuring a search's candidates, each pass at most once."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

import torch

from token_adapter.measure import timing
from token_adapter.study.choices import Choice
from token_adapter.study.intervals import FEWEST_IMAGES, Change, paired_change, resampling, speed_up
from token_adapter.study.metrics import Metric
from token_adapter.study.notebook import Measurement, Notebook
from token_adapter.study.reuse import SharedBlocks
from token_adapter.study.subject import Subject
from token_adapter.study.trial import Contest, Entrant, Result

logger = logging.getLogger(__name__)

# Wraps the images of one step, which the text describes.
Progress = Callable[[Sequence[int], str], Iterable[int]]

UNCHANGED = Choice()
_LABELS, _UNREDUCED = "labels", "unreduced"  # what a tally is held against


def logged(images: Sequence[int], text: str) -> Iterable[int]:
    logger.info("%s, on %d images", text, len(images))
    return images


class Lab:
    """Images are places in `inputs`. `label(input)` is an input's truth, if there are labels."""

    def __init__(
        self,
        subject: Subject,
        inputs: Sequence[Any],
        metric: Metric,
        label: Callable[[Any], Any] | None = None,
        notebook: Notebook | None = None,
        progress: Progress = logged,
    ) -> None:
        self.subject, self.inputs, self.metric, self.label = subject, inputs, metric, label
        self.notebook, self.progress = notebook or Notebook(), progress
        self.screened: Sequence[int] = ()  # with labels, these are held against both truths
        self.calibrated_on = 0  # images
        self.deadline, self.ran_out = math.inf, False
        self.running = UNCHANGED  # in the latest pass
        self._sign = -1 if metric.higher_is_better else 1
        self._truths: dict[int, Any] = {}
        self._shared = SharedBlocks()
        self._entrants: dict[Choice, Entrant] = {}
        self._resampled: dict[tuple[Choice, tuple[int, ...]], torch.Tensor] = {}

    def is_late(self) -> bool:
        late = timing.clock() > self.deadline
        self.ran_out |= late
        return late

    def measure(self, choices: Sequence[Choice], images: Sequence[int], text: str) -> list[int]:
        """Return the images that all of `choices` have now seen: all, unless time ran out."""
        choices = sorted({UNCHANGED: 0, **dict.fromkeys(choices)}, key=_sharing_order)
        self._entrants = {one: self._entrants[one] for one in choices if one in self._entrants}
        left = [image for image in images if not all(image in self._page(c) for c in choices)]
        for done, image in enumerate(self.progress(left, text) if left else ()):
            if len(images) - len(left) + done >= FEWEST_IMAGES // 2 and self.is_late():
                break
            source = self.inputs[image]
            labels = self.label(source) if self.label else None
            self._shared.new_image()
            for choice in choices:
                if image not in self._page(choice) or self._lacks_truth(choice, image):
                    self._run(choice, image, source, labels)
        return [image for image in images if all(image in self._page(c) for c in choices)]

    def _lacks_truth(self, choice: Choice, image: int) -> bool:
        """After resuming, the unreduced model's predictions have to be made again."""
        return choice == UNCHANGED and self._needs_truth(image) and image not in self._truths

    def _needs_truth(self, image: int) -> bool:
        return self.label is None or image in self.screened

    def _run(self, choice: Choice, image: int, source: Any, labels: Any) -> None:
        if choice not in self._entrants:
            module = self.subject.module(choice)
            self._shared.install(module, choice)
            entrant = self._entrants[choice] = self.subject.entrant(choice, module)
            # The first pass of a precision packs its weights. Medians absorb what else is slow.
            entrant.is_cold = not choice.reduces and choice.scale == 1
        self.running = choice
        self._shared.new_pass(choice)
        output, seconds = self._entrants[choice].timed(source)
        tallies = {_LABELS: self.metric.match(output, labels)} if self.label else {}
        if self._needs_truth(image):
            if choice == UNCHANGED:
                self._truths[image] = self.metric.as_truth(output)
            tallies[_UNREDUCED] = self.metric.match(output, self._truths[image])
        if image not in self._page(choice):
            measurement = Measurement(seconds + self._shared.seconds_saved, tallies)
            self.notebook.add(self._name(choice), image, measurement)

    def _name(self, choice: Choice) -> str:
        is_calibrated = self.subject.calibration_for(choice) is not None
        return f"{choice!r}, calibrated on {self.calibrated_on * is_calibrated}"

    def _page(self, choice: Choice) -> dict[int, Measurement]:
        return self.notebook[self._name(choice)]

    def seconds(self, choice: Choice, images: Sequence[int]) -> list[float]:
        return [self._page(choice)[image].seconds for image in images]

    def speed(self, choice: Choice, images: Sequence[int]) -> float:
        return speed_up(self.seconds(UNCHANGED, images), self.seconds(choice, images)).median

    def damage(self, choice: Choice, images: Sequence[int]) -> float:
        """Rank by the metric against the unreduced predictions, which few images can tell.

        Where there are none, the labels have to do.
        """
        for truth in (_UNREDUCED, _LABELS)[: 1 + bool(self.label)]:
            tallies = [self._page(choice)[image].tallies[truth] for image in images]
            score = float(self.metric.score(tallies, torch.ones(1, len(images))))
            if not math.isnan(score):
                return self._sign * score
        return 0.0

    def change(self, choice: Choice, images: Sequence[int]) -> Change:
        """Return the change of the score that counts."""
        own, reference = (self._scores(one, tuple(images)) for one in (choice, UNCHANGED))
        return paired_change(own, reference, len(images))

    def drop(self, choice: Choice, images: Sequence[int]) -> tuple[float, float]:
        """Return how much is lost, and half of that figure's interval."""
        change = self.change(choice, images)
        return self._sign * change.change, change.margin

    def _scores(self, choice: Choice, images: tuple[int, ...]) -> torch.Tensor:
        if (choice, images) not in self._resampled:
            truth = _LABELS if self.label else _UNREDUCED
            tallies = [self._page(choice)[image].tallies[truth] for image in images]
            self._resampled[choice, images] = self.metric.score(tallies, resampling(len(images)))
        return self._resampled[choice, images]

    def result(self, choice: Choice, images: Sequence[int]) -> Result:
        seconds = self.seconds(choice, images)
        speed = speed_up(self.seconds(UNCHANGED, images), seconds)
        scores = {self.metric.name: self.change(choice, images)}
        return Result(choice.name, choice.family, median(seconds), speed, scores)

    def timed_in_turns(self, choice: Choice, images: Sequence[int]) -> Result:
        """Time whole passes afresh: a search's times are pieced together, and may be old."""
        choices = dict.fromkeys((UNCHANGED, choice))
        contest = Contest([self.subject.as_shipped(one) for one in choices])
        shown = self.progress(images, f"Timing {choice.name}")
        return contest.run(self.inputs[image] for image in shown).result(len(choices) - 1)


def _sharing_order(choice: Choice) -> tuple[object, ...]:
    """The unreduced model comes first, and those that share their blocks follow each other."""
    return choice != UNCHANGED, choice.precision, -choice.scale, choice.reduces
