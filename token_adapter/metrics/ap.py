"""COCO's and LVIS's average precision, from matches that are made once and then resampled."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from token_adapter.metrics.metric import Metric, Tally, image_numbers, joined, same

IOU_THRESHOLDS = [0.5 + step * ((0.95 - 0.5) / 9) for step in range(10)]  # rounded as COCO's are
SIZES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}  # in pixels
# A detection's outcome has a bit for each size and IoU threshold.
_STEPS = len(IOU_THRESHOLDS)
_EVERY_SIZE = sum(1 << _STEPS * index for index in range(len(SIZES)))
MOST_PER_CLASS = 100
MOST_FEDERATED = 300  # in an image, of all classes
VALUES_AT_ONCE = 2**18  # stays in the cache


class Federated(NamedTuple):
    """What LVIS knows of an image's classes. One that is neither labelled nor absent is unknown."""

    absent: Collection[int]
    partly_labelled: Collection[int]


class Objects(NamedTuple):
    """One image's detections, which have scores, or its labels, which may have crowds."""

    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4): x0, y0, x1, y1
    scores: Tensor | None = None
    crowds: Tensor | None = None  # (n,), boolean
    masks: Sequence[Any] | None = None  # in whatever form the overlap function reads
    areas: Tensor | None = None  # (n,), where they are not the boxes'
    federated: Federated | None = None  # of labels that are scored by LVIS's rules

    @property
    def is_crowd(self) -> Tensor:
        return torch.zeros_like(self.classes).bool() if self.crowds is None else self.crowds.bool()

    def pixel_areas(self) -> list[float]:
        sides = self.boxes[:, 2:].double() - self.boxes[:, :2]
        return (sides.prod(dim=1) if self.areas is None else self.areas).tolist()

    def size_bits(self) -> list[int]:
        """Return, for each object, the bits of all the sizes that it counts as."""
        areas = np.maximum(self.pixel_areas(), 0)[:, None]
        least, most = np.transpose(list(SIZES.values()))
        bits = (1 << _STEPS) - 1 << _STEPS * np.arange(len(SIZES))
        return (((least <= areas) & (areas <= most)) @ bits).tolist()

    def above(self, threshold: float) -> Objects:
        assert self.scores is not None
        kept = (self.scores >= threshold).nonzero()[:, 0]
        masks = None if self.masks is None else [self.masks[index] for index in kept.tolist()]
        areas = None if self.areas is None else self.areas[kept]
        return Objects(self.classes[kept], self.boxes[kept], self.scores[kept], None, masks, areas)


def box_overlaps(detected: Objects, truth: Objects) -> Tensor:
    """Return IoU (detected, truth). With a crowd, it is the share of the detection inside it."""
    first, second = detected.boxes.cpu().double()[:, None], truth.boxes.cpu().double()[None]
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    shared = sides.clamp(min=0).prod(dim=2)
    area, other_area = ((boxes[..., 2:] - boxes[..., :2]).prod(dim=2) for boxes in (first, second))
    union = torch.where(truth.is_crowd.cpu(), area, area + other_area - shared)
    return (shared / union).nan_to_num()


def average_precision(
    objects: Callable[[Any], Objects] = same,
    threshold: float = 0.3,
    name: str = "box AP",
    overlaps: Callable[[Objects, Objects], Tensor] = box_overlaps,
) -> Metric:
    """AP of `objects(output)` against labels that are `Objects`.

    Without labels, the truth is the unreduced model's detections that reach `threshold`.
    """

    def match(output: Any, truth: Objects) -> Tally:
        detected = objects(output)
        return match_objects(detected, truth, overlaps(detected, truth))

    return Metric(name, match, resampled_ap, lambda output: objects(output).above(threshold))


def match_objects(
    detected: Objects, truth: Objects, overlaps: Tensor, most: int = MOST_PER_CLASS
) -> Tally:
    """Match greedily, best score first, at each size and IoU threshold.

    Returns the detections' classes and scores, the bits at which each is a hit and at which it is
    ignored, and then the labels' classes and the bits at which each counts.
    """
    assert detected.scores is not None
    classes, scores, crowds = detected.classes.cpu(), detected.scores.cpu(), truth.is_crowd.tolist()
    if not scores.isfinite().all():
        raise FloatingPointError("the model's scores are not finite")
    close = (overlaps >= IOU_THRESHOLDS[0]) & (classes[:, None] == truth.classes.cpu())
    options = defaultdict[int, list[tuple[float, int]]](list)
    for (row, label), iou in zip(close.nonzero().tolist(), overlaps[close].tolist(), strict=True):
        options[row].append((iou, label))
    counted = [0 if crowd else bits for bits, crowd in zip(truth.size_bits(), crowds, strict=True)]
    categories, sizes, taken = classes.tolist(), detected.size_bits(), [0] * len(crowds)
    kept, hits, ignored = _scored_rows(detected, truth, most), [], []
    excused = truth.federated.partly_labelled if truth.federated else ()
    for row in kept:
        hit = matched = 0
        for counts in (True, False):  # a label that counts goes before one that does not
            for iou, label in sorted(options[row], reverse=True):
                reached = ((1 << bisect_right(IOU_THRESHOLDS, iou)) - 1) * _EVERY_SIZE
                won = reached & ~matched & ~taken[label]
                won &= counted[label] if counts else ~counted[label]
                taken[label] |= 0 if crowds[label] else won
                matched |= won
                hit |= won if counts else 0
        hits.append(hit)
        may_be_wrong = 0 if categories[row] in excused else sizes[row]
        ignored.append((matched | ~may_be_wrong) & ~hit & ((1 << _STEPS) - 1) * _EVERY_SIZE)
    hit_bits, ignored_bits, label_bits = map(torch.LongTensor, (hits, ignored, counted))
    return classes[kept], scores[kept], hit_bits, ignored_bits, truth.classes.cpu(), label_bits


def _scored_rows(detected: Objects, truth: Objects, most: int) -> list[int]:
    """Return the detections that count, best first."""
    assert detected.scores is not None
    ranked = detected.scores.cpu().argsort(descending=True, stable=True)
    categories = detected.classes.tolist()
    if truth.federated:
        known = {*truth.federated.absent, *truth.classes.tolist()}
        areas, best = detected.pixel_areas(), ranked[:MOST_FEDERATED].tolist()
        return [row for row in best if categories[row] in known and areas[row] > 0]
    seen, rows = Counter[int](), []
    for row in ranked.tolist():
        seen[categories[row]] += 1
        if seen[categories[row]] <= most:
            rows.append(row)
    return rows


def resampled_ap(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
    """Return AP, 0 to 100, for each row of `counts` (R, images). It is NaN with no labels."""
    return _precisions(tallies, counts, 0)[1].mean(dim=2).nanmean(dim=0)


def ap_summary(tallies: Sequence[Tally]) -> tuple[dict[str, float], dict[int, float]]:
    """Return COCO's six figures, and AP by class."""
    once = torch.ones(1, len(tallies), dtype=torch.float64)
    (classes, values), *by_size = (_precisions(tallies, once, size) for size in range(len(SIZES)))
    parts = {"AP": values, "AP50": values[..., 0], "AP75": values[..., 5]}
    parts |= {f"AP{size}": aps for size, (_, aps) in zip([*SIZES][1:], by_size, strict=True)}
    by_class = dict(zip(classes, values.mean(dim=(1, 2)).tolist(), strict=True))
    return {name: float(part.nanmean()) for name, part in parts.items()}, by_class


def _precisions(tallies: Sequence[Tally], counts: Tensor, size: int) -> tuple[list[int], Tensor]:
    """Return the labelled classes, and their AP (K, R, thresholds) at one of `SIZES`."""
    classes, scores, hits, ignored, labels, counted = joined(tallies)
    ranked = scores.argsort(descending=True, stable=True)
    classes, images = classes[ranked], image_numbers(tallies)[ranked]
    hits, ignored, counted = (
        bits.long() >> _STEPS * size & (1 << _STEPS) - 1
        for bits in (hits[ranked], ignored[ranked], counted)
    )
    labels, label_images = labels[counted > 0], image_numbers(tallies, part=4)[counted > 0]
    categories = labels.long().unique().tolist()
    values = torch.empty(len(categories), len(counts), _STEPS, dtype=torch.float64)
    for index, category in enumerate(categories):
        rows = (classes == category).nonzero()[:, 0]
        labelled = counts[:, label_images[labels == category]].sum(dim=1).double()
        area = _area(counts, images[rows], hits[rows], ignored[rows], labelled.clamp(min=1))
        values[index] = 100 * area.where(labelled[:, None] > 0, torch.nan)
    return categories, values


def _area(
    counts: Tensor, images: Tensor, hits: Tensor, ignored: Tensor, labelled: Tensor
) -> Tensor:
    """Return one class's AP (R, thresholds), from its ranked detections and its label counts (R,).

    Precision peaks at hits, so the other detections enter only through a running total.
    """
    marked = (hits | ignored).nonzero()[:, 0]
    if not len(marked):
        return labelled.new_zeros(len(labelled), _STEPS)
    images, shifts = images[: int(marked[-1]) + 1], torch.arange(_STEPS)[:, None]
    is_hit, is_ignored = ((bits[marked] >> shifts & 1).float() for bits in (hits, ignored))
    step, areas = max(1, VALUES_AT_ONCE // is_hit.numel()), []
    for rows, total in zip(counts.split(step), labelled.split(step), strict=True):
        weights = rows.index_select(1, images)
        above, weights = weights.cumsum(dim=1)[:, None, marked], weights[:, None, marked]
        true_positives = (weights * is_hit).cumsum(dim=2)  # (rows, thresholds, marked)
        precision = true_positives / (above - (weights * is_ignored).cumsum(dim=2)).clamp_(min=1)
        best_later = precision.flip(2).cummax(dim=2).values.flip(2)
        # How many of the recalls 0, 0.01, ..., 1 so many hits reach, with COCO's rounding.
        recalls = torch.arange(int(true_positives.max()) + 1) / total[:, None]
        levels = torch.bucketize(recalls, torch.arange(101).double() * 0.01, right=True).float()
        reached = levels.gather(1, true_positives.flatten(1).long()).view_as(true_positives)
        gained = reached.diff(dim=2, prepend=torch.zeros_like(reached[..., :1]))
        areas.append((best_later * gained).sum(dim=2).double() / 101)
    return torch.cat(areas)
