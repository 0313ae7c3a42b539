"""The reader of labels. It checks a whole file, and completes what labelling tools leave out."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from token_adapter.d2.data import shapes
from token_adapter.d2.data.annotation_flags import flagged_box, flags_of, is_unscored, states_form
from token_adapter.d2.data.coco_json import (
    Notes,
    Record,
    by_plain_id,
    file_name,
    naming,
    needed,
    plain_id,
    read_coco_json,
    read_id,
)
from token_adapter.d2.data.lvis import is_federated
from token_adapter.errors import InputError


def read_instance_labels(path: str | Path) -> Record:
    """Return the file in the form that pycocotools expects. A box without a mask is enough."""
    return checked_instances(read_coco_json(path), path)


def checked_instances(
    contents: Record, source: object, skip: Callable[[InputError], None] | None = None
) -> Record:
    """Give each annotation a `bbox`, an `area`, an `iscrowd`, its `index` in the file, and any
    mask in one of two forms. With `skip`, a faulty annotation is reported to it and left out.
    """
    images, categories = by_plain_id(contents["images"]), by_plain_id(contents["categories"])
    notes, kept, bare, is_lvis = Notes(source), [], [], is_federated(contents["images"])

    def add(index: int, entry: Record) -> None:
        with naming(source, f"entry {index + 1} of its annotations"):
            image = images.get(image_id := plain_id(read_id(entry, "image_id")))
        label = f"number {index + 1}" if entry.get("id") is None else entry["id"]
        if image is None:
            subject = f"annotation {label!r:.40} of image {image_id!r}"
            notes.add("annotations of images that it does not list, left out", subject)
            return
        if "height" not in image or "width" not in image:
            raise InputError(f"{source} lacks the height or width of {image['file_name']}")
        subject = f"annotation {label!r:.40} of {image['file_name']}"
        with naming(source, subject):
            flags, size = flags_of(entry), (image["height"], image["width"])
            if not (shape := _shape(entry, flags, size, notes, subject, boxes_are_free=is_lvis)):
                return
            annotation = shape | _class(entry, flags, categories)
            if annotation["iscrowd"] and not shapes.flag(entry.get("iscrowd"), "iscrowd", 0):
                notes.add("annotations marked to be passed over, taken as crowds", subject)
        kept.append({"id": label, "index": index, "image_id": image["id"], **annotation})
        if "segmentation" not in shape and not states_form(flags):
            bare.append(kept[-1])

    skipped = 0
    for index, entry in enumerate(contents["annotations"]):
        try:
            add(index, entry)
        except InputError as error:
            if skip is None:
                raise
            skip(error)
            skipped += 1
    _check_whole(kept, len(contents["annotations"]) - skipped, notes)
    _check_bare_boxes(bare, images, source)
    return {**contents, "annotations": kept}


def _class(entry: Record, flags: Record, categories: dict[Any, Record]) -> Record:
    category = plain_id(read_id(entry, "category_id"))
    if category not in categories:
        raise ValueError(f"uses the category {category!r}, which the file does not list")
    return {"category_id": categories[category]["id"], "iscrowd": is_unscored(flags)}


def _shape(
    entry: Record,
    flags: Record,
    size: shapes.Size,
    notes: Notes,
    subject: str,
    boxes_are_free: bool,
) -> Record | None:
    """LVIS has boxes away from their masks, and scores them as they are."""
    area = shapes.number(entry.get("area") or 0, "area")
    mask, strays = shapes.read_shape(entry.get("segmentation"), size)
    box = flagged_box(entry, flags, mask)
    if area < 0:
        raise ValueError(f"has the area {area}")
    if box:
        shapes.check_inside(box, size, "box")
    if mask is None:
        if box is None and area:
            raise ValueError(f"has the area {area}, but no segmentation and no box")
        if box is None:
            notes.add("annotations with neither a mask nor a box, left out", subject)
            return None
        return {"bbox": box, "area": area or box[2] * box[3]}
    if strays:
        notes.add("annotations with an outline of under three points, which is left out", subject)
    around = shapes.extent(mask)
    shapes.check_inside(around, size, "mask")
    if isinstance(mask, list) and max(map(sum, (around[::2], around[1::2]))) <= 1:
        raise ValueError("has a polygon within the first pixel: coordinates must be in pixels")
    if box and not boxes_are_free:
        shapes.check_box_fits(box, around)
    if not (area and box):
        drawn = shapes.encoded(mask, *size)
        area, box = area or int(rle.area(drawn)), box or rle.toBbox(drawn).tolist()
    return {"segmentation": mask, "bbox": box, "area": area}


def _check_whole(objects: list[Record], listed: int, notes: Notes) -> None:
    """Refuse what single annotations may be, but a whole file cannot."""
    if listed and not objects:
        kind, (first, *_) = next(iter(notes.subjects.items()))
        raise InputError(f"{notes.source} has only {kind}, first {first}")
    if objects and all(label["iscrowd"] for label in objects):
        raise InputError(
            f"{notes.source}: every object is a crowd, which is neither scored nor trained on. "
            "Some tools export masks so: set 'iscrowd' to 0"
        )
    notes.warn()


def _check_bare_boxes(objects: list[Record], images: dict[Any, Record], source: object) -> None:
    """With no mask to hold a box against, only many of them show another convention."""
    if not objects:
        return
    boxes = np.array([label["bbox"] for label in objects], float)
    sizes = np.array(
        [itemgetter("width", "height")(images[plain_id(label["image_id"])]) for label in objects]
    )
    starts, lengths = boxes[:, :2], boxes[:, 2:]
    if boxes.max() <= 1:
        raise InputError(f"{source} has its boxes in shares of the image: they must be in pixels")
    running_over = (starts + lengths > sizes + 2).any(axis=1).sum()
    if running_over >= 2 and (starts < lengths).all() and (lengths <= sizes + 1).all():
        raise InputError(
            f"{source} seems to give each box as two corners, since {running_over} would run over "
            "their images. Say which it is: give each a 'bbox_mode', XYXY_ABS or XYWH_ABS"
        )


def read_panoptic_labels(path: str | Path) -> Record:
    contents = read_coco_json(path)
    images, categories = by_plain_id(contents["images"]), by_plain_id(contents["categories"])
    notes, kept = Notes(path), dict[Any, Record]()
    for index, entry in enumerate(contents["annotations"], start=1):
        with naming(path, f"entry {index} of its annotations"):
            image_id, name = plain_id(read_id(entry, "image_id")), file_name(entry)
            segments = needed(entry, "segments_info")
            if image_id in kept:
                raise ValueError(f"is the second for the image {image_id!r}")
        if image_id not in images:
            notes.add("annotations of images that it does not list, left out", name)
            continue
        with naming(path, f"a segment of {name}"):
            segments = [_segment(segment, categories) for segment in segments]
            if len({segment["id"] for segment in segments}) < len(segments):
                raise ValueError("has the id of another")
        kept[image_id] = {
            "image_id": images[image_id]["id"],
            "file_name": name,
            "segments_info": segments,
        }
    for image in contents["images"] if kept else ():
        if plain_id(image["id"]) not in kept:
            notes.add("images without a label image, left out", image["file_name"])
    segments = [segment for entry in kept.values() for segment in entry["segments_info"]]
    _check_whole(segments, 0 if kept else len(contents["annotations"]), notes)
    return {**contents, "annotations": list(kept.values())}


def _segment(entry: Record, categories: dict[Any, Record]) -> Record:
    colour = plain_id(read_id(entry, "id"))
    if not (isinstance(colour, int) and 0 < colour < 2**24):
        raise ValueError(f"has the id {colour!r}, which no colour spells: 0 is void")
    return {"id": colour, **_class(entry, flags_of(entry), categories)}
