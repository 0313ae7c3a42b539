"""A prediction, or an image's labels, in the one small form that every score reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import BoxMode
from torch import Tensor

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import read_semantic_labels
from token_adapter.d2.data.lvis import ABSENT, PARTLY_LABELLED
from token_adapter.d2.data.shapes import encoded
from token_adapter.d2.engine.loop import record_size
from token_adapter.io.photos import read_segment_ids
from token_adapter.metrics.ap import Federated, Objects
from token_adapter.metrics.features import Features
from token_adapter.metrics.pq import Segments
from token_adapter.metrics.runs import encode_masks


class Annotations(NamedTuple):
    """Masks are run lengths. A part that the model lacks is None."""

    objects: Objects | None = None
    segments: Segments | None = None
    classes: Tensor | None = None  # (H, W); negative is unlabelled
    features: Features | None = None


def annotations_of(output: Mapping[str, Any]) -> Annotations:
    """Read one of Detectron2's outputs, or of `Predictor`'s."""
    objects = segments = classes = None
    if "instances" in output:
        found = output["instances"]
        masks = encode_masks(found.pred_masks) if found.has("pred_masks") else None
        classes_of, boxes = found.pred_classes.cpu(), found.pred_boxes.tensor.cpu()
        objects = Objects(classes_of, boxes, found.scores.cpu(), None, masks)
    if "panoptic_seg" in output:
        ids, listed = output["panoptic_seg"]
        segments = Segments(ids.cpu(), {one["id"]: one["category_id"] for one in listed})
    if "sem_seg" in output:
        best = output["sem_seg"].max(dim=0)
        if not best.values.isfinite().all():
            raise FloatingPointError("the model's class scores are not finite")
        classes = best.indices.to("cpu", torch.int32)
    return Annotations(objects, segments, output["labels"].cpu() if "labels" in output else classes)


def read_labels(record: Record, tasks: Collection[str], classes: int, ignore: int) -> Annotations:
    """Read what `tasks` need. `ignore` is the value of unlabelled pixels."""
    objects = segments = pixels = None
    if {*tasks} - {"panoptic", "semantic"}:
        objects = _objects(record)
    if "panoptic" in tasks or ("semantic" in tasks and "sem_seg_file_name" not in record):
        listed = record["segments_info"]
        segments = Segments(
            torch.from_numpy(read_segment_ids(record["pan_seg_file_name"])),
            {one["id"]: one["category_id"] for one in listed},
            [one["id"] for one in listed if one.get("iscrowd")],
        )
    if "semantic" in tasks and "sem_seg_file_name" not in record:
        pixels = segments and segments.class_map()
    elif "semantic" in tasks:
        labels = read_semantic_labels(record, classes, ignore)
        pixels = torch.from_numpy(np.where(labels == ignore, -1, labels))
    return Annotations(objects, segments, pixels)


def _objects(record: Record) -> Objects:
    listed, masks = record["annotations"], None
    boxes = np.array([one["bbox"] for one in listed], float).reshape(-1, 4)
    if all(one.get("segmentation") for one in listed):
        size = record_size(record)
        masks = [encoded(one["segmentation"], *size) for one in listed]
    return Objects(
        torch.tensor([one["category_id"] for one in listed], dtype=torch.int64),
        torch.from_numpy(BoxMode.convert(boxes, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
        crowds=torch.tensor([bool(one["iscrowd"]) for one in listed], dtype=torch.bool),
        masks=masks,
        areas=torch.tensor([one["area"] for one in listed], dtype=torch.float64),
        federated=Federated(record[ABSENT], record[PARTLY_LABELLED]) if ABSENT in record else None,
    )
