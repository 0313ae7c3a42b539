"""Datasets that were registered through Detectron2, brought through our reader as well."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from pycocotools import mask as rle

from token_adapter.d2.classes import dataset_classes
from token_adapter.d2.data.coco_format import CocoDataset, CocoFiles
from token_adapter.d2.data.coco_json import Record, id_order, naming, read_categories
from token_adapter.d2.data.coco_labels import checked_instances
from token_adapter.io.photos import photo_size

_INSTANCES, _PANOPTIC = "detectron2.data.datasets.coco", "detectron2.data.datasets.coco_panoptic"


def name_classes(name: str) -> None:
    """Fill in what `register_coco_instances` leaves until its whole file is parsed."""
    metadata = MetadataCatalog.get(name)
    path = metadata.get("json_file")
    if not dataset_classes(name) and path and Path(path).is_file():
        categories = sorted(read_categories(path), key=lambda c: id_order(c["id"]))
        metadata.set(
            thing_classes=[category["name"] for category in categories],
            thing_dataset_id_to_contiguous_id={c["id"]: i for i, c in enumerate(categories)},
        )


def read_registered(name: str) -> list[Record]:
    load, metadata = DatasetCatalog[name], MetadataCatalog.get(name)
    if isinstance(load, CocoDataset):
        return load()
    name_classes(name)
    maker, images = getattr(load, "__module__", ""), Path(metadata.get("image_root", ""))
    if maker == _INSTANCES and metadata.get("json_file"):
        records = CocoDataset(CocoFiles(images, Path(metadata.json_file)), dataset_classes(name))()
        return sorted(records, key=lambda record: id_order(record["image_id"]))
    if maker == _PANOPTIC and not metadata.get("sem_seg_root"):
        files = CocoFiles(images, None, Path(metadata.panoptic_json), Path(metadata.panoptic_root))
        return CocoDataset(files, dataset_classes(name), in_label_order=True)()
    return _checked([dict(record) for record in load()], name)


def _checked(records: list[Record], name: str) -> list[Record]:
    source, images, annotations = f"the dataset {name}", [], []
    for index, record in enumerate(records):
        record["file_name"] = str(record["file_name"])
        record["image_id"] = _plain(record.get("image_id", index))
        if "annotations" in record:
            if "height" not in record or "width" not in record:
                record["height"], record["width"] = photo_size(record["file_name"])
            size = {side: int(record[side]) for side in ("height", "width")}
            images.append({"id": index, "file_name": record["file_name"], **size})
            with naming(source, f"an annotation of {record['file_name']}"):
                annotations += [_as_in_a_file(one, index) for one in record["annotations"]]
    count = len(dataset_classes(name))
    used = (annotation.get("category_id") for annotation in annotations)
    numbers = range(count) if count else [one for one in used if isinstance(one, int) and one >= 0]
    contents = {"images": images, "categories": [{"id": number} for number in numbers]}
    own = defaultdict(list)
    for one in checked_instances({**contents, "annotations": annotations}, source)["annotations"]:
        own[one.pop("image_id")].append({**one, "bbox_mode": BoxMode.XYWH_ABS})
    for image in images:
        records[image["id"]]["annotations"] = own[image["id"]]
    return records


def _as_in_a_file(annotation: Record, image_id: int) -> Record:
    shape = annotation.get("segmentation")
    if isinstance(shape, np.ndarray) and shape.ndim == 2:
        shape = rle.encode(np.asfortranarray(shape != 0))
    entry = _plain({**annotation, "segmentation": shape, "image_id": image_id})
    if entry.get("bbox"):
        if "bbox_mode" not in entry:
            raise ValueError("has no 'bbox_mode'")
        entry["bbox"] = BoxMode.convert(
            entry["bbox"], BoxMode(entry["bbox_mode"]), BoxMode.XYWH_ABS
        )
    return entry


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
