"""COCO's average precision, from matches that are made once and then resampled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.study.metrics import Metric, Tally, image_numbers, joined, same

IOU_THRESHOLDS = [0.5 + step * ((0.95 - 0.5) / 9) for step in range(10)]  # rounded as COCO's are
MOST_PER_CLASS = 100
VALUES_AT_ONCE = 2**18  # stays in the cache


class Objects(NamedTuple):
    """One image's detections, which have scores, or its labels, which may have crowds."""

    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4): x0, y0, x1, y1
    scores: Tensor | None = None
    crowds: Tensor | None = None  # (n,), boolean
    masks: Sequence[Any] | None = None  # in whatever form the overlap function reads

    @property
    def is_crowd(self) -> Tensor:
        return torch.zeros_like(self.classes).bool() if self.crowds is None else self.crowds.bool()

    def above(self, threshold: float) -> Objects:
        assert self.scores is not None
        kept = (self.scores >= threshold).nonzero()[:, 0]
        masks = None if self.masks is None else [self.masks[index] for index in kept.tolist()]
        return Objects(self.classes[kept], self.boxes[kept], self.scores[kept], None, masks)


def box_overlaps(found: Objects, truth: Objects) -> Tensor:
    """Return IoU (found, truth). With a crowd, it is the share of the detection inside it."""
    first, second = found.boxes.cpu().double()[:, None], truth.boxes.cpu().double()[None]
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    shared = sides.clamp(min=0).prod(dim=2)
    own, other = ((boxes[..., 2:] - boxes[..., :2]).prod(dim=2) for boxes in (first, second))
    return (shared / torch.where(truth.is_crowd.cpu(), own, own + other - shared)).nan_to_num()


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
        found = objects(output)
        return match_objects(found, truth, overlaps(found, truth))

    return Metric(name, match, resampled_ap, lambda output: objects(output).above(threshold))


def match_objects(
    found: Objects, truth: Objects, overlaps: Tensor, most: int = MOST_PER_CLASS
) -> Tally:
    """Match greedily, best score first, at each IoU threshold.

    Returns the detections' classes and scores, the thresholds at which each is a hit and at
    which it is ignored (a bit for each), and the classes of the labels that count.
    """
    assert found.scores is not None
    classes, scores, crowds = found.classes.cpu(), found.scores.cpu(), truth.is_crowd.tolist()
    if not scores.isfinite().all():
        raise FloatingPointError("the model's scores are not finite")
    close = (overlaps >= IOU_THRESHOLDS[0]) & (classes[:, None] == truth.classes.cpu())
    options: dict[int, list[tuple[bool, float, int]]] = {}
    for (row, label), iou in zip(close.nonzero().tolist(), overlaps[close].tolist(), strict=True):
        options.setdefault(row, []).append((not crowds[label], iou, label))

    kinds, seen, taken = classes.tolist(), Counter[int](), [0] * len(crowds)
    kept, hits, ignored = [], [], []
    for row in scores.argsort(descending=True, stable=True).tolist():
        seen[kinds[row]] += 1
        if seen[kinds[row]] > most:
            continue
        hit = in_crowd = 0
        for is_single, iou, label in sorted(options.get(row, ()), reverse=True):
            reached = (1 << sum(iou >= least for least in IOU_THRESHOLDS)) - 1 & ~hit
            if is_single:
                hit |= reached & ~taken[label]
                taken[label] |= reached
            else:
                in_crowd |= reached
        kept.append(row)
        hits.append(hit)
        ignored.append(in_crowd)
    bits = (torch.tensor(values, dtype=torch.int16) for values in (hits, ignored))
    return classes[kept].int(), scores[kept], *bits, truth.classes[~truth.is_crowd].int().cpu()


def resampled_ap(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
    """Return AP, 0 to 100, for each row of `counts` (R, images). It is NaN with no labels."""
    classes, scores, hits, ignored, labels = joined(tallies)
    images, label_images = image_numbers(tallies), image_numbers(tallies, part=4)
    ranked = scores.argsort(descending=True, stable=True)
    classes, images, hits, ignored = (
        part[ranked].long() for part in (classes, images, hits, ignored)
    )
    by_class = [torch.full((len(counts),), torch.nan, dtype=torch.float64)]
    for kind in labels.unique().tolist():
        own = (classes == kind).nonzero()[:, 0]
        labelled = counts[:, label_images[labels == kind]].sum(dim=1).double()
        area = _area(counts, images[own], hits[own], ignored[own], labelled.clamp(min=1))
        by_class.append(area.where(labelled > 0, torch.nan))
    return 100 * torch.stack(by_class).nanmean(dim=0)


def _area(
    counts: Tensor, images: Tensor, hits: Tensor, ignored: Tensor, labelled: Tensor
) -> Tensor:
    """Return one class's AP (R,), from its ranked detections and its number of labels (R,).

    Precision peaks at hits, so the other detections enter only through a running total.
    """
    marked = (hits | ignored).nonzero()[:, 0]
    if not len(marked):
        return torch.zeros_like(labelled)
    images, shifts = images[: int(marked[-1]) + 1], torch.arange(len(IOU_THRESHOLDS))[:, None]
    is_hit, is_ignored = ((bits[marked] >> shifts & 1).float() for bits in (hits, ignored))
    step, areas = max(1, VALUES_AT_ONCE // is_hit.numel()), []
    for rows, total in zip(counts.split(step), labelled.split(step), strict=True):
        weights = rows.index_select(1, images)
        above, weights = weights.cumsum(dim=1)[:, None, marked], weights[:, None, marked]
        found = (weights * is_hit).cumsum(dim=2)  # (rows, thresholds, marked)
        precision = found / (above - (weights * is_ignored).cumsum(dim=2)).clamp_(min=1)
        best_later = precision.flip(2).cummax(dim=2).values.flip(2)
        # How many of the recalls 0, 0.01, ..., 1 so many hits reach, with COCO's rounding.
        recalls = torch.arange(int(found.max()) + 1) / total[:, None]
        levels = torch.bucketize(recalls, torch.arange(101).double() * 0.01, right=True).float()
        reached = levels.gather(1, found.flatten(1).long()).view_as(found)
        gained = reached.diff(dim=2, prepend=torch.zeros_like(reached[..., :1]))
        areas.append((best_later * gained).sum(dim=2).double().mean(dim=1) / 101)
    return torch.cat(areas)
