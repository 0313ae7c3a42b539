"""Running several settings over the same inputs, in turns, for their speed and their scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.io.resume import ResumeLog
from token_adapter.measure import timer
from token_adapter.metrics.changes import (
    CHANGES,
    ObjectChanges,
    fate_counts,
    is_burst,
    summarise_changes,
)
from token_adapter.metrics.intervals import Change, Spread, paired_change, resampling, speed_up
from token_adapter.metrics.metric import Metric, Tally, same, tallies_from_json, tallies_to_json


@dataclass(eq=False)
class Entrant:
    """One way from an input to an output: `finish(ready, run(ready := prepare(input)))`.

    Only `run` is timed. If `is_cold`, it gets an untimed pass first.
    """

    name: str
    run: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = same
    finish: Callable[[Any, Any], Any] = lambda ready, output: output
    family: str = ""  # its series in a plot
    is_cold: bool = True
    run_batch: Callable[[list[Any]], list[Any]] | None = None  # `run`, for several at once

    def timed(self, source: Any) -> tuple[Any, float]:
        """Return the output for one input, and the seconds that `run` took."""
        return self.timed_batch([source])[0]

    @torch.no_grad()
    def timed_batch(self, sources: Sequence[Any]) -> list[tuple[Any, float]]:
        """The same for several, each of which has an equal share of the time."""
        run = self.run_batch or (lambda batch: [*map(self.run, batch)])
        if self.is_cold:
            run([*map(self.prepare, sources)])
            self.is_cold = False
        ready = [*map(self.prepare, sources)]
        outputs, seconds = timer.timed(partial(run, ready))
        return [(output, seconds / len(ready)) for output in map(self.finish, ready, outputs)]


class Result(NamedTuple):
    """An entrant beside the unreduced model."""

    name: str
    family: str
    seconds: float  # the median
    speed_up: Spread
    scores: dict[str, Change]  # by metric
    objects: ObjectChanges | None = None


class Pass(NamedTuple):
    seconds: float
    tallies: dict[str, Tally]  # by metric


class Trial:
    """What several contenders, each under a key, made of the same images, which go by number.

    All are resampled alike, which pairs them. With a `log`, an interrupted trial goes on.
    """

    def __init__(self, metrics: Sequence[Metric] = (), log: ResumeLog | None = None) -> None:
        self.metrics, self.log = {metric.name: metric for metric in metrics}, log
        self.passes = defaultdict[str, dict[int, Pass]](dict)
        self._resampled: dict[tuple[str, str, tuple[int, ...]], Tensor] = {}
        for key, image, seconds, tallies in log.values() if log else ():
            self.passes[key][image] = Pass(seconds, tallies_from_json(tallies))

    def record(self, key: str, image: int, one: Pass) -> None:
        self.passes[key][image] = one
        if self.log is not None:
            self.log.add(f"{image} {key}", [key, image, one.seconds, tallies_to_json(one.tallies)])

    def run(
        self,
        entrants: Sequence[Entrant],
        inputs: Iterable[Any],
        label: Callable[[Any], Any] | None = None,
    ) -> list[Result]:
        """Hold the entrants, whose keys are their places, against the first, the unreduced model.

        `label(input)` is an input's truth. Without it, the first entrant's output is.
        """
        return self.run_batches(entrants, ({at: one} for at, one in enumerate(inputs)), label)

    def run_batches(
        self,
        entrants: Sequence[Entrant],
        batches: Iterable[Mapping[int, Any]],
        label: Callable[[Any], Any] | None = None,
    ) -> list[Result]:
        """The same, for inputs that go together, each under its number."""
        count, images = len(entrants), list[int]()
        for number, batch in enumerate(batches):
            images += batch
            if all(batch.keys() <= self.passes[str(place)].keys() for place in range(count)):
                continue
            # A new image size costs its first user extra, so the turns rotate.
            order = [(number + turn) % count for turn in range(count)]
            outputs = {place: entrants[place].timed_batch([*batch.values()]) for place in order}
            for at, (image, source) in enumerate(batch.items()):
                truths = self.truths(label and label(source), outputs[0][at][0], label is not None)
                for place, own in outputs.items():
                    self.record(str(place), image, Pass(own[at][1], self.tally(own[at][0], truths)))
        images.sort()
        if not images:
            raise InputError("a trial needs at least one input")
        return [
            self.result(one.name, one.family or one.name, str(place), "0", images)
            for place, one in enumerate(entrants)
        ]

    def truths(self, labels: Any, unreduced: Any, has_labels: bool) -> dict[str, Any]:
        return {
            name: labels if has_labels and not one.ignores_labels else one.as_truth(unreduced)
            for name, one in self.metrics.items()
        }

    def tally(self, output: Any, truths: Mapping[str, Any]) -> dict[str, Tally]:
        return {name: self.metrics[name].match(output, truth) for name, truth in truths.items()}

    def tallies(self, key: str, metric: str, images: Iterable[int]) -> list[Tally]:
        return [self.passes[key][image].tallies[metric] for image in images]

    def seconds(self, key: str, images: Iterable[int]) -> list[float]:
        return [self.passes[key][image].seconds for image in images]

    def change(self, key: str, against: str, metric: str, images: Sequence[int]) -> Change:
        own, other = (self._scores(one, metric, tuple(images)) for one in (key, against))
        return paired_change(own, other, len(images))

    def result(
        self, name: str, family: str, key: str, against: str, images: Sequence[int]
    ) -> Result:
        seconds = self.seconds(key, images)
        speed = speed_up(self.seconds(against, images), seconds)
        scores = {metric: self.change(key, against, metric, images) for metric in self.shown}
        changes = self.tallies(key, CHANGES, images) if CHANGES in self.metrics else None
        objects = summarise_changes(changes) if changes else None
        return Result(name, family, median(seconds), speed, scores, objects)

    def worst_images(self, key: str, against: str, metric: str, images: Sequence[int]) -> list[int]:
        """Sort `images`: bursts first, then by the objects changed, and then by `metric` alone."""
        own, once = self.metrics[metric], torch.ones(1, 1)

        def harm(image: int) -> tuple[float, ...]:
            tallies, before = (self.passes[one][image].tallies for one in (key, against))
            change = own.score([tallies[metric]], once) - own.score([before[metric]], once)
            drop = float(change.nan_to_num()) * (-1 if own.higher_is_better else 1)
            if CHANGES not in tallies:
                return (drop,)
            return is_burst(tallies[CHANGES]), sum(fate_counts(tallies[CHANGES])[1:]), drop

        return sorted(images, key=harm, reverse=True)

    @property
    def shown(self) -> list[str]:
        """The metrics of a result."""
        return [name for name in self.metrics if name != CHANGES]

    def _scores(self, key: str, metric: str, images: tuple[int, ...]) -> Tensor:
        if (key, metric, images) not in self._resampled:
            tallies, counts = self.tallies(key, metric, images), resampling(len(images))
            self._resampled[key, metric, images] = self.metrics[metric].score(tallies, counts)
        return self._resampled[key, metric, images]
