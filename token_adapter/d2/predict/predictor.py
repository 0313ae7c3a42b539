"""From a photo to named results, in one call."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.classes import Classes
from token_adapter.d2.config.loading import load_config
from token_adapter.d2.config.overrides import pair_up, with_overrides
from token_adapter.d2.data.classes import model_classes
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.meta_arch import Found, predicted_tasks
from token_adapter.d2.models import load_model
from token_adapter.d2.predict.annotate import Annotated, annotate
from token_adapter.d2.runner import Runner, batch_size
from token_adapter.errors import InputError
from token_adapter.io.overlay import Overlay
from token_adapter.io.photos import as_pixels

BATCHES_AHEAD = 4


class Prediction(dict[str, Any]):
    """One photo's results, on the CPU and at its size. As the model has them, they are:

    - `instances`, best first. Beside Detectron2's fields they have `pred_names`, and the dataset's
      ids as `pred_ids`.
    - `panoptic_seg`: segment ids (H, W), and the segments, each with its `name`.
    - `labels`: each pixel's semantic class, (H, W).
    """

    def __init__(self, photo: NDArray[np.uint8], name: str, classes: Classes) -> None:
        self.photo, self.name, self.classes = photo, name, classes

    def draw(self) -> Image.Image:
        """Return the photo with masks, boxes and names, as `predict` draws it."""
        return self._annotated().overlay.draw()

    def to_coco(self, kind: str | None = None, image_id: int = 1) -> Record:
        """Return the contents of a COCO file, of `instances`, `panoptic_seg` or `labels`.

        The default is the first of these that there is.
        """
        if (kind := kind or next(iter(self))) not in self:
            raise InputError(f"this result has {' and '.join(self)}, but no {kind}")
        found, (height, width) = self._annotated(), self.photo.shape[:2]
        listed = {"instances": found.instances, "labels": found.regions}.get(kind)
        listed = [{"segments_info": found.segments}] if listed is None else listed
        return {
            "info": {},
            "images": [{"id": image_id, "file_name": self.name, "height": height, "width": width}],
            "annotations": [
                one | {"id": n, "image_id": image_id} for n, one in enumerate(listed, 1)
            ],
            "categories": self.classes,
        }

    def _annotated(self) -> Annotated:
        instances = [self["instances"]] if "instances" in self else None
        found = Found(instances, self.get("panoptic_seg"), self.get("labels"))
        return annotate(found, Overlay(self.photo, max(self.photo.shape[:2])), self.classes)


class Predictor:
    """Runs a config, a model folder or an ONNX file, with `KEY, value, ...` overrides."""

    def __init__(self, config: str | Path | CfgNode, overrides: Sequence[Any] = ()) -> None:
        if isinstance(config, CfgNode):
            self.cfg = with_overrides(config, dict(pair_up(overrides)))
        else:
            self.cfg = load_config(config, overrides)
        self.model = load_model(self.cfg)
        self.classes = model_classes(self.cfg)
        self.class_names = [category["name"] for category in self.classes]
        self.tasks = predicted_tasks(self.cfg)
        self._runner = Runner(batch_size(self.cfg))

    def __call__(self, photo: Any, threshold: float | None = None) -> Any:
        """Take a path, a file's bytes, a PIL image, an RGB array (H, W, 3) or a tensor (3, H, W).

        Returns its `Prediction`, with the instances that score at least `threshold`. A list or a
        batch of photos gives a list.
        """
        is_many = isinstance(photo, list | tuple) or getattr(photo, "ndim", 0) == 4
        pictures = [(as_pixels(one), _name_of(one)) for one in (photo if is_many else [photo])]
        pairs = zip(self.find_all(pictures, threshold), pictures, strict=True)
        results = [self._prediction(found, *picture) for found, picture in pairs]
        return results if is_many else results[0]

    def _prediction(self, found: Found, pixels: NDArray[np.uint8], name: str) -> Prediction:
        result = Prediction(pixels, name, self.classes)
        if found.instances is not None:
            parts = [some.to("cpu") for some in found.instances]
            result["instances"] = self._named(Instances.cat(parts or [_none(pixels.shape[:2])]))
        if found.panoptic is not None:
            ids, segments = found.panoptic
            named = [{**one, "name": self.class_names[one["category_id"]]} for one in segments]
            result["panoptic_seg"] = ids.cpu(), named
        if found.labels is not None:
            result["labels"] = found.labels.cpu().long()
        return result

    def find_all(
        self, pictures: Iterable[tuple[NDArray[np.uint8], object]], threshold: float | None
    ) -> Iterator[Found]:
        """Yield the model's own result, whose masks are made a few at a time, for each picture.

        A picture is its pixels and its name. With batches, a few are read ahead, to match sizes.
        """
        least = self.model.usual_threshold if threshold is None else threshold
        if not 0 <= least <= 1:
            raise InputError(f"the threshold must be from 0 to 1, got {threshold}")
        items = ({**self.model.prepare(pixels), "file_name": name} for pixels, name in pictures)
        size = self._runner.size if self.model.runs_batches else 1
        while some := list(islice(items, BATCHES_AHEAD * size if size > 1 else 1)):
            yield from self._runner.run(self.model, some, lambda m, batch: m.find_all(batch, least))
            del some  # before the next, perhaps huge, photo is read

    def _named(self, instances: Instances) -> Instances:
        instances = instances[instances.scores.argsort(descending=True, stable=True)]
        instances.pred_boxes.clip(instances.image_size)
        categories = [self.classes[index] for index in instances.pred_classes.tolist()]
        instances.pred_names = _Field(category["name"] for category in categories)
        instances.pred_ids = _Field(category["id"] for category in categories)
        return instances


class _Field(tuple[Any, ...]):
    """Takes a tensor as its index, as `Instances` asks of its fields, and equals a list.

    It is no list, since `Instances.cat` would make a plain one of it.
    """

    @classmethod
    def cat(cls, parts: Iterable[Iterable[Any]]) -> _Field:
        return cls(chain(*parts))

    def __getitem__(self, index: Any) -> Any:
        places = torch.arange(len(self))[index].tolist()
        pick = super().__getitem__
        return _Field(map(pick, places)) if isinstance(places, list) else pick(places)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(list(self))


def _name_of(photo: Any) -> str:
    return os.fspath(photo) if isinstance(photo, str | os.PathLike) else "the photo"


def _none(size: tuple[int, ...]) -> Instances:
    return Instances(
        size,
        pred_masks=torch.empty(0, *size, dtype=torch.bool),
        pred_boxes=Boxes(torch.empty(0, 4)),
        scores=torch.empty(0),
        pred_classes=torch.empty(0, dtype=torch.int64),
    )
