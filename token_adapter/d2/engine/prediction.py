"""A result in the form that `Predictor` returns: Detectron2's dict, with names."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.evaluation import coco_writer
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.modeling.result import Result, segments_info
from token_adapter.errors import InputError
from token_adapter.metrics.ap import Objects


class Prediction(dict[str, Any]):
    """One photo's results, on the CPU and at its size. As the model has them, they are:

    - `instances`. Beside Detectron2's fields they have `pred_names`, and the dataset's ids as
      `pred_ids`.
    - `panoptic_seg`: segment ids (H, W), and the segments, each with its `name`.
    - `labels`: each pixel's semantic class, (H, W).
    """

    def __init__(
        self, result: Result, photo: NDArray[np.uint8], name: str, classes: list[Record]
    ) -> None:
        self.photo, self.name, self.classes = photo, name, classes
        if (objects := result.clipped(*photo.shape[:2]).objects) is not None:
            self["instances"] = self._instances(objects)
        if result.segments is not None:
            things = [index for index, category in enumerate(classes) if category["isthing"]]
            infos = segments_info(result.segments, things)
            named = [info | {"name": classes[info["category_id"]]["name"]} for info in infos]
            self["panoptic_seg"] = result.segments.ids, named
        if result.classes is not None:
            self["labels"] = result.classes.long()

    def draw(self) -> Image.Image:
        """Return the photo with masks, boxes and names, as `predict` draws it."""
        return draw(Result.from_output(self), self.photo, self.classes)

    def to_coco(self, kind: str | None = None, image_id: int = 1) -> Record:
        """Return the contents of a COCO file, of `instances`, `panoptic_seg` or `labels`.

        The default is the first of these that there is.
        """
        if (kind := kind or next(iter(self))) not in self:
            raise InputError(f"this result has {' and '.join(self)}, but no {kind}")
        result = Result.from_output({kind: self[kind]})
        ids = {index: category["id"] for index, category in enumerate(self.classes)}
        if result.objects is not None:
            entries = coco_writer.instance_annotations(result.objects, ids)
        elif result.segments is not None:
            entries = [{"segments_info": coco_writer.segment_annotations(result.segments, ids)}]
        else:
            entries = coco_writer.semantic_annotations(self[kind], ids)
        height, width = self.photo.shape[:2]
        return {
            "info": {},
            "images": [{"id": image_id, "file_name": self.name, "height": height, "width": width}],
            "annotations": [
                entry | {"id": number, "image_id": image_id}
                for number, entry in enumerate(entries, 1)
            ],
            "categories": self.classes,
        }

    def _instances(self, objects: Objects) -> Instances:
        size = self.photo.shape[:2]
        categories = [self.classes[index] for index in objects.classes.tolist()]
        instances = Instances(
            size,
            pred_boxes=Boxes(objects.boxes),
            scores=objects.scores,
            pred_classes=objects.classes,
            pred_names=_IndexableTuple(category["name"] for category in categories),
            pred_ids=_IndexableTuple(category["id"] for category in categories),
        )
        if objects.masks is not None:
            masks = np.empty((len(objects.masks), *size), bool)
            for mask, runs in zip(masks, objects.masks, strict=True):
                mask[:] = rle.decode(runs).view(bool)
            instances.pred_masks = torch.from_numpy(masks)
        return instances


class _IndexableTuple(tuple[Any, ...]):
    """Takes a tensor as its index, as `Instances` asks of its fields, and equals a list.

    It is no list, since `Instances.cat` would make a plain one of it.
    """

    @classmethod
    def cat(cls, parts: Iterable[Iterable[Any]]) -> _IndexableTuple:
        return cls(chain(*parts))

    def __getitem__(self, index: Any) -> Any:
        indices = torch.arange(len(self))[index].tolist()
        pick = super().__getitem__
        return _IndexableTuple(map(pick, indices)) if isinstance(indices, list) else pick(indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(list(self))
