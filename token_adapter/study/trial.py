"""Running several candidates over the same inputs, in turns, for their speed and their scores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.errors import Failure, InputError, SkippedFiles, attempt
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
class Candidate:
    """A way from an input to an output: `prepare` it, `run` that, and `finish` the result.

    Only `run` is timed.
    """

    name: str
    run: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = same
    finish: Callable[[Any, Any], Any] = lambda prepared, output: output
    family: str = ""  # its series in a plot
    needs_warm_up: bool = True
    run_batch: Callable[[list[Any]], list[Any]] | None = None  # `run`, for several inputs at once
    model: Any = None  # other people's code has no model or config of ours
    cfg: Any = None

    def timed(self, source: Any) -> tuple[Any, float]:
        """Return the output for one input, and the seconds that `run` took."""
        return self.timed_batch([source])[0]

    @torch.no_grad()
    def timed_batch(self, sources: Sequence[Any]) -> list[tuple[Any, float]]:
        """The same for several inputs, each of which has an equal share of the time."""
        run = self.run_batch or (lambda batch: list(map(self.run, batch)))
        if self.needs_warm_up:
            run(list(map(self.prepare, sources)))
            self.needs_warm_up = False
        prepared = list(map(self.prepare, sources))
        outputs, seconds = timer.timed(partial(run, prepared))
        finished = [
            output if isinstance(output, Failure) else self.finish(source, output)
            for source, output in zip(prepared, outputs, strict=True)
        ]
        return [(output, seconds / len(sources)) for output in finished]


class Measurement(NamedTuple):
    """A candidate beside the baseline: a row of a table, and a point of a plot."""

    name: str
    family: str
    images: int
    seconds: float  # per image
    speed_up: Spread
    scores: dict[str, Change]  # by metric
    objects: ObjectChanges | None = None
    control: str | None = None  # the smaller input that took about as long
    over_control: Mapping[str, Change] = {}
    columns: Mapping[str, Any] = {}  # the rest of its CSV row: keys, GFLOPs, published figures
    details: Mapping[str, Any] = {}  # the rest of its JSON


class Pass(NamedTuple):
    seconds: float
    tallies: dict[str, Tally]  # by metric


class Trial:
    """The passes of several candidates, each under a key, over the same numbered images.

    All are resampled alike, which pairs them. With a `log`, an interrupted trial goes on.
    An image for which a candidate returns a `Failure` is left out for all, and goes to `skipped`.
    """

    def __init__(
        self,
        metrics: Sequence[Metric] = (),
        log: ResumeLog | None = None,
        skipped: SkippedFiles | None = None,
    ) -> None:
        self.metrics, self.log = {metric.name: metric for metric in metrics}, log
        self.skipped, self.images = skipped or SkippedFiles(), list[int]()  # of the latest run
        self.reported = [name for name in self.metrics if name != CHANGES]
        self.passes = defaultdict[str, dict[int, Pass]](dict)
        self._resampled: dict[tuple[str, str, tuple[int, ...]], Tensor] = {}
        for key, image, seconds, tallies in log.values() if log else ():
            self.passes[key][image] = Pass(seconds, tallies_from_json(tallies))

    def load(self, inputs: Sequence[Any], images: Iterable[int]) -> dict[int, Any]:
        """Return these of `inputs`, which may be read only now, without those that fail."""
        sources = {
            image: attempt(f"image {image}", partial(inputs.__getitem__, image)) for image in images
        }
        return {image: source for image, source in sources.items() if not self.is_failure(source)}

    def is_failure(self, output: Any) -> bool:
        if isinstance(output, Failure):
            self.skipped.add(output)
        return isinstance(output, Failure)

    def truths(
        self, source: Any, baseline_output: Any, label: Callable[[Any], Any] | None
    ) -> dict[str, Any]:
        """Return each metric's truth for one input. Without a `label`, the baseline gives it."""
        truths = dict.fromkeys(self.metrics, label(source) if label else None)
        for name, metric in self.metrics.items():
            if metric.ignores_labels or not label:
                truths[name] = metric.as_truth(baseline_output)
        return truths

    def record(
        self, key: str, image: int, seconds: float, output: Any, truths: Mapping[str, Any]
    ) -> None:
        """Tally `output` against the truth of each metric in `truths`."""
        tallies = {name: self.metrics[name].match(output, truth) for name, truth in truths.items()}
        self.passes[key][image] = Pass(seconds, tallies)
        if self.log is not None:
            self.log.add(f"{image} {key}", [key, image, seconds, tallies_to_json(tallies)])

    def run(
        self,
        candidates: Sequence[Candidate],
        inputs: Iterable[Any],
        label: Callable[[Any], Any] | None = None,
    ) -> list[Measurement]:
        """Hold the candidates, whose keys are their indices, against the first.

        `label(input)` is an input's truth. Without it, the first candidate's output is.
        """
        batches = ({image: source} for image, source in enumerate(inputs))
        return self.run_batches(candidates, batches, label)

    def run_batches(
        self,
        candidates: Sequence[Candidate],
        batches: Iterable[Mapping[int, Any]],
        label: Callable[[Any], Any] | None = None,
    ) -> list[Measurement]:
        """The same, for inputs that are timed together, each under its number."""
        count, images = len(candidates), list[int]()
        for number, batch in enumerate(batches):
            images += batch
            if all(batch.keys() <= self.passes[str(index)].keys() for index in range(count)):
                continue
            # A new image size costs its first user extra, so the turns rotate.
            order = [(number + turn) % count for turn in range(count)]
            timed = {index: candidates[index].timed_batch([*batch.values()]) for index in order}
            for position, (image, source) in enumerate(batch.items()):
                if any(self.is_failure(outputs[position][0]) for outputs in timed.values()):
                    images.remove(image)
                    continue
                truths = self.truths(source, timed[0][position][0], label)
                for index in order:
                    output, seconds = timed[index][position]
                    self.record(str(index), image, seconds, output, truths)
        if not images:
            raise InputError("a trial needs at least one input that can be run")
        self.images = sorted(images)
        return [
            self.measurement(candidate.name, candidate.family, str(index), "0", self.images)
            for index, candidate in enumerate(candidates)
        ]

    def tallies(self, key: str, metric: str, images: Iterable[int]) -> list[Tally]:
        return [self.passes[key][image].tallies[metric] for image in images]

    def seconds(self, key: str, images: Iterable[int]) -> list[float]:
        return [self.passes[key][image].seconds for image in images]

    def change(self, key: str, baseline: str, metric: str, images: Sequence[int]) -> Change:
        after, before = (self._scores(name, metric, tuple(images)) for name in (key, baseline))
        return paired_change(after, before, len(images))

    def changes(self, key: str, baseline: str, images: Sequence[int]) -> dict[str, Change]:
        return {metric: self.change(key, baseline, metric, images) for metric in self.reported}

    def measurement(
        self, name: str, family: str, key: str, baseline: str, images: Sequence[int]
    ) -> Measurement:
        seconds, objects = self.seconds(key, images), None
        speed = speed_up(self.seconds(baseline, images), seconds)
        if CHANGES in self.metrics:
            objects = summarise_changes(self.tallies(key, CHANGES, images))
        scores = self.changes(key, baseline, images)
        return Measurement(
            name, family or name, len(images), median(seconds), speed, scores, objects
        )

    def worst_images(
        self, key: str, baseline: str, metric: str, images: Sequence[int]
    ) -> list[int]:
        """Sort `images`: bursts first, then by the objects changed, and then by `metric` alone."""
        score, once = self.metrics[metric].score, torch.ones(1, 1)
        sign = -1 if self.metrics[metric].higher_is_better else 1

        def harm(image: int) -> tuple[float, ...]:
            after, before = (self.passes[name][image].tallies for name in (key, baseline))
            change = score([after[metric]], once) - score([before[metric]], once)
            drop = sign * float(change.nan_to_num())
            if CHANGES not in after:
                return (drop,)
            _, lost, gained = fate_counts(after[CHANGES])
            return is_burst(after[CHANGES]), lost + gained, drop

        return sorted(images, key=harm, reverse=True)

    def _scores(self, key: str, metric: str, images: tuple[int, ...]) -> Tensor:
        if (key, metric, images) not in self._resampled:
            tallies, counts = self.tallies(key, metric, images), resampling(len(images))
            self._resampled[key, metric, images] = self.metrics[metric].score(tallies, counts)
        return self._resampled[key, metric, images]
