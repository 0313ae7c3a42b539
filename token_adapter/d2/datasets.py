"""Reading a registered dataset, and checking it before any inference."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data.build import build_detection_test_loader
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.coco_format import Record
from token_adapter.errors import InputError
from token_adapter.panoptic_png import read_segment_ids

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
    if cfg.MODEL.MaskDINO.TEST.PANOPTIC_ON and not stuff:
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
    # Evaluators read the labels themselves.
    inputs = [{k: v for k, v in record.items() if k != "sem_seg_file_name"} for record in records]
    # On CPU, workers would only take cores from the model.
    workers = 0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS
    return build_detection_test_loader(
        inputs, mapper=DatasetMapper(cfg, is_train=False), num_workers=workers
    )


def read_semantic_labels(record: Record, ignore: int) -> NDArray[np.int64]:
    """Return class labels (H, W), from the panoptic files where the dataset has no label images."""
    if "sem_seg_file_name" in record:
        with Image.open(record["sem_seg_file_name"]) as image:
            return np.asarray(image).astype(np.int64)
    ids = read_segment_ids(record["pan_seg_file_name"])
    labels = np.full(ids.shape, ignore, dtype=np.int64)
    for segment in record["segments_info"]:
        labels[ids == segment["id"]] = segment["category_id"]
    return labels
