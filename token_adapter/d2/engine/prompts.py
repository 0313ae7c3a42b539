"""Prompting a model with the caller's own boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from torch import Tensor

from token_adapter.d2.engine.loop import Input
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.modeling.result import Pending
from token_adapter.errors import InputError
from token_adapter.io.digest import digest
from token_adapter.ops.versions import weights_version
from token_adapter.patch.apply import applied_to


def require_prompted(cfg: CfgNode) -> None:
    if predicted_tasks(cfg) != ["prompted"]:
        raise InputError("this model takes no boxes: try the config coco/sam2/hiera_tiny_zoom")


def within(corners: Sequence[float], height: int, width: int) -> list[float]:
    """Return the part of a box that is in its photo. A ValueError says why there is none."""
    left, top, right, bottom = corners
    if not all(map(math.isfinite, corners)):
        raise ValueError("is not made of finite numbers")
    if right <= left or bottom <= top:
        raise ValueError("has no area")
    if right <= 0 or bottom <= 0 or left >= width or top >= height:
        raise ValueError(f"lies outside its photo of {width} x {height}")
    if max(right, bottom) <= 1 < min(height, width) and any(value % 1 for value in corners):
        raise ValueError("lies within the first pixel: coordinates must be in pixels")
    return [max(left, 0), max(top, 0), min(right, width), min(bottom, height)]


def checked_boxes(boxes: Any, photo: NDArray[np.uint8], name: str) -> list[list[float]]:
    """Take a list, an array, a tensor or `Boxes`."""
    boxes = boxes.tensor if isinstance(boxes, Boxes) else boxes
    try:
        rows = [[float(value) for value in box] for box in boxes]
    except (TypeError, ValueError):
        rows = [[]]
    if any(len(row) != 4 for row in rows) or any(isinstance(box, str) for box in boxes):
        raise InputError(f"the boxes of {name} must be like [[x0, y0, x1, y1]], got {boxes!r:.60}")
    for index, row in enumerate(rows):
        try:
            rows[index] = within(row, len(photo), photo.shape[1])
        except ValueError as error:
            shown = ", ".join(f"{value:g}" for value in row)
            raise InputError(f"box {index} of {name}, [{shown}] as corners, {error}") from None
    return rows


def prompted_input(
    model: MetaArch, photo: NDArray[np.uint8], corners: list[list[float]], classes: list[int]
) -> Input:
    """Return the input that gives one instance per box, with the IoU that SAM expects as score."""
    prompts = Instances(
        photo.shape[:2],
        gt_boxes=Boxes(torch.tensor(corners)),
        gt_classes=torch.tensor(classes, dtype=torch.int64),
    )
    return model.prepare.at_test_scale(model.prepare.usual(photo)) | {"prompts": prompts}


class EmbeddingCache:
    """Keeps the latest photo's embedding, so that further boxes on it cost only the decoder."""

    def __init__(self) -> None:
        self._latest: tuple[object, object, dict[str, Tensor] | None] | None = None

    def launch(self, model: MetaArch, batch: list[Input]) -> list[Pending]:
        (item,), applied, latest = batch, applied_to(model), self._latest
        key = digest(item["image"]), weights_version(model.parameters())
        if latest is None or latest[0] is not applied or latest[1] != key:
            latest = self._latest = applied, key, model.embedding(item)
        return model.launch([item | {"features": latest[2]}], None)
