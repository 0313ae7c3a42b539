"""A result, drawn over its photo."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.modeling.result import Result
from token_adapter.io.overlay import Overlay
from token_adapter.metrics.runs import value_counts

LONGEST_JPEG = 65500  # pixels


def draw(
    result: Result, photo: NDArray[np.uint8], categories: Sequence[Record], long_side: int = 0
) -> Image.Image:
    """Draw the objects over the stuff or, for a model without objects, its map.

    The result has the photo's size, and so has the picture, unless `long_side` is given.
    """
    overlay = Overlay(photo, long_side or min(max(photo.shape[:2]), LONGEST_JPEG))
    objects = result.clipped(*photo.shape[:2]).objects
    if objects is not None:
        for number, index in enumerate(objects.classes.tolist()):
            score = "" if objects.scores is None else f" {objects.scores[number]:.2f}"
            overlay.add_box(
                objects.boxes[number].tolist(), index, categories[index]["name"] + score
            )
            if objects.masks is not None:
                overlay.add(rle.decode(objects.masks[number]).view(bool), index, "", is_thing=True)
    if result.segments is not None:
        for key, index in result.segments.classes.items():
            name, is_thing = categories[index]["name"], bool(categories[index]["isthing"])
            if objects is None or not is_thing:
                overlay.add((result.segments.ids == key).numpy(), index, name, is_thing)
    elif result.classes is not None:
        for index in value_counts(result.classes)[0].tolist():
            if index >= 0:
                mask = (result.classes == index).numpy()
                overlay.add(mask, index, categories[index]["name"], is_thing=False)
    return overlay.draw()
