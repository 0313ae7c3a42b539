"""Running several settings over the same inputs, in turns, for their speed and their scores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.measure import timing
from token_adapter.study.intervals import Change, Spread, paired_change, resampling, speed_up
from token_adapter.study.metrics import Metric, Tally, same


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

    @torch.no_grad()
    def timed(self, source: Any, finished: bool = True) -> tuple[Any, float]:
        """Return the output for one input, and the seconds that `run` took."""
        if self.is_cold:
            self.run(self.prepare(source))
            self.is_cold = False
        ready = self.prepare(source)
        start = timing.clock()
        output = self.run(ready)
        seconds = timing.clock() - start
        return self.finish(ready, output) if finished else None, seconds


class Result(NamedTuple):
    """An entrant beside the trial's first."""

    name: str
    family: str
    seconds: float  # the median
    speed_up: Spread
    scores: dict[str, Change]  # by metric


class Scoreboard:
    """Each setting's tallies on the same images. All are resampled alike, which pairs them."""

    def __init__(self, metrics: Sequence[Metric], settings: int) -> None:
        self.metrics = {metric.name: metric for metric in metrics}
        self.tallies = [{name: list[Tally]() for name in self.metrics} for _ in range(settings)]
        self._resampled: dict[tuple[int, str, int], Tensor] = {}

    def changes(self, index: int, against: int = 0) -> dict[str, Change]:
        return {
            name: paired_change(self._scores(index, name), self._scores(against, name), len(own))
            for name, own in self.tallies[index].items()
        }

    def _scores(self, index: int, name: str) -> Tensor:
        own = self.tallies[index][name]
        key = index, name, len(own)
        if key not in self._resampled:
            self._resampled[key] = self.metrics[name].score(own, resampling(len(own)))
        return self._resampled[key]


class Contest(Scoreboard):
    """A trial. The first entrant is the unreduced model, which the others are held against."""

    def __init__(self, entrants: Sequence[Entrant], metrics: Sequence[Metric] = ()) -> None:
        super().__init__(metrics, len(entrants))
        self.entrants = list(entrants)
        self.seconds: list[list[float]] = [[] for _ in entrants]

    def run(self, inputs: Iterable[Any], label: Callable[[Any], Any] | None = None) -> Contest:
        """`label(input)` is an input's truth. Without it, the first entrant's output is."""
        for source in inputs:
            self.add(source, label)
        if not self.seconds[0]:
            raise InputError("a trial needs at least one input")
        return self

    def add(self, source: Any, label: Callable[[Any], Any] | None = None) -> None:
        labels = label(source) if label else None
        # A new image size costs its first user extra, so the turns rotate.
        count, done, outputs = len(self.entrants), len(self.seconds[0]), {}
        for index in ((done + turn) % count for turn in range(count)):
            outputs[index], seconds = self.entrants[index].timed(source, bool(self.metrics))
            self.seconds[index].append(seconds)
        for name, metric in self.metrics.items():
            truth = labels if label else metric.as_truth(outputs[0])
            for index, output in outputs.items():
                self.tallies[index][name].append(metric.match(output, truth))

    def result(self, index: int, against: int = 0) -> Result:
        entrant, seconds = self.entrants[index], self.seconds[index]
        return Result(
            entrant.name,
            entrant.family or entrant.name,
            median(seconds),
            speed_up(self.seconds[against], seconds),
            self.changes(index, against),
        )

    def results(self) -> list[Result]:
        return [self.result(index) for index in range(len(self.entrants))]
