"""The one writer of COCO's format: a result as annotations, and annotations as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from detectron2.structures import BoxMode
from pycocotools import mask as rle
from torch import Tensor

from token_adapter.d2.data.coco_json import Record
from token_adapter.io.photos import encoded_picture, segment_id_image
from token_adapter.metrics.ap import Objects
from token_adapter.metrics.pq import Segments
from token_adapter.metrics.runs import encode_masks, value_counts
from token_adapter.ops.transfer import pack_bits

CategoryIds = Mapping[int, Any]  # the dataset's id of each of the model's classes


def instance_results(objects: Objects, ids: CategoryIds) -> list[Record]:
    """Return the objects as a results file lists them, but for their `image_id`."""
    assert objects.scores is not None
    boxes = BoxMode.convert(objects.boxes, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS).tolist()
    columns = zip(objects.classes.tolist(), boxes, objects.scores.tolist(), strict=True)
    entries = [
        {"category_id": ids[index], "bbox": box, "score": score} for index, box, score in columns
    ]
    for entry, mask in zip(entries, objects.masks or (), strict=False):
        entry["segmentation"] = _as_text(mask)
    return entries


def instance_annotations(objects: Objects, ids: CategoryIds) -> list[Record]:
    """Add what a file of labels has, so that the objects can serve as labels."""
    entries = instance_results(objects, ids)
    for entry in entries:
        mask, (_, _, width, height) = entry.get("segmentation"), entry["bbox"]
        entry.update(area=int(rle.area(mask)) if mask else width * height, iscrowd=0)
    return entries


def segment_results(segments: Segments, ids: CategoryIds) -> list[Record]:
    return [{"id": key, "category_id": ids[index]} for key, index in segments.classes.items()]


def segment_annotations(segments: Segments, ids: CategoryIds) -> list[Record]:
    entries = segment_results(segments, ids)
    for entry in entries:
        entry.update(_region(segments.ids == entry["id"]))
        del entry["segmentation"]
    return entries


def segments_png(segments: Segments) -> str:
    """Return the panoptic image, as `encoded_picture` does."""
    return encoded_picture(segment_id_image(segments.ids.numpy()), "PNG")


def semantic_annotations(classes: Tensor, ids: CategoryIds) -> list[Record]:
    """Return one annotation for each class of the map (H, W)."""
    present = [index for index in value_counts(classes)[0].tolist() if index >= 0]
    return [{"category_id": ids[index], **_region(classes == index)} for index in present]


def _region(mask: Tensor) -> Record:
    (runs,) = encode_masks(pack_bits(mask[None]), mask.shape[1])
    shape = {"area": int(rle.area(runs)), "bbox": rle.toBbox(runs).tolist(), "iscrowd": 0}
    return shape | {"segmentation": _as_text(runs)}


def _as_text(runs: Record) -> Record:
    return runs | {"counts": runs["counts"].decode()}


def chunk_text(entries: list[Record]) -> str:
    """Return a part of a JSON list. A resume log reads it back far faster than the entries."""
    return json.dumps(entries)[1:-1]


def write_list(file: TextIO, chunk_texts: Iterable[str]) -> None:
    """Write one JSON list a chunk at a time, so that memory does not grow with the images."""
    file.write("[")
    for number, text in enumerate(filter(None, chunk_texts)):
        file.write(f",\n{text}" if number else text)
    file.write("]\n")


def write_dataset(file: TextIO, parts: Mapping[str, Iterable[list[Record]]]) -> None:
    """Write a COCO file. `parts` holds the chunks of its images, annotations and categories."""
    file.write('{"info": {}')
    for name, chunks in parts.items():
        file.write(f', "{name}": ')
        write_list(file, map(chunk_text, chunks))
    file.write("}\n")
