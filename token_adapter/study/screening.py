"""Measuring a search's candidates: each pass at most once, and common blocks once per image."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from token_adapter.errors import InputError, SkippedFiles
from token_adapter.hosts.discovery import backbone_of
from token_adapter.io.resume import ResumeLog
from token_adapter.measure import timer
from token_adapter.metrics.changes import CHANGES, is_burst
from token_adapter.metrics.intervals import FEWEST_IMAGES, speed_up
from token_adapter.metrics.metric import Metric
from token_adapter.setting import Setting
from token_adapter.study.trial import Candidate, Measurement, Trial
from token_adapter.study.variants import Variants

MOST_BURSTS = 0.01  # as a share of the images
_FIDELITY = "against the unreduced model"  # the metric's name where it ignores the labels


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def shown(images: Sequence[int], step: str) -> Iterable[int]:
    """Name a step of the search, and show how far it is through its `images`."""
    from token_adapter.io.progress import progress  # `apply` alone needs no tqdm

    say(f"{step}, on {len(images)} images")
    return progress(images, unit="image", leave=False)


class Screening(Trial):
    """A trial that grows as a search asks. Images are indices into `inputs`."""

    def __init__(
        self,
        variants: Variants,
        inputs: Sequence[Any],
        metric: Metric,
        label: Callable[[Any], Any] | None = None,
        log: ResumeLog | None = None,
        changes: Metric | None = None,
        batches: Iterable[Sequence[int]] = (),
        skipped: SkippedFiles | None = None,
    ) -> None:
        """`changes` is `object_changes`, for a model that finds objects.

        The images of each of `batches` always run together, so that their times can be compared.
        """
        fidelity = [replace(metric, name=_FIDELITY, ignores_labels=True)] if label else []
        super().__init__([metric, *fidelity, *filter(None, [changes])], log, skipped)
        self.variants, self.inputs, self.metric, self.label = variants, inputs, metric, label
        self.base, self.reported = variants.base, [metric.name]
        self._batch_of = {image: tuple(batch) for batch in batches for image in batch}
        self.screened: Sequence[int] = ()  # with labels, these are held against both truths
        self.deadline, self.ran_out = math.inf, False
        self.running = self.base  # in the latest pass
        self._sign = -1 if metric.higher_is_better else 1
        self._truths: dict[int, dict[str, Any]] = {}  # without the labels, which are large
        self._failed: set[int] = set()
        self._shared = SharedBlocks()
        self._candidates: dict[Setting, Candidate] = {}

    def key(self, setting: Setting) -> str:
        calibration = self.variants.calibration_for(setting)
        return f"{setting!r}, calibrated on {calibration.photos if calibration else 0}"

    def is_late(self) -> bool:
        late = timer.clock() > self.deadline
        self.ran_out |= late
        return late

    def in_time(self, settings: Sequence[Setting], images: Sequence[int]) -> list[Setting]:
        """Return as many of `settings` as can see `images` before the deadline, or else one."""
        seconds = self.median_seconds(images)
        affordable = (self.deadline - timer.clock()) / (seconds * len(images))
        self.ran_out |= affordable < len(settings)
        return list(settings[: int(max(1, min(affordable, len(settings))))])

    def measure(self, settings: Sequence[Setting], images: Sequence[int], text: str) -> list[int]:
        """Return the images that all of `settings` have now seen: all that ran in time."""
        # Those that share their blocks follow each other.
        others = sorted(settings, key=lambda s: (s.precision, -s.scale, s.zoom, s.reduces))
        passes = {setting: self.passes[self.key(setting)] for setting in (self.base, *others)}
        self._candidates = {s: self._candidates[s] for s in passes if s in self._candidates}

        def is_done(image: int) -> bool:
            return all(image in by_image for by_image in passes.values())

        left = [image for image in images if not is_done(image) and image not in self._failed]
        for done, image in enumerate(shown(left, text) if left else ()):
            if len(images) - len(left) + done >= FEWEST_IMAGES and self.is_late():
                break
            if is_done(image) or image in self._failed:  # it came with an earlier batch
                continue
            batch = self._batch(image)
            labels = {index: self.label(batch[index]) for index in batch} if self.label else {}
            for setting, by_image in passes.items():
                # After resuming, the unreduced model has to give the truths again.
                if not batch.keys() <= (self._truths if setting == self.base else by_image).keys():
                    self._run(setting, batch, labels)
                    batch = {index: batch[index] for index in batch if index not in self._failed}
        if not (seen := list(filter(is_done, images))):
            raise InputError(f"{text}: none of its {len(images)} images can be run")
        return seen

    def _batch(self, image: int) -> dict[int, Any]:
        images = self._batch_of.get(image, [image])
        batch = self.load(self.inputs, (index for index in images if index not in self._failed))
        self._failed.update(set(images) - batch.keys())
        return batch

    def _run(self, setting: Setting, batch: Mapping[int, Any], labels: Mapping[int, Any]) -> None:
        if setting not in self._candidates:
            model = self.variants.model_in(setting)
            self._shared.install(model, setting)
            candidate = self._candidates[setting] = self.variants.candidate(setting, model)
            # The first pass of a precision packs its weights. Medians absorb what else is slow.
            candidate.needs_warm_up = not setting.reduces and setting.scale == self.base.scale
        self.running, key = setting, self.key(setting)
        self._shared.new_pass([*batch], setting.precision, setting.scale, setting.zoom)
        outputs = self._candidates[setting].timed_batch([*batch.values()])
        saved = self._shared.seconds_saved / len(batch)
        for image, (output, seconds) in zip(batch, outputs, strict=True):
            if self.is_failure(output):
                self._failed.add(image)
                continue
            if setting == self.base:
                self._truths[image] = {
                    name: metric.as_truth(output)
                    for name, metric in self.metrics.items()
                    if (metric.ignores_labels or not labels)
                    and (name != _FIDELITY or image in self.screened)
                }
            if image not in self.passes[key]:
                truths = {self.metric.name: labels[image]} if labels else {}
                self.record(key, image, seconds + saved, output, truths | self._truths[image])

    def median_seconds(self, images: Sequence[int]) -> float:
        """Run the unreduced model on `images`, and return its time."""
        seen = self.measure([], images, "Running the model")
        return median(self.seconds(self.key(self.base), seen))

    def speed(self, setting: Setting, images: Sequence[int]) -> float:
        before, after = (self.seconds(self.key(s), images) for s in (self.base, setting))
        return speed_up(before, after).median

    def damage(self, setting: Setting, images: Sequence[int]) -> float:
        """Rank by the metric against the unreduced predictions, which few images can tell.

        Where there are none, the labels have to do.
        """
        for name in (_FIDELITY, self.metric.name) if self.label else (self.metric.name,):
            tallies = self.tallies(self.key(setting), name, images)
            score = float(self.metric.score(tallies, torch.ones(1, len(images))))
            if not math.isnan(score):
                return self._sign * score
        return 0.0

    def drop(self, setting: Setting, images: Sequence[int]) -> tuple[float, float]:
        """Return how much of the score that counts is lost, and half of that figure's interval."""
        change = self.change(self.key(setting), self.key(self.base), self.metric.name, images)
        return self._sign * change.change, change.margin

    def has_bursts(self, setting: Setting, images: Sequence[int]) -> bool:
        """Whether too many of `images` gain a burst of objects, whatever the score says."""
        if CHANGES not in self.metrics:
            return False
        bursts = sum(map(is_burst, self.tallies(self.key(setting), CHANGES, images)))
        return bursts > MOST_BURSTS * len(images)

    def measurement_of(self, setting: Setting, images: Sequence[int]) -> Measurement:
        names = setting.name_beside(self.base), setting.family_beside(self.base)
        return self.measurement(*names, self.key(setting), self.key(self.base), images)

    def timed_afresh(self, setting: Setting, images: Sequence[int]) -> Measurement:
        """Time whole passes in turns: a search's times are pieced together, and may be old."""
        candidates = list(map(self.variants.candidate, dict.fromkeys((self.base, setting))))
        numbers = count()  # an image may come twice
        batches = (
            {next(numbers): source for source in self._batch(image).values()}
            for image in shown(images, f"Timing {setting.name}")
        )
        return Trial(skipped=self.skipped).run_batches(candidates, batches)[-1]


class SharedBlocks:
    """Holds one batch's outputs of the leading blocks, for one precision and input size."""

    def __init__(self) -> None:
        self._inputs: object = None
        # By block and call: the output, its seconds, and its tensors' versions.
        self._outputs: dict[tuple[int, int], tuple[Any, float, list[int]]] = {}
        self._calls = Counter[int]()  # a sliding window calls each block several times
        self.seconds_saved = 0.0  # in this pass

    def install(self, module: nn.Module, setting: Setting) -> None:
        """Change `module`, which has `setting` applied, to read and write the outputs kept here."""
        # The time of an unreduced setting is what the others are held against.
        if not setting.reduces or (backbone := backbone_of(module)) is None:
            return
        firsts = {backbone.stack(span.stage)[span.l_b] for span in setting.spans}
        for index, block in enumerate(block for stage in backbone.stages for block in stage):
            if block in firsts:
                break
            block.forward = partial(self._forward, block.forward, index)

    def new_pass(self, *inputs: object) -> None:
        """Drop what other `inputs` left, and all of it if the model has edited any in place."""
        is_edited = any(_versions(output) != saved for output, _, saved in self._outputs.values())
        if is_edited or inputs != self._inputs:
            self._outputs.clear()
        self._calls.clear()
        self._inputs, self.seconds_saved = inputs, 0.0

    def _forward(
        self, forward: Callable[..., Any], index: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._calls[index] += 1
        if (key := (index, self._calls[index])) in self._outputs:
            output, seconds, _ = self._outputs[key]
            self.seconds_saved += seconds
        else:
            output, seconds = timer.timed(partial(forward, *args, **kwargs))
            self._outputs[key] = output, seconds, _versions(output)
        return output


def _versions(output: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
