"""What a setting changed in the objects that the unreduced model finds. AP hardly shows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.metrics.ap import Objects, box_overlaps
from token_adapter.metrics.metric import Metric, Tally, joined

CHANGES = "objects changed"  # the metric's name
SAME_OBJECT_IOU = 0.5
BURST = 3  # a photo that gains more objects than this, and half as many again as it had
KEPT, LOST, GAINED = range(3)
_SIZE_NAMES, _SIZE_LIMITS = ("small", "medium", "large"), torch.tensor([32**2, 96**2])


class ObjectChanges(NamedTuple):
    """Counts at the working threshold. The breakdowns hold what was lost and gained."""

    threshold: float
    found: int  # by the unreduced model
    lost: int
    gained: int
    bursts: int  # photos
    by_class: dict[int, tuple[int, int]]
    by_size: dict[str, tuple[int, int]]


def object_changes(objects: Callable[[Any], Objects], threshold: float) -> Metric:
    """Its score is the percentage of images with a burst. Boxes are in pixels.

    A tally has each object's class, size and fate, and then the threshold.
    """

    def confident(output: Any) -> Objects:
        return objects(output)._replace(masks=None).above(threshold)

    def match(output: Any, before: Objects) -> Tally:
        after = confident(output)
        overlaps = box_overlaps(after, before) * (after.classes[:, None] == before.classes).cpu()
        fates, is_new = torch.full((len(before.classes),), LOST), []
        for row in overlaps:  # each object answers for only one other
            is_new.append(not (row * (fates == LOST) >= SAME_OBJECT_IOU).any())
            if not is_new[-1]:
                fates[(row * (fates == LOST)).argmax()] = KEPT
        new = torch.tensor(is_new, dtype=torch.bool)
        boxes = torch.cat([before.boxes.cpu(), after.boxes.cpu()[new]])
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
        classes = torch.cat([before.classes.cpu(), after.classes.cpu()[new]])
        fates = F.pad(fates, (0, int(new.sum())), value=GAINED)
        return classes, torch.bucketize(areas, _SIZE_LIMITS), fates, torch.tensor([threshold])

    def score(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
        bursts = torch.tensor([float(is_burst(tally)) for tally in tallies])
        return 100 * counts @ bursts / len(tallies)

    return Metric(CHANGES, match, score, confident, higher_is_better=False, ignores_labels=True)


def fate_counts(tally: Tally) -> list[int]:
    """Return how many objects were kept, lost and gained."""
    return tally[2].long().bincount(minlength=3).tolist()


def is_burst(tally: Tally) -> bool:
    kept, lost, gained = fate_counts(tally)
    return gained - lost > max(BURST, (kept + lost) / 2)


def summarise_changes(tallies: Sequence[Tally]) -> ObjectChanges:
    classes, sizes, fates, thresholds = joined(tallies)

    def counted(chosen: Tensor) -> tuple[int, int]:
        return int((fates[chosen] == LOST).sum()), int((fates[chosen] == GAINED).sum())

    changed_classes = classes[fates != KEPT].long().tolist()
    by_class = {index: counted(classes == index) for index in changed_classes}
    return ObjectChanges(
        round(float(thresholds[0]), 6),
        int((fates != GAINED).sum()),
        *counted(fates != KEPT),
        sum(map(is_burst, tallies)),
        dict(sorted(by_class.items(), key=lambda item: -sum(item[1]))),
        {name: counted(sizes == index) for index, name in enumerate(_SIZE_NAMES)},
    )


def object_agreement(
    first: Objects,
    second: Objects,
    overlaps: Callable[[Objects, Objects], Tensor] = box_overlaps,
    with_scores: bool = False,
) -> float:
    """Average each object's best IoU in its class, both ways, weighted by its score squared.

    `with_scores`, an IoU is lowered by the ratio of the two scores.
    """
    assert first.scores is not None and second.scores is not None
    scores, others = first.scores.cpu(), second.scores.cpu()
    weights = torch.cat([scores, others]).square()
    if not weights.any():
        return 1.0
    iou = overlaps(first, second) * (first.classes[:, None] == second.classes).cpu()
    if not iou.numel():
        return 0.0
    if with_scores:
        iou *= scores[:, None].minimum(others) / scores[:, None].maximum(others).clamp(min=1e-12)
    return float((torch.cat([iou.amax(dim=1), iou.amax(dim=0)]) * weights).sum() / weights.sum())
