"""From a photo to named results, in one call."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.config.loading import load_config
from token_adapter.d2.config.overrides import pair_up, with_overrides
from token_adapter.d2.data.classes import model_classes
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.loop import Runner, batch_size
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.classes import Classes
from token_adapter.d2.modeling.meta_arch import Found, predicted_tasks
from token_adapter.d2.predict.annotate import Annotated, annotate
from token_adapter.d2.predict.boxes import Prompter, checked_boxes, require_prompted
from token_adapter.errors import InputError
from token_adapter.io.overlay import Overlay
from token_adapter.io.photos import as_pixels

BATCHES_AHEAD = 4
UNNAMED = {"id": 1, "name": "object", "isthing": 1}  # the class of a caller's box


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
        self._prompter = Prompter(self._runner)

    def __call__(self, photo: Any, threshold: float | None = None, boxes: Any = None) -> Any:
        """Take a path, a file's bytes, a PIL image, an RGB array (H, W, 3) or a tensor (3, H, W).

        Returns its `Prediction`, with the instances that score at least `threshold`. A list or a
        batch of photos gives a list.

        SAM takes `boxes`, [[x0, y0, x1, y1], ...] in pixels, or one such list per photo. Each box
        then gives one instance, in their order.
        """
        is_many = isinstance(photo, list | tuple) or getattr(photo, "ndim", 0) == 4
        pictures = [(as_pixels(one), _name_of(one)) for one in (photo if is_many else [photo])]
        if boxes is None:
            pairs = zip(self.find_all(pictures, threshold), pictures, strict=True)
            results = [self._prediction(found, *picture) for found, picture in pairs]
        elif threshold is None:
            results = self._prompted(pictures, boxes if is_many else [boxes])
        else:
            raise InputError("every one of the boxes gets its mask: leave the threshold out")
        return results if is_many else results[0]

    def _prompted(
        self, pictures: list[tuple[NDArray[np.uint8], str]], boxes: Any
    ) -> list[Prediction]:
        require_prompted(self.cfg)
        if not isinstance(boxes, Sized) or len(boxes) != len(pictures):
            raise InputError(f"{len(pictures)} photos need as many lists of boxes")
        pairs = zip(pictures, cast(Any, boxes), strict=True)
        checked = [(p, checked_boxes(own, p, name), name) for (p, name), own in pairs]
        results = []
        for pixels, own, name in checked:
            results.append(result := Prediction(pixels, name, [dict(UNNAMED)]))
            found = self.find_in_boxes(pixels, own, name)
            result["instances"] = _named(_joined(found, pixels), result.classes)
        return results

    def find_in_boxes(
        self, pixels: NDArray[np.uint8], boxes: list[list[float]], name: object
    ) -> Found:
        """Like `find_all`, for one picture and the checked boxes that prompt it."""
        return self._prompter(self.model, pixels, boxes, name)

    def _prediction(self, found: Found, pixels: NDArray[np.uint8], name: str) -> Prediction:
        result = Prediction(pixels, name, self.classes)
        if found.instances is not None:
            instances = _joined(found, pixels)
            best_first = instances.scores.argsort(descending=True, stable=True)
            result["instances"] = _named(instances[best_first], self.classes)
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


def _joined(found: Found, pixels: NDArray[np.uint8]) -> Instances:
    parts = [some.to("cpu") for some in found.instances or ()]
    return Instances.cat(parts or [_none(pixels.shape[:2])])


def _named(instances: Instances, classes: Classes) -> Instances:
    instances.pred_boxes.clip(instances.image_size)
    categories = [classes[index] for index in instances.pred_classes.tolist()]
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
