"""Reading a registered dataset, and checking it before any inference."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.build import build_detection_test_loader
from numpy.typing import NDArray

from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.data.coco_format import Record
from token_adapter.errors import InputError
from token_adapter.label_images import read_label_image, read_segment_ids
from token_adapter.modeling.inputs import InputMaker
from token_adapter.modeling.meta_arch import architecture
from token_adapter.photos import read_photo

_FILE_KEYS = ("file_name", "pan_seg_file_name", "sem_seg_file_name")
_WHERE = "Datasets are read from $DETECTRON2_DATASETS, or else from ./datasets"


def load_records(name: str, limit: int = 0) -> list[Record]:
    """Return the first `limit` images of a dataset (0 for all), whose files all exist."""
    if name not in DatasetCatalog:
        raise InputError(f"no dataset is registered as {name!r}")
    if limit < 0:
        raise InputError(f"TEST.MAX_IMAGES must be 0 (all) or more, got {limit}")
    try:
        records = DatasetCatalog.get(name)[: limit or None]
    except (OSError, AssertionError, KeyError, json.JSONDecodeError) as error:
        _check_locations(name)
        raise InputError(f"cannot load the dataset {name}: {error!r}") from error
    _check_locations(name)
    if not records:
        raise InputError(f"the dataset {name} has no images")
    files = (record[key] for record in records for key in _FILE_KEYS if key in record)
    absent = [file for file in files if not Path(file).is_file()]
    if absent:
        raise InputError(f"the dataset {name} lacks {len(absent)} files, such as {absent[0]}")
    return records


def _check_locations(name: str) -> None:
    metadata = MetadataCatalog.get(name)
    for key in ("panoptic_json", "json_file", "image_root", "panoptic_root", "sem_seg_root"):
        if metadata.get(key) and not Path(metadata.get(key)).exists():
            raise InputError(f"the dataset {name} needs {metadata.get(key)}. {_WHERE}")


def check_class_count(cfg: CfgNode, name: str) -> None:
    metadata, predicted = MetadataCatalog.get(name), cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
    stuff = metadata.get("stuff_classes")
    classes = len(stuff or metadata.thing_classes)
    if "panoptic" in predicted_tasks(cfg) and not stuff and cfg.DATASETS.TRAIN:
        # A panoptic model can be scored on instances alone.
        predicted = len(
            MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).thing_dataset_id_to_contiguous_id
        )
    if predicted != classes:
        raise InputError(
            f"the model has {predicted} classes (MODEL.SEM_SEG_HEAD.NUM_CLASSES), "
            f"but the dataset {name} has {classes}"
        )


def build_test_loader(cfg: CfgNode, records: list[Record]) -> Any:
    """Return Detectron2's loader over all of `records`; the caller does any sharding."""
    # On CPU, workers would only take cores from the model.
    workers = 0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS
    if not records:
        return []
    mapper = partial(_test_input, architecture(cfg).input_maker(cfg))
    return build_detection_test_loader(
        records, mapper=mapper, sampler=range(len(records)), num_workers=workers
    )


def _test_input(prepare: InputMaker, record: Record) -> Record:
    kept = {key: record[key] for key in ("file_name", "image_id", "position") if key in record}
    return kept | prepare.of_record(read_record_photo(record), record)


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


def read_semantic_labels(record: Record, classes: int, ignore: int) -> NDArray[np.int64]:
    """Return class labels (H, W), from the panoptic files where the dataset has no label images."""
    if "sem_seg_file_name" not in record:
        ids = read_segment_ids(record["pan_seg_file_name"])
        labels = np.full(ids.shape, ignore, dtype=np.int64)
        for segment in record["segments_info"]:
            labels[ids == segment["id"]] = segment["category_id"]
        return labels

    path = record["sem_seg_file_name"]
    stored = read_label_image(path)
    if stored.ndim != 2:
        raise InputError(f"{path} is a colour image, not a map of labels")
    known = record.get("label_classes") or {value: value for value in (*range(classes), ignore)}
    values = np.flatnonzero(np.bincount(stored.flat)).tolist()
    if unknown := [value for value in values if value not in known]:
        raise InputError(f"{path} has the label {unknown[0]}, beyond the {classes} classes")
    return np.array([known.get(value, ignore) for value in range(values[-1] + 1)])[stored]
