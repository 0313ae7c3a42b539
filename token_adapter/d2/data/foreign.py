"""Datasets that were registered through Detectron2, brought through our reader as well."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from pycocotools import mask as rle

from token_adapter.d2.data.coco_format import CocoDataset, CocoFiles
from token_adapter.d2.data.coco_json import Record, id_order, naming, read_categories
from token_adapter.d2.data.coco_labels import checked_instances
from token_adapter.d2.data.lvis import frequencies, is_federated
from token_adapter.d2.data.matching import match_classes
from token_adapter.d2.modeling.classes import dataset_classes
from token_adapter.errors import InputError
from token_adapter.io.photos import photo_size

_INSTANCES = "detectron2.data.datasets.coco", "detectron2.data.datasets.lvis"
_PANOPTIC = "detectron2.data.datasets.coco_panoptic"


def name_classes(name: str) -> None:
    """Fill in what Detectron2 leaves until an instance file is parsed: its ids, and any names."""
    metadata = MetadataCatalog.get(name)
    path, named = metadata.get("json_file"), dataset_classes(name)
    lacks_ids = _maker(name) in _INSTANCES and not metadata.get("thing_dataset_id_to_contiguous_id")
    if (lacks_ids or not named) and path and Path(path).is_file():
        categories = sorted(read_categories(path), key=lambda c: id_order(c["id"]))
        places = match_classes(categories, named or categories)
        if len(places) < len(categories) and metadata.get("evaluator_type") == "lvis":
            places = {index: index for index in range(len(categories))}  # as Detectron2 has them
        metadata.set(
            thing_classes=metadata.get("thing_classes") or [c["name"] for c in categories],
            thing_dataset_id_to_contiguous_id={categories[i]["id"]: at for i, at in places.items()},
            frequencies=frequencies(categories),
        )


def _maker(name: str) -> str:
    return getattr(DatasetCatalog.data.get(name), "__module__", "")


def read_registered(name: str) -> list[Record]:
    load, metadata = DatasetCatalog[name], MetadataCatalog.get(name)
    if isinstance(load, CocoDataset):
        return load()
    name_classes(name)
    maker, images = _maker(name), Path(metadata.get("image_root", ""))
    if maker in _INSTANCES and metadata.get("json_file"):
        files, classes = CocoFiles(images, Path(metadata.json_file)), dataset_classes(name)
        has_ids = len(metadata.get("thing_dataset_id_to_contiguous_id", ())) == len(classes)
        records = CocoDataset(files, classes, is_foreign=has_ids)()
        return sorted(records, key=lambda record: id_order(record["image_id"]))
    if maker == _PANOPTIC and not metadata.get("sem_seg_root"):
        files = CocoFiles(images, None, Path(metadata.panoptic_json), Path(metadata.panoptic_root))
        return CocoDataset(files, dataset_classes(name), is_foreign=True)()
    return _checked([dict(record) for record in load()], name)


def _checked(records: list[Record], name: str) -> list[Record]:
    source, images, annotations = f"the dataset {name}", [], []
    if is_federated(records):
        raise InputError(
            f"{source} has LVIS's lists of classes, which loaders number in several ways: "
            "name its file in DATASETS.TEST_FILES, or use register_lvis_instances"
        )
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
        box, mode = entry["bbox"], BoxMode(entry["bbox_mode"])
        if mode == BoxMode.XYWHA_ABS:
            box, mode = BoxMode.convert(box, mode, BoxMode.XYXY_ABS), BoxMode.XYXY_ABS
        entry.update(bbox=box, bbox_mode=mode.name)
    return entry


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
