"""Reading a registered dataset, and checking it before any work."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from numpy.typing import NDArray

from token_adapter.d2.data.coco_format import instance_records
from token_adapter.d2.data.coco_json import Notes, Record, plain_id
from token_adapter.d2.data.foreign import read_registered
from token_adapter.d2.data.lvis import CLASS_LISTS
from token_adapter.d2.data.metadata import IGNORED, dataset_classes
from token_adapter.errors import InputError
from token_adapter.io.photos import (
    MAX_LABEL,
    photo_size,
    read_label_image,
    read_photo,
    read_segment_ids,
)
from token_adapter.io.threads import prefetch
from token_adapter.metrics.runs import value_counts

MOST_THREADS = 8
FILE_KEYS = "file_name", "pan_seg_file_name", "sem_seg_file_name"
_WHERE = "Datasets are read from $DETECTRON2_DATASETS, or else from ./datasets"


def load_records(name: str, limit: int = 0, *, instances: bool = False) -> list[Record]:
    """Return the first `limit` images of a dataset (0 for all), whose files all exist.

    With `instances`, a panoptic dataset's records get the annotations of its instance file too.
    """
    if limit < 0:
        raise InputError(f"TEST.MAX_IMAGES must be 0 (all) or more, got {limit}")
    records = read_dataset(name)[: limit or None]
    files = (record[key] for record in records for key in FILE_KEYS if key in record)
    absent = [file for file in files if not Path(file).is_file()]
    if absent or not records:
        _check_locations(name)
        fault = f"lacks {len(absent)} files, such as {absent[0]}" if absent else "has no images"
        raise InputError(f"the dataset {name} {fault}")
    if instances and "annotations" not in records[0] and MetadataCatalog.get(name).get("json_file"):
        _add_instances(records, name)
    return records


def read_dataset(name: str) -> list[Record]:
    if name not in DatasetCatalog:
        raise InputError(f"no dataset is registered as {name!r}")
    try:
        return read_registered(name)
    except (InputError, OSError, AssertionError, KeyError, json.JSONDecodeError) as error:
        _check_locations(name)
        if isinstance(error, InputError):
            raise
        raise InputError(f"cannot load the dataset {name}: {error!r}") from error


def _check_locations(name: str) -> None:
    """A missing folder or label file explains any other fault."""
    metadata = MetadataCatalog.get(name)
    for key in ("panoptic_json", "json_file", "image_root", "panoptic_root", "sem_seg_root"):
        if metadata.get(key) and not Path(metadata.get(key)).exists():
            hint = "" if metadata.get("origin") else f". {_WHERE}"
            raise InputError(f"the dataset {name} needs {metadata.get(key)}{hint}")


def _add_instances(records: list[Record], name: str) -> None:
    """The two files may number the images differently, so a photo's name decides."""
    path, instances = MetadataCatalog.get(name).json_file, instance_records(name)
    repeats = Counter(Path(record["file_name"]).stem for record in instances)

    def key_of(record: Record) -> tuple[str, Any]:
        stem = Path(record["file_name"]).stem
        return stem, plain_id(record["image_id"]) if repeats[stem] > 1 else None

    by_key = {key_of(record): record for record in instances}
    for record in records:
        if (labels := by_key.get(key_of(record))) is None:
            raise InputError(f"{path} does not list {record['file_name']}")
        size = {side: labels[side] for side in ("height", "width") if side in labels}
        if any(record.get(side, value) != value for side, value in size.items()):
            raise InputError(
                f"{path} and the panoptic file differ on the size of {record['file_name']}"
            )
        record |= size | {
            key: labels[key] for key in ("annotations", *CLASS_LISTS) if key in labels
        }


def require_masks(records: list[Record], name: str) -> None:
    source = MetadataCatalog.get(name).get("json_file") or f"the dataset {name}"
    for record in records:
        for annotation in record.get("annotations", ()):
            if "segmentation" not in annotation:
                raise InputError(
                    f"{source}: annotation {annotation['id']} of {Path(record['file_name']).name} "
                    "has no segmentation: a polygon of three points or more, or run lengths"
                )


def check_files(records: list[Record], name: str, decoded: int | None = None) -> None:
    """Hold the labels against the photos' headers, and the first `decoded` label images too."""
    notes, seen, pixel_labels = Notes(f"the dataset {name}"), set(), set()

    def check(job: tuple[int, Record]) -> bool:
        """Return whether the label image has ids that no segment has."""
        index, record = job
        size = photo_size(record["file_name"])
        if size != (record.get("height", size[0]), record.get("width", size[1])):
            size = read_record_photo(record).shape[:2]  # some formats keep a rotation at their end
        if decoded is not None and index >= decoded:
            return False
        if "sem_seg_file_name" in record:
            pixel_labels.update(value_counts(read_semantic_labels(record, size))[0].tolist())
        return "pan_seg_file_name" in record and _check_segments(record, size)

    checked = prefetch(check, enumerate(records), min(torch.get_num_threads(), MOST_THREADS))
    for record, has_strays in zip(records, checked, strict=True):
        if record["file_name"] in seen:
            notes.add("photos listed again under another id", record["file_name"])
        seen.add(record["file_name"])
        if has_strays:
            notes.add("label images with ids that no segment has", record["pan_seg_file_name"])
    if len(dataset_classes(name)) == len(pixel_labels) == 2 and IGNORED in pixel_labels:
        raise InputError(
            f"the label images of {name} hold only one of its two classes, beside the value of "
            "ignored pixels, so giving that class to every pixel would score 100. Store the "
            "classes as 0 and 1, not as 0 and 255"
        )
    notes.warn()


def _check_segments(record: Record, size: tuple[int, ...]) -> bool:
    """Return whether the label image has ids beside those of its segments."""
    drawn = {*value_counts(read_record_segments(record, size))[0].tolist()}
    listed = {segment["id"] for segment in record["segments_info"]}
    if absent := listed - drawn:
        raise InputError(f"{record['pan_seg_file_name']} lacks its segment {min(absent)}")
    return bool(drawn - listed - {0})


def read_record_segments(record: Record, size: tuple[int, ...]) -> NDArray[np.int32]:
    """Return the segment ids (H, W) of a photo of that size."""
    ids = read_segment_ids(record["pan_seg_file_name"])
    _require_size(ids, record["pan_seg_file_name"], size)
    return ids


def _require_size(labels: NDArray[Any], path: str, size: tuple[int, ...]) -> None:
    if labels.shape != size:
        raise InputError(f"{path} is {labels.shape}, but its image is {size}")


def read_record_photo(record: Record) -> NDArray[np.uint8]:
    """Read a dataset's photo upright, as its annotations must describe it."""
    photo = read_photo(record["file_name"])
    height, width = photo.shape[:2]
    if (record.get("height", height), record.get("width", width)) != (height, width):
        raise InputError(
            f"{record['file_name']} is {width} x {height} when upright, but its annotations say "
            f"{record['width']} x {record['height']}"
        )
    return photo


def read_semantic_labels(record: Record, size: tuple[int, ...]) -> NDArray[np.int64]:
    """Return the classes (H, W) of a photo of that size. `label_classes` has each value's."""
    path, known = record["sem_seg_file_name"], record["label_classes"]
    stored = read_label_image(path)
    if stored.ndim != 2:
        raise InputError(f"{path} is a colour image, not a map of labels")
    _require_size(stored, path, size)
    if not 0 <= stored.min() <= stored.max() <= MAX_LABEL:
        raise InputError(f"{path} has labels outside 0 to {MAX_LABEL}")
    values = np.flatnonzero(np.bincount(stored.flat)).tolist()
    if unknown := [value for value in values if value not in known]:
        count = len({*known.values()} - {IGNORED})
        raise InputError(f"{path} has the label {unknown[0]}, beyond the {count} classes")
    return np.array([known.get(value, IGNORED) for value in range(values[-1] + 1)])[stored]
