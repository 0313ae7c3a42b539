"""The IoU of maps of classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from token_adapter.metrics.metric import Metric, Tally, class_sums, mean_ratio, same


def mean_iou(classes: Callable[[Any], Tensor] = same) -> Metric:
    """mIoU. `classes` turns an output into a map of classes, which is also what a label is."""
    return Metric(
        "mIoU", lambda output, truth: match_pixels(classes(output), truth), mean_ratio, classes
    )


def match_pixels(predicted: Tensor, truth: Tensor) -> Tally:
    """Tally the classes, and their pixels: 100 times those in both, in either, and labelled.

    Pixels whose truth is negative are ignored.
    """
    scored = truth.cpu() >= 0
    predicted, truth = predicted.cpu()[scored].long(), truth.cpu()[scored].long()
    size = int(max(predicted.max(), truth.max())) + 1 if len(truth) else 0
    both, labelled, found = (
        part.bincount(minlength=size) for part in (truth[truth == predicted], truth, predicted)
    )
    union = labelled + found - both
    classes = union.nonzero()[:, 0]
    return classes, 100 * both[classes], union[classes], labelled[classes]


def iou_summary(tallies: Sequence[Tally]) -> tuple[dict[str, float], dict[str, dict[int, float]]]:
    """Return Detectron2's four figures, and `IoU` and `ACC` by class."""
    classes, (both,), (union,), (labelled,) = class_sums(tallies)
    iou, accuracy = both / union, both / labelled
    figures = {
        "mIoU": iou.nanmean(),
        "fwIoU": (iou * labelled).sum() / labelled.sum(),
        "mACC": accuracy.nanmean(),
        "pACC": both.sum() / labelled.sum(),
    }
    by_class = {
        name: dict(zip(classes.tolist(), values.tolist(), strict=True))
        for name, values in (("IoU", iou), ("ACC", accuracy))
    }
    return {name: float(value) for name, value in figures.items()}, by_class
