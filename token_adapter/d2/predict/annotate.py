"""A model's findings on a photo, as COCO annotations and as an overlay."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from numpy.typing import NDArray
from pycocotools import mask as rle

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.modeling.meta_arch import Found
from token_adapter.io.overlay import Overlay

_NO_CLASS = -1


@dataclass(frozen=True)
class Annotated:
    """The annotations hold the dataset's category ids, and no image id yet."""

    overlay: Overlay
    instances: list[Record]
    segments: list[Record]  # of the panoptic map
    regions: list[Record]  # one per semantic class


def annotate(found: Found, overlay: Overlay, categories: list[Record]) -> Annotated:
    """Draw the instances over the stuff or, for a model without instances, its map."""
    result = Annotated(overlay, [], [], [])
    for some in found.instances or []:
        result.instances.extend(_instances(some.to("cpu"), overlay, categories))
    if found.panoptic is not None:
        ids = found.panoptic[0].cpu().numpy()
        for segment in found.panoptic[1]:
            mask, index = ids == segment["id"], segment["category_id"]
            shape = _shape(mask, categories[index])
            del shape["segmentation"]
            result.segments.append({"id": segment["id"], **shape})
            if found.instances is None or not segment["isthing"]:
                overlay.add(mask, index, categories[index]["name"], segment["isthing"])
    if found.labels is not None:
        labels = found.labels.cpu().numpy()
        # Each label begins a row or follows another, and those pixels are far fewer to sort.
        present = np.union1d(labels[:, 0], labels[:, 1:][labels[:, 1:] != labels[:, :-1]])
        for index in present[present != _NO_CLASS].tolist():
            mask = labels == index
            result.regions.append(_shape(mask, categories[index]))
            if found.panoptic is None:
                overlay.add(mask, index, categories[index]["name"], is_thing=False)
    return result


def only_classes(found: Found, wanted: Collection[int]) -> Found:
    """Keep the classes at these places. Pixels of the others then belong to nothing."""

    def among(values: torch.Tensor, kept: Collection[int]) -> torch.Tensor:
        return torch.isin(values, values.new_tensor(list(kept)))

    instances, panoptic, labels = found
    if instances is not None:
        instances = (some[among(some.pred_classes, wanted)] for some in instances)
    if panoptic is not None:
        segments = [segment for segment in panoptic[1] if segment["category_id"] in wanted]
        panoptic = panoptic[0] * among(panoptic[0], [one["id"] for one in segments]), segments
    if labels is not None:
        labels = labels.int().where(among(labels, wanted), _NO_CLASS)
    return Found(instances, panoptic, labels)


def _instances(instances: Instances, overlay: Overlay, categories: list[Record]) -> list[Record]:
    instances.pred_boxes.clip(instances.image_size)
    entries = instances_to_coco_json(instances, None)
    for index, (entry, box) in enumerate(zip(entries, instances.pred_boxes, strict=True)):
        place = entry["category_id"]
        overlay.add_box(box.tolist(), place, f"{categories[place]['name']} {entry['score']:.2f}")
        area = entry["bbox"][2] * entry["bbox"][3]
        if instances.has("pred_masks"):
            mask = instances.pred_masks[index].numpy()
            overlay.add(mask, place, "", is_thing=True)
            area = int(np.count_nonzero(mask))
        entry.update(category_id=categories[place]["id"], area=area, iscrowd=0)
    return entries


def _shape(mask: NDArray[np.bool_], category: Record) -> Record:
    encoded = rle.encode(np.asfortranarray(mask))
    return {
        "category_id": category["id"],
        "area": int(rle.area(encoded)),
        "bbox": rle.toBbox(encoded).tolist(),
        "iscrowd": 0,
        "segmentation": {**encoded, "counts": encoded["counts"].decode()},
    }
