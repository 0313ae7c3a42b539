"""`predict --boxes`: a COCO file's boxes as prompts, and a copy of it with their masks."""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from token_adapter.d2.data.coco_json import Record, read_coco_json
from token_adapter.d2.data.coco_labels import checked_instances
from token_adapter.d2.engine.prompts import within
from token_adapter.d2.modeling.result import Result
from token_adapter.errors import InputError
from token_adapter.io.digest import file_digest
from token_adapter.io.photos import photo_size

MOST_NAMED = 20  # faults; the rest are counted
ANY_SIDE = 2**15


class Box(NamedTuple):
    index_in_file: int
    corners: list[float]
    category: int  # an index into the file's categories
    name: str


class BoxFile:
    """The labels, matched to photos. What cannot get a mask is named now, and stays as it is."""

    def __init__(self, path: Path, photos: Sequence[Path]) -> None:
        labels = read_coco_json(path)
        self.contents, self.digest = json.loads(path.read_bytes()), file_digest(path)
        self.categories: list[Record] = labels["categories"]
        self.faults = self.replaced = 0
        self.boxes: dict[Path, list[Box]] = {}
        images = {image["id"]: image for image in labels["images"]}
        photo_of = _match_photos(labels["images"], photos)
        if not photo_of:
            example = f", such as {labels['images'][0]['file_name']}" if images else ""
            raise InputError(f"none of the photos is among the images of {path}{example}")
        image_faults = {}
        for image, as_written in zip(labels["images"], self.contents["images"], strict=True):
            try:
                as_written.update(_missing_size(image, photo_of.get(image["id"])))
                self.boxes.setdefault(photo_of[image["id"]], [])
            except InputError as error:
                image_faults[image["id"]] = f"the boxes of {image['file_name']}: {error}"
                for side in ("height", "width"):  # or the reader would blame the labels
                    image.setdefault(side, ANY_SIDE)
        annotations = checked_instances(labels, path, self.report)["annotations"]
        self.wanted = len(labels["annotations"]) - sum(entry["iscrowd"] for entry in annotations)
        for entry in annotations:
            if entry["iscrowd"]:
                continue
            if (image_id := entry["image_id"]) not in image_faults:
                self._add_box(entry, images[image_id], photo_of[image_id])
            elif fault := image_faults[image_id]:
                self.report(fault)
                image_faults[image_id] = ""  # once is enough

    def _add_box(self, entry: Record, image: Record, photo: Path) -> None:
        name, (x, y, width, height) = (
            f"annotation {entry['id']} of {image['file_name']}",
            entry["bbox"],
        )
        category = [category["id"] for category in self.categories].index(entry["category_id"])
        try:
            corners = within([x, y, x + width, y + height], image["height"], image["width"])
            self.boxes[photo].append(Box(entry["index"], corners, category, name))
        except ValueError as error:
            self.report(f"{name} {error}")

    def add_masks(self, photo: Path, instances: Sequence[Record]) -> int:
        """Put the masks of a photo's boxes into `contents`. Returns how many were not empty."""
        for box, instance in zip(self.boxes[photo], instances, strict=True):
            if not instance["area"]:
                self.report(f"{box.name}: SAM found nothing")
                continue
            entry = self.contents["annotations"][box.index_in_file]
            self.replaced += bool(entry.get("segmentation"))
            entry.update(segmentation=instance["segmentation"], area=instance["area"])
            entry.update(predicted_iou=instance["score"], iscrowd=entry.get("iscrowd", 0))
        return sum(instance["area"] > 0 for instance in instances)

    def report(self, fault: object) -> None:
        self.faults += 1
        if self.faults <= MOST_NAMED:
            print(f"no mask: {fault}", file=sys.stderr)


def cut_to_boxes(result: Result, height: int, width: int) -> Result:
    """In COCO's format a box bounds its mask."""
    objects = result.objects
    assert objects is not None and objects.masks is not None
    corners = objects.boxes.double().numpy()
    starts, ends = np.floor(corners[:, :2]), np.ceil(corners[:, 2:])
    boxes = rle.frPyObjects(np.hstack([starts, ends - starts]), height, width) if len(ends) else []
    masks = [
        rle.merge(list(pair), intersect=True) for pair in zip(objects.masks, boxes, strict=True)
    ]
    return result._replace(objects=objects._replace(masks=masks))


def _match_photos(images: Sequence[Record], photos: Sequence[Path]) -> dict[Any, Path]:
    """Find each image's photo: the only one whose path ends as its `file_name` does.

    Of several names that a path ends in, the longest has it.
    """
    endings = {image["id"]: _ending(image["file_name"]) for image in images}
    wanted, photos_of = set(endings.values()), defaultdict[tuple[str, ...], list[Path]](list)
    for photo in photos:
        parts = photo.absolute().parts
        tails = (parts[start:] for start in range(len(parts)))
        if ending := next((tail for tail in tails if tail in wanted), None):
            photos_of[ending].append(photo)
    return {key: photos_of[end][0] for key, end in endings.items() if len(photos_of[end]) == 1}


def _ending(file_name: str) -> tuple[str, ...]:
    """Of another machine's path, only the photo's name and its folder's can be the same here."""
    parts = PurePosixPath(file_name).parts
    if re.match(r"/|\w+:/|\.\./", file_name):
        return tuple(part for part in parts[1:][-2:] if part != "..")
    return parts


def _missing_size(image: Record, photo: Path | None) -> Mapping[str, int]:
    """Check the size that the labels give, and give `image` the sides that they leave out."""
    if photo is None:
        raise InputError("none of the photos has that path, or several have")
    size = dict(zip(("height", "width"), photo_size(photo), strict=True))
    missing = {side: pixels for side, pixels in size.items() if side not in image}
    image.update(missing)
    if (image["height"], image["width"]) != (size["height"], size["width"]):
        raise InputError(
            f"{photo} is {size['width']} x {size['height']} when upright, but the labels say "
            f"{image['width']} x {image['height']}"
        )
    return missing
