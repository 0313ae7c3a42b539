"""Reading COCO's label files, and completing what labelling tools leave out."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from pycocotools import mask as rle

from token_adapter.errors import InputError
from token_adapter.label_images import read_segment_ids

_NEEDED = {
    "images": ("id", "file_name"),
    "categories": ("id", "name"),
    "annotations": ("image_id",),
}
_NUMERIC = ("height", "width", "area", "iscrowd", "isthing", "bbox", "segmentation")


def read_coco_json(path: str | Path) -> dict[str, Any]:
    try:
        contents = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    contents = {"info": {}, "annotations": [], **contents} if isinstance(contents, dict) else {}
    for part, keys in _NEEDED.items():
        if not isinstance(contents.get(part), list):
            raise InputError(f"{path} is not in COCO's format: it has no {part!r}")
        for entry in contents[part]:
            if absent := [key for key in keys if key not in entry]:
                raise InputError(f"{path}: one of its {part} has no {absent[0]!r}")
            if "file_name" in entry:  # as a tool on Windows wrote it
                entry["file_name"] = entry["file_name"].replace("\\", "/")
            for one in (entry, *entry.get("segments_info", ())):
                _read_numbers(one, f"{path}: the entry with id {one.get('id')} in its {part}")
    listed = {image["id"] for image in contents["images"]}
    if len(listed) < len(contents["images"]):
        raise InputError(f"{path} gives the same id to several images")
    return contents


def read_instance_labels(path: str | Path) -> dict[str, Any]:
    """Return what pycocotools can score. It would find a fault only after all the inference."""
    contents = read_coco_json(path)
    images = {image["id"]: image for image in contents["images"]}
    for image in images.values():
        if "height" not in image or "width" not in image:
            raise InputError(f"{path} lacks the height or width of {image['file_name']}")
    contents["annotations"] = [a for a in contents["annotations"] if a["image_id"] in images]
    # pycocotools takes the id 0 for "no match", and keeps one of several equal ids.
    for number, annotation in enumerate(contents["annotations"], start=1):
        image, shape = images[annotation["image_id"]], annotation.get("segmentation")
        if isinstance(shape, list):  # pycocotools would read two points as a box
            shape = annotation["segmentation"] = [points for points in shape if len(points) >= 6]
        if not shape:
            raise InputError(f"{path}: an annotation of {image['file_name']} has no segmentation")
        annotation["id"] = number
        annotation.setdefault("iscrowd", 0)
        if not annotation.get("area") or not annotation.get("bbox"):
            mask = _encoded(shape, image["height"], image["width"])
            annotation["area"] = annotation.get("area") or int(rle.area(mask))
            annotation["bbox"] = annotation.get("bbox") or rle.toBbox(mask).tolist()
    return contents


def read_panoptic_labels(path: str | Path, masks: str | Path, images: set[Any]) -> dict[str, Any]:
    """Return the labels of the given image ids. `masks` is the folder of their PNG files."""
    contents = read_coco_json(path)
    contents["annotations"] = [a for a in contents["annotations"] if a["image_id"] in images]
    for annotation in contents["annotations"]:
        segments = annotation["segments_info"]
        if not all(segment.get("area") for segment in segments):
            ids = read_segment_ids(Path(masks, annotation["file_name"]))
            for segment in segments:
                segment["area"] = int((ids == segment["id"]).sum())
        for segment in segments:
            segment.setdefault("iscrowd", 0)
    return contents


def _read_numbers(entry: dict[str, Any], place: str) -> None:
    """A NaN in a box, or an `iscrowd` of "0", would change the scores without any error."""
    for key in _NUMERIC:
        if entry.get(key) and not isinstance(entry[key], dict):  # a dict holds run lengths
            try:
                entry[key] = _finite(entry[key])
            except (TypeError, ValueError) as error:
                raise InputError(f"{place} needs finite numbers as {key!r}: {error}") from error


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if not math.isfinite(number := float(value)):
        raise ValueError(f"got {value}")
    return int(number) if number.is_integer() else number


def _encoded(shape: Any, height: int, width: int) -> Any:
    if isinstance(shape, list):
        return rle.merge(rle.frPyObjects(shape, height, width))
    return rle.frPyObjects(shape, height, width) if isinstance(shape["counts"], list) else shape
