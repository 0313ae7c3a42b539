"""The IoU of maps of classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from token_adapter.metrics.metric import Metric, Tally, class_sums, same
from token_adapter.metrics.runs import pair_counts


def mean_iou(classes: Callable[[Any], Tensor] = same) -> Metric:
    """mIoU. `classes` turns an output into a map of classes, which is also what a label is."""
    return Metric(
        "mIoU", lambda output, truth: match_pixels(classes(output), truth), resampled_miou, classes
    )


def match_pixels(predicted: Tensor, truth: Tensor) -> Tally:
    """Tally the classes, and their pixels: 100 times those in both, in either, and labelled.

    Pixels whose truth is negative are ignored.
    """
    if predicted.shape != truth.shape:
        raise ValueError(f"a map of {tuple(predicted.shape)} has labels of {tuple(truth.shape)}")
    pairs = pair_counts(truth.cpu(), predicted.cpu())
    labels, predictions, pixels = (part[pairs[0] >= 0] for part in pairs)
    size = max(labels.max(initial=-1), predictions.max(initial=-1)) + 1
    both = np.bincount(labels, pixels * (labels == predictions), size)
    labelled = np.bincount(labels, pixels, size)
    union = labelled + np.bincount(predictions, pixels, size) - both
    classes = np.flatnonzero(union)
    return torch.tensor(classes), *torch.tensor(np.stack([100 * both, union, labelled]))[:, classes]


def resampled_miou(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
    _, both, union, labelled = class_sums(tallies, counts)
    return _class_ious(both, union, labelled).nanmean(dim=1)


def _class_ious(both: Tensor, union: Tensor, labelled: Tensor) -> Tensor:
    """As in Detectron2's main branch, a class that is only predicted has no IoU."""
    return (both / union).where(labelled > 0, torch.nan)


def iou_summary(tallies: Sequence[Tally]) -> tuple[dict[str, float], dict[str, dict[int, float]]]:
    """Return Detectron2's four figures, and `IoU` and `ACC` by class."""
    classes, (both,), (union,), (labelled,) = class_sums(tallies)
    iou, accuracy = _class_ious(both, union, labelled), both / labelled
    figures = {
        "mIoU": iou.nanmean(),
        "fwIoU": (iou * labelled).nansum() / labelled.sum(),
        "mACC": accuracy.nanmean(),
        "pACC": both.sum() / labelled.sum(),
    }
    by_class = {
        name: dict(zip(classes.tolist(), values.tolist(), strict=True))
        for name, values in (("IoU", iou), ("ACC", accuracy))
    }
    return {name: float(value) for name, value in figures.items()}, by_class
