"""An image's labels, in the form of a result."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch
from detectron2.structures import BoxMode

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import read_semantic_labels
from token_adapter.d2.data.lvis import ABSENT, PARTLY_LABELLED
from token_adapter.d2.data.shapes import encoded
from token_adapter.d2.modeling.result import Result
from token_adapter.io.photos import photo_size, read_segment_ids
from token_adapter.metrics.ap import Federated, Objects
from token_adapter.metrics.pq import Segments
from token_adapter.ops.windows import Size


def read_labels(record: Record, tasks: Collection[str]) -> Result:
    """Read what `tasks` need."""
    objects = segments = pixels = None
    if {*tasks} - {"panoptic", "semantic"}:
        objects = _objects(record)
    if "panoptic" in tasks or ("semantic" in tasks and "sem_seg_file_name" not in record):
        infos = record["segments_info"]
        segments = Segments(
            torch.from_numpy(read_segment_ids(record["pan_seg_file_name"])),
            {info["id"]: info["category_id"] for info in infos},
            [info["id"] for info in infos if info.get("iscrowd")],
        )
    if "semantic" in tasks and "sem_seg_file_name" not in record:
        pixels = segments and segments.class_map()
    elif "semantic" in tasks:
        pixels = torch.from_numpy(read_semantic_labels(record, record_size(record)))
    return Result(objects, segments, pixels)


def record_size(record: Record) -> Size:
    is_stated = "height" in record
    return (record["height"], record["width"]) if is_stated else photo_size(record["file_name"])


def _objects(record: Record) -> Objects:
    entries, masks = record["annotations"], None
    boxes = np.array([entry["bbox"] for entry in entries], float).reshape(-1, 4)
    if all(entry.get("segmentation") for entry in entries):
        size = record_size(record)
        masks = [encoded(entry["segmentation"], *size) for entry in entries]
    return Objects(
        torch.tensor([entry["category_id"] for entry in entries], dtype=torch.int64),
        torch.from_numpy(BoxMode.convert(boxes, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
        crowds=torch.tensor([bool(entry["iscrowd"]) for entry in entries], dtype=torch.bool),
        masks=masks,
        areas=torch.tensor([entry["area"] for entry in entries], dtype=torch.float64),
        federated=Federated(record[ABSENT], record[PARTLY_LABELLED]) if ABSENT in record else None,
    )
