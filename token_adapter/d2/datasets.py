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

from token_adapter.errors import InputError

Record = dict[str, Any]

_FILE_KEYS = ("file_name", "pan_seg_file_name", "sem_seg_file_name")
_WHERE = "Datasets are read from $DETECTRON2_DATASETS, or else from ./datasets"


def load_records(name: str, limit: int = 0) -> list[Record]:
    """Return the first `limit` images of a dataset (0 for all), whose files all exist."""
    if name not in DatasetCatalog:
        raise InputError(f"no dataset is registered as {name!r}")
    if limit < 0:
        raise InputError(f"TEST.MAX_IMAGES must be 0 (all) or more, got {limit}")
    metadata = MetadataCatalog.get(name)
    for key in ("panoptic_json", "json_file", "image_root", "panoptic_root", "sem_seg_root"):
        if metadata.get(key) and not Path(metadata.get(key)).exists():
            raise InputError(f"the dataset {name} needs {metadata.get(key)}. {_WHERE}")
    try:
        records = DatasetCatalog.get(name)[: limit or None]
    except (AssertionError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"cannot load the dataset {name}: {error!r}") from error
    if not records:
        raise InputError(f"the dataset {name} has no images")
    files = (record[key] for record in records for key in _FILE_KEYS if key in record)
    absent = [file for file in files if not Path(file).is_file()]
    if absent:
        raise InputError(f"the dataset {name} lacks {len(absent)} files, such as {absent[0]}")
    return records


def build_test_loader(cfg: CfgNode, records: list[Record]) -> Any:
    # Evaluators read the labels themselves.
    inputs = [{k: v for k, v in record.items() if k != "sem_seg_file_name"} for record in records]
    # On CPU, workers would only take cores from the model.
    workers = 0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS
    return build_detection_test_loader(
        inputs, mapper=DatasetMapper(cfg, is_train=False), num_workers=workers
    )


def read_segment_ids(path: str | Path) -> NDArray[np.int32]:
    """Decode one of COCO's panoptic images to (H, W)."""
    with Image.open(path) as image:
        colours = np.asarray(image.convert("RGB"), dtype=np.int32)
    return colours[..., 0] + (colours[..., 1] << 8) + (colours[..., 2] << 16)


def segment_id_image(ids: NDArray[np.integer]) -> Image.Image:
    """Encode segment ids (H, W) as COCO's panoptic images do."""
    return Image.fromarray(np.stack([ids, ids >> 8, ids >> 16], axis=2).astype(np.uint8))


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
