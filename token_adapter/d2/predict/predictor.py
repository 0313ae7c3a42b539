"""From a photo to named results, in one call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.config.loading import load_config
from token_adapter.d2.config.overrides import pair_up, with_overrides
from token_adapter.d2.data.classes import model_classes
from token_adapter.d2.finite import FiniteWatch
from token_adapter.d2.meta_arch import Found, predicted_tasks
from token_adapter.d2.models import load_model
from token_adapter.errors import InputError
from token_adapter.io.photos import pixels_of, read_photo

Photo = str | os.PathLike[str] | Image.Image | NDArray[np.uint8]


class Predictor:
    """Runs a config or a model folder, with `KEY, value, ...` overrides, on single photos."""

    def __init__(self, config: str | Path | CfgNode, overrides: Sequence[Any] = ()) -> None:
        if isinstance(config, CfgNode):
            self.cfg = with_overrides(config, dict(pair_up(overrides)))
        else:
            self.cfg = load_config(config, overrides)
        self.model = load_model(self.cfg)
        self.classes = model_classes(self.cfg)
        self.class_names = [category["name"] for category in self.classes]
        self.tasks = predicted_tasks(self.cfg)

    def __call__(self, photo: Photo, threshold: float | None = None) -> dict[str, Any]:
        """Take a path, a PIL image or an RGB array (H, W, 3). Return, as the model has them:

        - `instances` that score at least `threshold`, best first. Beside Detectron2's fields they
          have `pred_names`, and the dataset's ids as `pred_ids`.
        - `panoptic_seg`: segment ids (H, W), and the segments, each with its `name`.
        - `labels`: each pixel's semantic class, (H, W).

        All are on the CPU, at the photo's size. A class is a place in `class_names`.
        """
        pixels = _pixels(photo)
        name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else "the photo"
        found, result = self.find(pixels, threshold, name), dict[str, Any]()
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

    def find(self, pixels: NDArray[np.uint8], threshold: float | None, name: object) -> Found:
        """Return the model's own result, whose masks are made a few at a time."""
        threshold = self.model.usual_threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"the threshold must be from 0 to 1, got {threshold}")
        with FiniteWatch(self.model, self.cfg.MODEL.PRECISION) as watch:
            found = self.model.find(self.model.prepare(pixels), threshold)
            watch.check(name)
        return found

    def _named(self, instances: Instances) -> Instances:
        instances = instances[instances.scores.argsort(descending=True, stable=True)]
        instances.pred_boxes.clip(instances.image_size)
        categories = [self.classes[index] for index in instances.pred_classes.tolist()]
        instances.pred_names = _Field(category["name"] for category in categories)
        instances.pred_ids = _Field(category["id"] for category in categories)
        return instances


class _Field(list[Any]):
    """A list that takes a tensor as its index, as `Instances` asks of its fields."""

    def __getitem__(self, index: Any) -> Any:
        places = torch.arange(len(self))[index].tolist()
        pick = super().__getitem__
        return _Field(map(pick, places)) if isinstance(places, list) else pick(places)


def _none(size: tuple[int, ...]) -> Instances:
    return Instances(
        size,
        pred_masks=torch.empty(0, *size, dtype=torch.bool),
        pred_boxes=Boxes(torch.empty(0, 4)),
        scores=torch.empty(0),
        pred_classes=torch.empty(0, dtype=torch.int64),
    )


def _pixels(photo: Photo) -> NDArray[np.uint8]:
    if isinstance(photo, str | os.PathLike):
        return read_photo(Path(photo))
    if not isinstance(photo, Image.Image):
        array = np.asarray(photo)
        is_picture = array.ndim == 2 or array.shape[2:] in ((3,), (4,))
        if array.dtype != np.uint8 or not (is_picture and array.size):
            raise InputError(
                "a photo is a path, a PIL image or a uint8 array (H, W, 3) in RGB, "
                f"got {array.dtype} of shape {array.shape}"
            )
        photo = Image.fromarray(array)
    try:
        return pixels_of(photo)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the photo: {error}") from error
