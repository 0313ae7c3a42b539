"""Datasets that were registered through Detectron2, brought through our reader as well."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from pycocotools import mask as rle

from token_adapter.d2.data import coco_format
from token_adapter.d2.data.coco_json import Record, id_order, naming
from token_adapter.d2.data.coco_labels import checked_instances
from token_adapter.d2.data.lvis import is_federated
from token_adapter.d2.data.metadata import IGNORED, Numbering, read_numbering
from token_adapter.errors import InputError
from token_adapter.io.photos import photo_size

# The modules whose `register_*` functions name files in COCO's format.
_INSTANCES = "detectron2.data.datasets.coco", "detectron2.data.datasets.lvis"
_PANOPTIC = "detectron2.data.datasets.coco_panoptic"


def read_registered(name: str) -> list[Record]:
    """Return records whose class numbers are indices into `dataset_classes(name)`."""
    load, metadata = DatasetCatalog[name], MetadataCatalog.get(name)
    module = getattr(load, "__module__", "")
    if module == coco_format.__name__:
        return load()
    if module in _INSTANCES and metadata.get("json_file"):
        return sorted(coco_format.instance_records(name), key=lambda r: id_order(r["image_id"]))
    if module == _PANOPTIC and metadata.get("panoptic_json"):  # the separated form too
        return coco_format.panoptic_records(name)

    records = [dict(record) for record in load()]
    if is_federated(records):
        raise InputError(
            f"the dataset {name} has LVIS's lists of classes, which loaders number in several "
            "ways: name its file in DATASETS.TEST_FILES, or use register_lvis_instances"
        )
    for index, record in enumerate(records):
        record["file_name"] = str(record["file_name"])
        record["image_id"] = _as_json(record.get("image_id", index))
    numbering = read_numbering(name)  # only now: a loader may fill in the metadata
    _check_annotations(records, numbering, f"the dataset {name}")
    if numbering.classes:
        _renumber_pixels(records, numbering, metadata.get("ignore_label", 255))
    return records


def _check_annotations(records: list[Record], numbering: Numbering, source: str) -> None:
    """Replace each record's annotations by what the reader of files makes of them."""
    images, annotations = [], []
    for index, record in enumerate(records):
        if "annotations" in record:
            if "height" not in record or "width" not in record:
                record["height"], record["width"] = photo_size(record["file_name"])
            size = {side: int(record[side]) for side in ("height", "width")}
            images.append({"id": index, "file_name": record["file_name"], **size})
            with naming(source, f"an annotation of {record['file_name']}"):
                annotations += [_as_in_a_file(entry, index) for entry in record["annotations"]]
    indices = numbering.thing_indices or numbering.stuff_indices
    if not indices:
        numbers = (annotation.get("category_id") for annotation in annotations)
        indices = {number: number for number in numbers if isinstance(number, int) and number >= 0}
    categories = [{"id": number} for number in indices]
    contents = {"images": images, "categories": categories, "annotations": annotations}
    by_image = defaultdict(list)
    for annotation in checked_instances(contents, source)["annotations"]:
        annotation.update(
            category_id=indices[annotation["category_id"]], bbox_mode=BoxMode.XYWH_ABS
        )
        by_image[annotation.pop("image_id")].append(annotation)
    for image in images:
        records[image["id"]]["annotations"] = by_image[image["id"]]


def _renumber_pixels(records: list[Record], numbering: Numbering, ignore: int) -> None:
    things, stuff = numbering.thing_indices, numbering.stuff_indices
    for record in records:
        if "segments_info" in record:
            record["segments_info"] = [dict(segment) for segment in record["segments_info"]]
            if len(stuff) < len(numbering.classes):  # only the segments have the things
                record.pop("sem_seg_file_name", None)
        for segment in record.get("segments_info", ()):
            indices = stuff | things if segment.get("isthing") else things | stuff
            segment["category_id"] = indices[segment["category_id"]]
        if "sem_seg_file_name" in record and not record.get("label_classes"):
            # Where things have no labels of their own, 0 stands for them all.
            record["label_classes"] = {0: IGNORED, **stuff, ignore: IGNORED}


def _as_in_a_file(annotation: Record, image_id: int) -> Record:
    shape = annotation.get("segmentation")
    if isinstance(shape, np.ndarray) and shape.ndim == 2:
        shape = rle.encode(np.asfortranarray(shape != 0))
    entry = _as_json({**annotation, "segmentation": shape, "image_id": image_id})
    if entry.get("bbox"):
        if "bbox_mode" not in entry:
            raise ValueError("has no 'bbox_mode'")
        box, mode = entry["bbox"], BoxMode(entry["bbox_mode"])
        if mode == BoxMode.XYWHA_ABS:
            box, mode = BoxMode.convert(box, mode, BoxMode.XYXY_ABS), BoxMode.XYXY_ABS
        entry.update(bbox=box, bbox_mode=mode.name)
    return entry


def _as_json(value: Any) -> Any:
    """Turn arrays, tensors and tuples into lists and numbers."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value.tolist() if hasattr(value, "tolist") else value
