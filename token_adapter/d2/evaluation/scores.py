"""Each task's metrics of `Result`, and their figures under Detectron2's names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

import torch
from pycocotools import mask as rle
from torch import Tensor

from token_adapter.d2.data.classes import Classes
from token_adapter.d2.data.lvis import FREQUENCIES
from token_adapter.d2.modeling.result import Result
from token_adapter.errors import InputError
from token_adapter.metrics.ap import (
    MOST_PER_CLASS,
    Objects,
    ap_summary,
    box_overlaps,
    match_objects,
    resampled_ap,
)
from token_adapter.metrics.changes import object_agreement, object_changes
from token_adapter.metrics.iou import iou_summary, match_pixels, resampled_miou
from token_adapter.metrics.metric import Metric, Tally, class_sums, mean_of, mean_ratio
from token_adapter.metrics.pq import match_segments, pq_summary

# Where results.json has each score. The first that a model has is its headline.
SCORES = {
    "prompted mIoU": ("prompted", "mIoU"),
    "PQ": ("panoptic_seg", "PQ"),
    "mask AP": ("segm", "AP"),
    "box AP": ("bbox", "AP"),
    "mIoU": ("sem_seg", "mIoU"),
}
_OF_TASK = {
    "instance": ("box AP", "mask AP"),
    "detection": ("box AP",),
    "prompted": ("mask AP", "prompted mIoU"),
    "panoptic": ("PQ",),
    "semantic": ("mIoU",),
}


def score_of(name: str) -> str:
    """Return a metric's key in `SCORES`. `mask AP@300` counts 300 detections, not COCO's 100."""
    return name.partition("@")[0]


def task_metrics(
    tasks: Collection[str],
    threshold: float = 0.0,
    unlisted: Sequence[int] = (),
    most: int = MOST_PER_CLASS,
) -> list[Metric]:
    """Without labels, the unreduced model's objects that reach `threshold` stand for them.

    `unlisted` classes are not scored, and `most` detections of a class count in one image.
    """

    def confident(predicted: Any) -> Result:
        if "prompted" in tasks:  # each prompt is an object already
            return Result(predicted.objects)
        return Result(predicted.objects.above(threshold))

    def match_boxes(predicted: Any, truth: Any) -> Tally:
        pair = predicted.objects, truth.objects
        return match_objects(*pair, box_overlaps(*pair), most)

    def match_masks(predicted: Any, truth: Any) -> Tally:
        areas = _mask_areas(predicted.objects.masks)
        pair = predicted.objects._replace(areas=areas), truth.objects
        return match_objects(*pair, mask_overlaps(*pair), most)

    def listed(tally: Tally) -> Tally:
        kept = ~torch.isin(tally[0], torch.tensor(unlisted))
        return tuple(part[kept] for part in tally)

    cap = f"@{most}" if most != MOST_PER_CLASS else ""
    metrics = [
        Metric(f"box AP{cap}", match_boxes, resampled_ap, confident),
        Metric(f"mask AP{cap}", match_masks, resampled_ap, confident),
        Metric("PQ", lambda a, b: listed(match_segments(a.segments, b.segments)), mean_ratio),
        Metric("mIoU", lambda a, b: listed(match_pixels(a.classes, b.classes)), resampled_miou),
        mean_of("prompted mIoU", lambda a, b: 100 * _prompted_overlaps(a.objects, b.objects)),
    ]
    scores = {score for task in tasks for score in _OF_TASK[task]}
    return [metric for metric in metrics if score_of(metric.name) in scores]


def changes_metric(tasks: Collection[str], threshold: float) -> list[Metric]:
    """Return `object_changes`, if the model finds its objects by itself."""
    detects = {"instance", "detection"} & {*tasks}
    return [object_changes(attrgetter("objects"), threshold)] if detects else []


def summarise(name: str, tallies: Sequence[Tally], classes: Classes) -> dict[str, float]:
    """Return all the figures of the score `name`. A class that the dataset lacks has no id."""
    things = [index for index, category in enumerate(classes) if category["isthing"]]
    if name == "PQ":
        return pq_summary(tallies, things)
    if name == "prompted mIoU":
        _, total, prompts = (values.sum() for values in class_sums(tallies))
        return {"mIoU": float(total / prompts), "prompts": int(prompts)}
    if name == "mIoU":
        figures, by_class = iou_summary(tallies)
        if math.isnan(figures["pACC"]):
            raise InputError("every pixel of the label images is unlabelled")
    else:
        figures, aps = ap_summary(tallies)
        figures |= _by_frequency(aps, classes)
        if name != score_of(name):
            figures["max_detections"] = int(name.partition("@")[2])
        by_class = {"AP": aps}
    listed = {index: c for index, c in enumerate(classes) if c["id"] is not None}
    repeats = Counter(category["name"] for category in listed.values())
    for figure, values in by_class.items():
        for index, category in listed.items():
            label = category["name"]
            if repeats[label] > 1:
                label += f" (id {category['id']})"
            if category["isthing"] or figure != "AP":
                figures[f"{figure}-{label}"] = values.get(index, math.nan)
    return figures


def _by_frequency(values: Mapping[int, float], classes: Classes) -> dict[str, float]:
    """Return LVIS's AP of rare, common and frequent classes, if the labels tell those apart."""
    if not any("frequency" in category for category in classes):
        return {}
    groups = {
        f"AP{letter}": [ap for i, ap in values.items() if classes[i].get("frequency") == letter]
        for letter in FREQUENCIES
    }
    return {name: fmean(aps) if aps else math.nan for name, aps in groups.items()}


def headline_scores(results: Mapping[str, Any]) -> dict[str, float]:
    """Pick each score's main figure from `results.json`."""
    scores = {}
    for name in ("box AP", "mask AP", "PQ", "mIoU", "prompted mIoU"):
        task, figure = SCORES[name]
        if task in results:
            cap = results[task].get("max_detections")
            scores[f"{name}@{cap}" if cap else name] = results[task][figure]
    return scores


def headline(metrics: Sequence[Metric], name: str | None = None) -> Metric:
    """Return the metric called `name`, or else the one by which the model is usually judged."""
    by_name = {score_of(metric.name).lower(): metric for metric in metrics}
    if name is None:
        return next((by_name[key.lower()] for key in SCORES if key.lower() in by_name), metrics[0])
    if score_of(name).lower() not in by_name:
        known = ", ".join(metric.name for metric in metrics)
        raise InputError(f"--metric must be one of {known} here, got {name!r}")
    return by_name[score_of(name).lower()]


def mask_overlaps(predicted: Objects, truth: Objects) -> Tensor:
    if not predicted.masks or not truth.masks:
        return torch.zeros(len(predicted.classes), len(truth.classes), dtype=torch.float64)
    return torch.from_numpy(rle.iou(predicted.masks, truth.masks, truth.is_crowd.int().tolist()))


def _mask_areas(masks: Sequence[Any]) -> Tensor:
    """pycocotools counts the masks of one call in a byte."""
    batches = (list(masks[start : start + 255]) for start in range(0, len(masks), 255))
    return torch.tensor([area for batch in batches for area in rle.area(batch).tolist()])


def _prompted_overlaps(predicted: Objects, truth: Objects) -> Tensor:
    overlaps = mask_overlaps(predicted, truth)[:, ~truth.is_crowd]
    if len(overlaps) != overlaps.shape[1]:
        raise InputError(f"{len(overlaps)} masks came back for {overlaps.shape[1]} prompts")
    return overlaps.diagonal()


def agreement(first: Result, second: Result, with_scores: bool = False) -> float:
    """Average over the tasks: the share of pixels with equal class, or the objects' overlap."""
    maps = [(first.classes, second.classes)]
    if first.segments and second.segments:
        maps.append((first.segments.class_map(), second.segments.class_map()))
    shares = [float(a.eq(b).float().mean()) for a, b in maps if a is not None and b is not None]
    if first.objects and second.objects:
        overlaps = box_overlaps if first.objects.masks is None else mask_overlaps
        shares.append(object_agreement(first.objects, second.objects, overlaps, with_scores))
    return fmean(shares)
