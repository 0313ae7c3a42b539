"""The inputs of a study: photos, or a dataset's images with their labels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import BoxMode
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.data.datasets import read_record_photo, read_semantic_labels
from token_adapter.d2.data.shapes import encoded
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.study.content import Content, task_metrics
from token_adapter.errors import InputError
from token_adapter.label_images import read_segment_ids
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.photos import read_photo
from token_adapter.study.detections import MOST_PER_CLASS, Objects
from token_adapter.study.metrics import Metric, Segments

KEPT_SOURCES = 32  # as many as a search screens on


class Source(NamedTuple):
    photo: NDArray[np.uint8]  # RGB, (H, W, 3)
    item: Record  # the unreduced model's input
    record: Record | None = None


class Sources(Sequence[Source]):
    """Makes each source when it is asked for, and keeps the latest few."""

    def __init__(self, make: Callable[[Any], Source], origins: Sequence[Any]) -> None:
        self._count = len(origins)
        self._get = lru_cache(KEPT_SOURCES)(lambda index: make(origins[index]))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._get(index)


def photo_source(model: MetaArch, path: Path, size: tuple[int, int] | None = None) -> Source:
    """`size` is the height and width to stretch a landscape to. A portrait gets them swapped."""
    photo = read_photo(path)
    item = model.prepare(photo)
    if size:
        size = size if photo.shape[0] > photo.shape[1] else size[::-1]
        pixels = np.array(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))
        pixels = pixels[..., ::-1].copy() if model.prepare.reads_bgr else pixels
        item["image"] = torch.from_numpy(pixels).permute(2, 0, 1)
        item.pop("original", None)
    # Predictions are compared at the input's size, however large the photo is.
    height, width = item["image"].shape[1:]
    return Source(photo, item | {"height": height, "width": width})


def record_source(model: MetaArch, record: Record) -> Source:
    photo = read_record_photo(record)
    names = {key: record[key] for key in ("file_name", "image_id") if key in record}
    return Source(photo, names | model.prepare.of_record(photo, record), record)


def labelled_metrics(evaluation: Evaluation, threshold: float = 0.0) -> list[Metric]:
    """Return the metrics that take `read_labels`, and equal the evaluators' headline scores."""
    unlisted = [index for index, one in enumerate(evaluation.classes) if one["id"] is None]
    most = max(MOST_PER_CLASS, evaluation.cfg.TEST.DETECTIONS_PER_IMAGE)
    if "prompted" in evaluation.tasks:
        most = max(most, *(len(record["annotations"]) for record in evaluation.records))
    metrics = task_metrics(evaluation.tasks, threshold, unlisted, most)
    if not metrics:
        raise InputError(f"the dataset {evaluation.dataset} has no labels to score against")
    return metrics


def read_labels(evaluation: Evaluation, record: Any) -> Content:
    tasks, objects, segments, classes = set(evaluation.tasks), None, None, None
    if tasks - {"panoptic", "semantic"}:
        objects = _objects(record)
    if "panoptic" in tasks:
        listed = record["segments_info"]
        segments = Segments(
            torch.from_numpy(read_segment_ids(record["pan_seg_file_name"]).astype(np.int64)),
            {one["id"]: one["category_id"] for one in listed},
            [one["id"] for one in listed if one.get("iscrowd")],
        )
    if "semantic" in tasks:
        labels = read_semantic_labels(record, len(evaluation.classes), evaluation.ignore)
        classes = torch.from_numpy(np.where(labels == evaluation.ignore, -1, labels))
    return Content(objects, segments, classes)


def _objects(record: Record) -> Objects:
    listed: list[dict[str, Any]] = record["annotations"]
    corners = [
        BoxMode.convert(np.array([one["bbox"]], float), one["bbox_mode"], BoxMode.XYXY_ABS)
        for one in listed
    ]
    masks = None
    if all(one.get("segmentation") for one in listed):
        masks = [encoded(one["segmentation"], record["height"], record["width"]) for one in listed]
    return Objects(
        torch.tensor([one["category_id"] for one in listed], dtype=torch.int64),
        torch.from_numpy(np.array(corners, float).reshape(-1, 4)),
        crowds=torch.tensor([bool(one.get("iscrowd")) for one in listed], dtype=torch.bool),
        masks=masks,
    )
