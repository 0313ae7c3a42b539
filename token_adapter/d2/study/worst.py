"""A sheet of the photos that a setting harmed most, each beside the unreduced model's result."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from token_adapter.d2.study.examples import Example
from token_adapter.io.overlay import Overlay
from token_adapter.io.sheets import contact_sheet
from token_adapter.setting import UNREDUCED
from token_adapter.study.trial import Entrant

PANEL_SIDE, MOST_ROWS = 480, 8


def worst_sheet(
    unreduced: Entrant,
    picks: Sequence[tuple[Entrant, Example]],
    names: Sequence[str],
    threshold: float,
) -> Image.Image:
    """Run each pick again. `names` are the classes', and objects are drawn from `threshold` on."""

    def panel(entrant: Entrant, example: Example) -> Image.Image:
        found, size = entrant.timed(example)[0], (example.item["width"], example.item["height"])
        overlay = Overlay(np.asarray(Image.fromarray(example.photo).resize(size)), PANEL_SIDE)
        if found.objects:
            objects = found.objects.above(threshold)
            for index, kind in enumerate(objects.classes.tolist()):
                caption = f"{names[kind]} {objects.scores[index]:.2f}"
                overlay.add_box(objects.boxes[index].tolist(), kind, caption)
                if objects.masks:
                    overlay.add(rle.decode(objects.masks[index]) > 0, kind, "", is_thing=True)
        else:
            classes = found.segments.class_map() if found.classes is None else found.classes
            for kind in classes[classes >= 0].unique().tolist():
                overlay.add((classes == kind).numpy(), kind, names[kind], is_thing=False)
        return overlay.draw()

    return contact_sheet(
        [
            {
                f"{Path(example.record['file_name']).name}: {UNREDUCED}": panel(unreduced, example),
                entrant.name: panel(entrant, example),
            }
            for entrant, example in picks
        ]
    )
