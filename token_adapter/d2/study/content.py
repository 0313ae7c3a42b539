"""What a prediction or a label holds, in one small form, and the metrics of each task."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools import mask as rle
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.study.detections import (
    MOST_PER_CLASS,
    Objects,
    box_overlaps,
    match_objects,
    resampled_ap,
)
from token_adapter.study.feature_error import Features
from token_adapter.study.metrics import (
    Metric,
    Segments,
    Tally,
    match_classes,
    match_segments,
    mean_of,
    mean_ratio,
)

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


class Content(NamedTuple):
    """Masks are run lengths. A part that the model lacks is None."""

    objects: Objects | None = None
    segments: Segments | None = None
    classes: Tensor | None = None  # (H, W); negative is unlabelled
    features: Features | None = None


def content_of(output: dict[str, Any]) -> Content:
    """Read one of Detectron2's outputs."""
    objects = segments = classes = None
    if "instances" in output:
        found, masks = output["instances"].to("cpu"), None
        if found.has("pred_masks"):
            masks = [rle.encode(np.asfortranarray(m, np.uint8)) for m in found.pred_masks.numpy()]
        objects = Objects(found.pred_classes, found.pred_boxes.tensor, found.scores, None, masks)
    if "panoptic_seg" in output:
        ids, listed = output["panoptic_seg"]
        segments = Segments(ids.cpu(), {one["id"]: one["category_id"] for one in listed})
    if "sem_seg" in output:
        best = output["sem_seg"].max(dim=0)
        if not best.values.isfinite().all():
            raise FloatingPointError("the model's class scores are not finite")
        classes = best.indices.to("cpu", torch.int16)
    return Content(objects, segments, classes)


def task_metrics(
    tasks: Iterable[str],
    threshold: float = 0.0,
    unlisted: Sequence[int] = (),
    most: int = MOST_PER_CLASS,
) -> list[Metric]:
    """Without labels, the unreduced model's objects that reach `threshold` stand for them.

    `unlisted` classes are not scored, and `most` detections of a class count in one image.
    """
    tasks = list(tasks)

    def confident(content: Any) -> Content:
        if "prompted" in tasks:  # each prompt is an object already
            return content
        return content._replace(objects=content.objects.above(threshold))

    def ap(name: str, overlaps: Any) -> Metric:
        def match(found: Any, truth: Any) -> Any:
            pair = found.objects, truth.objects
            return match_objects(*pair, overlaps(*pair), most)

        return Metric(name, match, resampled_ap, confident)

    def listed(tally: Tally) -> Tally:
        kept = ~torch.isin(tally[0], torch.tensor(unlisted))
        return tuple(part[kept] for part in tally)

    every = [
        ap("box AP", box_overlaps),
        ap("mask AP", mask_overlaps),
        Metric("PQ", lambda a, b: listed(match_segments(a.segments, b.segments)), mean_ratio),
        Metric("mIoU", lambda a, b: listed(match_classes(a.classes, b.classes)), mean_ratio),
        mean_of("prompted mIoU", lambda a, b: 100 * _prompted_overlaps(a.objects, b.objects)),
    ]
    return [metric for metric in every if any(metric.name in _OF_TASK[task] for task in tasks)]


def headline(metrics: Sequence[Metric], name: str | None = None) -> Metric:
    """Return the metric called `name`, or else the one by which the model is usually judged."""
    named = {metric.name.lower(): metric for metric in metrics}
    if name is None:
        return next((named[one.lower()] for one in SCORES if one.lower() in named), metrics[0])
    if name.lower() not in named:
        known = ", ".join(metric.name for metric in metrics)
        raise InputError(f"--metric must be one of {known} here, got {name!r}")
    return named[name.lower()]


def mask_overlaps(found: Objects, truth: Objects) -> Tensor:
    if not found.masks or not truth.masks:
        return torch.zeros(len(found.classes), len(truth.classes), dtype=torch.float64)
    return torch.from_numpy(rle.iou(found.masks, truth.masks, truth.is_crowd.int().tolist()))


def _prompted_overlaps(found: Objects, truth: Objects) -> Tensor:
    overlaps = mask_overlaps(found, truth)[:, ~truth.is_crowd]
    if len(overlaps) != overlaps.shape[1]:
        raise InputError(f"{len(overlaps)} masks came back for {overlaps.shape[1]} prompts")
    return overlaps.diagonal()


def agreement(first: Content, second: Content) -> float:
    """Average over the tasks: the share of pixels with equal class, or the objects' overlap."""
    maps = [(first.classes, second.classes)]
    if first.segments and second.segments:
        maps.append((_class_map(first.segments), _class_map(second.segments)))
    shares = [float(a.eq(b).float().mean()) for a, b in maps if a is not None and b is not None]
    if first.objects and second.objects:
        shares.append(_weighted_overlap(first.objects, second.objects))
    return fmean(shares)


def _class_map(segments: Segments) -> Tensor:
    ids = range(max(segments.classes, default=0) + 1)
    return torch.tensor([segments.classes.get(one, -1) for one in ids])[segments.ids.long()]


def _weighted_overlap(first: Objects, second: Objects) -> float:
    """Average each object's best IoU in its class, both ways, weighted by its score squared."""
    assert first.scores is not None and second.scores is not None
    weights = torch.cat([first.scores, second.scores]).square()
    if not weights.any():
        return 1.0
    iou = (box_overlaps if first.masks is None else mask_overlaps)(first, second)
    if not iou.numel():
        return 0.0
    iou = iou * (first.classes[:, None] == second.classes)
    return float((torch.cat([iou.amax(dim=1), iou.amax(dim=0)]) * weights).sum() / weights.sum())
